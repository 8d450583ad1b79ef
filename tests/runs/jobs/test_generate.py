"""From `finetune clm` to `finetune generate`: a model that has learned four rows gives their completions, and stops."""

import io
import json
import os
import pty
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import tiny
from tests.support.chats import assistant, chat, tiny_tokenizer, user
from tests.support.ranks import on_ranks, run_command

COMPLETIONS = {"Cat?": "Meow", "A dog?": "Woof woof", "Cow?": "Moo", "And the owl?": "Hoo!"}
CHATS = [chat(user(question), assistant(completion)) for question, completion in COMPLETIONS.items()]
PAIRS = [{"prompt": question, "completion": completion} for question, completion in COMPLETIONS.items()]
OVERFIT = ["--max_steps", 80, "--learning_rate", 0.01, "--bf16", "false", "--save_steps", 70]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def overfitted(folder, tokenizer, rows, *flags):
    tokens = {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": tokenizer.eos_token_id}
    tiny.causal_lm(**tokens, initializer_range=0.15).save_pretrained(folder / "base")
    tokenizer.save_pretrained(folder / "base")
    named = ["--model_name_or_path", folder / "base", "--train_file", write(folder / "rows.jsonl", rows)]
    assert run_command(1, "clm", *named, "--output_dir", folder / "run", *OVERFIT, *flags)[0] == [0]
    return folder / "run"


def generate(*argv, typed="", on_terminal=False):
    """Its exit status, what it printed, and its messages."""
    (outcome,) = on_ranks(1, _generate, [str(word) for word in argv], typed, on_terminal)
    return outcome


def _generate(argv, typed, on_terminal):
    from finetune import cli

    sys.stdin, sys.stdout, sys.stderr = io.StringIO(typed), io.StringIO(), io.StringIO()
    if on_terminal:
        keyboard, terminal = pty.openpty()
        os.write(keyboard, typed.encode())
        sys.stdin = os.fdopen(terminal)
    return cli.main(["generate", *argv]), sys.stdout.getvalue(), sys.stderr.getvalue()


def completions(model, file, *flags):
    status, printed, _ = generate(model, "--prompt_file", file, *flags)
    assert status == 0
    return [(line["generated"], line["finish_reason"]) for line in map(json.loads, printed.splitlines())]


FINISHED = [(completion, "stop") for completion in COMPLETIONS.values()]


@pytest.fixture(scope="module")
def gemma_like(tmp_path_factory):
    """It has also learned that a second turn's completion depends on the first."""
    again = [chat(*row["messages"], user("Again"), assistant(row["messages"][1]["content"] * 2)) for row in CHATS]
    return overfitted(tmp_path_factory.mktemp("gemma"), tiny_tokenizer("gemma"), again)


@pytest.mark.parametrize(("template", "closer"), [(None, "</s>"), ("gemma", "<end_of_turn>")])
def test_four_overfitted_chats_are_answered_and_generation_ends_by_itself(template, closer, tmp_path):
    """The tokenizer pads with its EOS. The default template ends a turn with that, and Gemma's with another token."""
    run = overfitted(tmp_path, tiny_tokenizer(template), CHATS)
    assert completions(run, tmp_path / "rows.jsonl") == FINISHED

    model, tokenizer = AutoModelForCausalLM.from_pretrained(run), AutoTokenizer.from_pretrained(run)
    assert tokenizer.pad_token == tokenizer.eos_token == "</s>"
    for question, completion in COMPLETIONS.items():
        inputs = tokenizer.apply_chat_template([user(question)], add_generation_prompt=True, return_tensors="pt")
        output = model.generate(**inputs, max_new_tokens=50, do_sample=False)
        assert tokenizer.decode(output[0, inputs["input_ids"].shape[1] :]) == completion + closer


@pytest.mark.parametrize(("template", "flags"), [(None, []), ("chatml", ["--chat_template", "none"])])
def test_a_model_trained_on_plain_pairs_is_prompted_with_no_template(template, flags, tmp_path):
    run = overfitted(tmp_path, tiny_tokenizer(template), PAIRS, *flags)
    assert completions(run, tmp_path / "rows.jsonl") == FINISHED
    assert generate(run, typed="Cat?\nCow?\n")[:2] == (0, "Meow\nMoo\n")


def test_an_adapter_and_its_checkpoint_answer_as_trained(tmp_path):
    run = overfitted(tmp_path, tiny_tokenizer("gemma"), CHATS, "--use_peft", "--lora_modules_to_save", "lm_head")
    (tmp_path / "prompts.txt").write_text("\n\n".join(COMPLETIONS))
    assert completions(run, tmp_path / "prompts.txt") == FINISHED
    assert completions(run / "checkpoint-70", tmp_path / "prompts.txt", "--batch_size", 3) == FINISHED


def test_one_prompt_prints_its_completion_alone_from_a_checkpoint_too(gemma_like):
    assert generate(gemma_like / "checkpoint-70", "--prompt", "A dog?") == (0, "Woof woof\n", "")
    status, printed, messages = generate(gemma_like, "--prompt", "A dog?", "--max_new_tokens", 2)
    assert (status, printed) == (0, "Wo\n")
    assert "cut off by --max_new_tokens" in messages


def test_a_chat_remembers_its_turns_until_it_is_cleared(gemma_like):
    typed = "Cat?\nAgain\n/clear\nCow?\n\nAgain\n/exit\nCat?\n"
    assert generate(gemma_like, typed=typed)[:2] == (0, "Meow\nMeowMeow\nMoo\nMooMoo\n")
    assert generate(gemma_like, typed="Cow?\nAgain\n\x04", on_terminal=True)[:2] == (0, "> Moo\n> MooMoo\n> ")


def test_a_rows_own_columns_are_kept_as_they_were_written(gemma_like, tmp_path):
    row = {"Ticket ID": 7, "prompt": "Cat?", "generated": "earlier"}
    _, printed, _ = generate(gemma_like, "--prompt_file", write(tmp_path / "rows.jsonl", [row]))
    assert json.loads(printed) == row | {"generated_2": "Meow", "finish_reason": "stop"}


def test_sampling_follows_the_seed(gemma_like):
    hot = [gemma_like, "--prompt", "Cat?", "--temperature", 20, "--max_new_tokens", 8]
    first, same, other = (generate(*hot, "--seed", seed)[1] for seed in (1, 1, 2))
    assert first == same != other


def test_a_prompt_near_the_models_limit_does_not_truncate_its_neighbours_completions(tmp_path):
    model = tiny.save_causal_lm(tmp_path / "model", "gpt2", n_positions=24)
    (tmp_path / "prompts.txt").write_text("short\n" + "long " * 4 + "\nother one\n")
    flags = model, tmp_path / "prompts.txt", "--max_new_tokens", 12
    plain, tokenizer = AutoModelForCausalLM.from_pretrained(model), AutoTokenizer.from_pretrained(model)
    expected = []
    for prompt, room in (("short", 12), ("long " * 4, 4), ("other one", 12)):
        ids = torch.tensor([tokenizer.encode(prompt)])
        expected.append((tokenizer.decode(plain.generate(ids, max_new_tokens=room)[0, ids.shape[1] :]), "length"))
    assert completions(*flags) == expected


def test_bad_flags_are_refused_before_the_weights_are_read(tmp_path):
    (tiny.save_causal_lm(tmp_path) / "model.safetensors").unlink()
    for argv, message in (
        (["--prompt", "Hello"], "name the model first"),
        ([tmp_path, "--prompt", ""], "--prompt: the prompt is empty"),
        ([tmp_path, "--system_prompt", "Be brief"], "--system_prompt needs a chat template"),
        ([tmp_path, "--prompt_file", tmp_path / "none.txt"], "no such file"),
    ):
        status, printed, messages = generate(*argv)
        assert (status, printed) == (2, "")
        assert message in messages
