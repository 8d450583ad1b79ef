"""The adapter flags, from the command line to a folder that plain PEFT loads."""

import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PromptTuningConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import engines
from engines.models.loading import load_model
from tests.support import plain_peft, tiny
from tests.support.adapter_jobs import CHATS, MARKERS, export, fine_tune, read_json
from tests.support.layouts import train_on
from tests.support.ranks import on_ranks, run_command

CHATML = ("--use_peft", "--chat_template", "chatml")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """It has no spare rows, so that an added token grows its embeddings."""
    return tiny.save_causal_lm(tmp_path_factory.mktemp("base"), vocab_size=257)


@pytest.fixture(scope="module")
def run(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "run"
    return fine_tune(base, folder, *CHATML, "--lora_r", 4, "--added_special_tokens", *MARKERS)


def loss_of_completions(model, tokenizer):
    losses = []
    for chat in CHATS:
        ids = tokenizer.apply_chat_template(chat["messages"], return_tensors="pt")["input_ids"]
        start = len(tokenizer.apply_chat_template(chat["messages"][:1], add_generation_prompt=True)["input_ids"])
        # The line break after the end of the turn is not trained.
        logits = plain_peft.logits(model, ids)[0, start - 1 : -2]
        losses.append(torch.nn.functional.cross_entropy(logits, ids[0, start:-1], reduction="none"))
    return torch.cat(losses).mean().item()


def test_plain_peft_gives_the_loss_that_the_run_measured_with_added_tokens(run):
    model, tokenizer = AutoPeftModelForCausalLM.from_pretrained(run), AutoTokenizer.from_pretrained(run)
    assert loss_of_completions(model, tokenizer) == pytest.approx(
        read_json(run / "all_results.json")["eval_loss"], rel=1e-5
    )
    rows = {key: value.shape for key, value in plain_peft.saved_weights(run).items() if "lora_" not in key}
    assert list(rows.values()) == [(2, 32), (2, 32)]
    assert read_json(run / "generation_config.json")["eos_token_id"] == [256, 258]


@pytest.mark.parametrize("bits", [None, 4])
def test_transformers_and_our_own_loader_take_the_folder(bits, base, tmp_path):
    flags = ("--use_peft", "--lora_target_modules", "q_proj,v_proj", *["--load_in_4bit"] * bool(bits))
    run = fine_tune(base, tmp_path / "run", *flags)
    assert read_json(run / "adapter_config.json")["target_modules"] == ["q_proj", "v_proj"]
    ids, results = plain_peft.IDS % 257, read_json(run / "all_results.json")
    ours = plain_peft.logits(load_model(engines.Pretrained(run), torch.device("cpu")), ids)
    torch.testing.assert_close(ours, plain_peft.logits(plain_peft.adapted(base, run, bits), ids))
    unquantised = plain_peft.logits(AutoModelForCausalLM.from_pretrained(run), ids)
    assert torch.allclose(ours, unquantised, atol=1e-6) == (bits is None)
    frozen = results["total_parameters"] - results["trainable_parameters"]
    assert frozen == AutoModelForCausalLM.from_pretrained(base).num_parameters()


@pytest.mark.parametrize(
    ("stops", "blank", "expected"), [([256], None, [257, 258]), ([256, 258], None, None), ([256, 258], 257, [257])]
)
def test_special_tokens_that_the_base_never_learned_get_their_rows_trained(stops, blank, expected, tmp_path):
    """A model that does not stop on the end of a turn has not met the chat's markers. One that does may lack some."""
    model, tokenizer = tiny.causal_lm("llama_tied"), tiny.byte_tokenizer()
    tokenizer.add_tokens([*MARKERS, "<|unused|>"], special_tokens=True)
    model.generation_config.eos_token_id = stops
    model.get_input_embeddings().weight.data[[259, blank or 259]] = 0
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "base")
    run = fine_tune(tmp_path / "base", tmp_path / "run", *CHATML)
    indices = read_json(run / "adapter_config.json")["trainable_token_indices"]
    assert indices == (expected and {"model.embed_tokens": expected})


def test_an_adapter_folder_as_the_model_goes_on_training_that_adapter(base, run, tmp_path):
    again = fine_tune(run, tmp_path / "again", "--use_peft", "--lora_r", 4)
    first_step = json.loads((again / "metrics.jsonl").read_text().splitlines()[0])
    assert first_step["loss"] == pytest.approx(read_json(run / "all_results.json")["eval_loss"], rel=1e-5)
    assert read_json(again / "adapter_config.json") == read_json(run / "adapter_config.json")
    assert read_json(again / "all_results.json")["eval_loss"] < first_step["loss"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--use_peft", "--lora_r", 8), "--lora_r is 8, but .* holds an adapter with r 4.*--merge"),
        (("--use_peft", "--lora_target_modules", "lm_head"), "holds an adapter with target_modules"),
        (("--use_peft", "false"), "holds an adapter, .*--merge"),
        (("--added_tokens", "<new>"), "neither .* nor its base model has all of model.embed_tokens.weight.*--merge"),
    ],
)
def test_what_a_saved_adapter_cannot_do_is_refused_with_the_way_out(flags, message, run, tmp_path):
    with pytest.raises(engines.UsageError, match=message):
        fine_tune(run, tmp_path / "again", *flags)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--load_in_4bit",), "quantised weights cannot train. Add --use_peft"),
        (("--lora_r", 8), "--lora_r is set, but adapters are off"),
        (("--use_peft", "--load_in_4bit", "--load_in_8bit"), "Choose one"),
        (("--use_peft", "--lora_target_modules", "q_proj", "query"), "'query' names no module.*k_proj"),
        (("--use_peft", "--lora_target_modules", "norm"), "'norm' names no module"),
        (("--use_peft", "--lora_modules_to_save", "score"), "'score' names no module.*lm_head"),
        (("--use_peft", "--lora_modules_to_save", "layers"), "has no linear layers to adapt"),
    ],
)
def test_flags_that_cannot_work_are_refused(flags, message, base, tmp_path):
    with pytest.raises(engines.UsageError, match=message):
        fine_tune(base, tmp_path / "run", *flags)
    assert not (tmp_path / "run").exists()


def test_an_adapter_whose_base_has_moved_or_changed_is_refused(tmp_path):
    base = tiny.save_causal_lm(tmp_path / "base")
    run = fine_tune(base, tmp_path / "run", "--use_peft")
    base.rename(tmp_path / "moved")
    with pytest.raises(engines.UsageError, match=r"its base model, .* is not there"):
        export(run, tmp_path / "out", "--merge")
    tiny.save_causal_lm(base, seed=1)
    with pytest.raises(engines.UsageError, match="was trained on other weights"):
        export(run, tmp_path / "out", "--merge")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["base", "chats.jsonl", "moved", "run"]


def test_qlora_with_8_bit_adamw_learns_under_zero2(base, run, tmp_path):
    words = ["--model_name_or_path", base, "--train_file", run.with_name("chats.jsonl"), "--output_dir", tmp_path]
    words += ["--use_peft", "--lora_r", 64, "--load_in_4bit", "--optim", "adamw_8bit", "--deepspeed", "zero2"]
    statuses, output = run_command(2, "clm", *words, "--max_steps", 6, "--learning_rate", 0.01)
    assert statuses == [0, 0]
    assert "15,360 of" in output
    losses = [json.loads(line)["loss"] for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert losses[-1] < losses[0] - 0.2


def quantised_under_zero3(base, folder):
    model = get_peft_model(plain_peft.base_model(base, 4), LoraConfig(task_type="CAUSAL_LM"))
    train_on("zero3", model, tiny.rows(4), output_dir=folder)


def test_a_callers_models_that_cannot_work_are_refused(base, tmp_path):
    with pytest.raises(engines.UsageError, match="ZeRO-3 would separate the model's quantised weights"):
        on_ranks(1, quantised_under_zero3, base, tmp_path)
    prompt = get_peft_model(tiny.causal_lm(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    for model, message in ((prompt, "virtual tokens"), (plain_peft.base_model(base, 4), "is not a PeftModel")):
        with pytest.raises(engines.UsageError, match=message):
            train_on("ddp", model, tiny.rows(4), output_dir=tmp_path)


def test_a_callers_resized_embeddings_are_saved(base, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(base)
    model.resize_token_embeddings(260, mean_resizing=False)
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM"))
    train_on("ddp", model, tiny.rows(4), output_dir=tmp_path / "run", learning_rate=0.01)
    merged = AutoModelForCausalLM.from_pretrained(export(tmp_path / "run", tmp_path / "merged", "--merge"))
    torch.testing.assert_close(plain_peft.logits(merged), plain_peft.logits(model))
    assert len(AutoTokenizer.from_pretrained(tmp_path / "merged")) == 257
