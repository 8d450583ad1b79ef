"""Generation during evaluation gives what plain `generate` and the metrics' own packages give, on every layout."""

import json
import signal
from contextlib import nullcontext
from dataclasses import replace
from statistics import mean
from unittest import mock

import pytest
import sacrebleu
import torch
import transformers
from rouge_score.rouge_scorer import RougeScorer

import engines
from engines.distributed import world
from engines.models.adapters.lora import Lora
from engines.models.adapters.source import Adapted
from engines.objectives.causal_lm.objective import CausalLM
from engines.objectives.generation.decoding import Decoder
from engines.objectives.generation.evaluation import Generation
from engines.objectives.generation.options import GenerationOptions
from engines.objectives.seq2seq.objective import Seq2Seq
from engines.system import memory
from engines.trainer.fit import fit
from engines.trainer.task import Task
from finetune import cli
from tests.support import runs, tiny
from tests.support.layouts import deepspeed_config
from tests.support.ranks import on_ranks

TOKENIZER = tiny.byte_tokenizer()
LETTERS = TOKENIZER.encode("abc ")
# With many stop tokens the rows, and so the ranks, finish at different times.
STOPS = [256, *TOKENIZER.encode("c")]
NEW_TOKENS, POSITIONS = 5, 64
# The first prompt leaves room for fewer new tokens than the others do. Its batch has no partner on the other rank.
PROMPTS = ["ab " * 20 + "b", "a b a b b a", "b", "bb a", "ba ab", "a"]
ROWS = [{"input_ids": TOKENIZER.encode(prompt + " a"), "prompt": TOKENIZER.encode(prompt)} for prompt in PROMPTS]
SETTINGS = {"bf16": False, "optim": "sgd", "learning_rate": 1e-3, "max_steps": 1, "warmup_steps": 0, "save_steps": 0}
SETTINGS |= {"global_batch_size": 2, "per_device_eval_batch_size": 2}
REFERENCE = "a b"
# With this seed, every model's completions differ in length.
SEED = 1
# The layout, the model, the adapters' bits or None for no adapters, the beams, and whether ZeRO-3's weights fit.
CASES = [
    ("ddp", "gpt2_dropout", None, 1, True),
    ("zero1", "llama_tied", None, 1, True),
    ("zero2_offload", "llama", 0, 2, True),
    ("zero3_offload", "llama_tied", None, 1, True),
    ("zero3", "gpt2_dropout", None, 1, False),
    ("zero3", "llama", 4, 1, True),
    ("zero3", "llama", 4, 1, False),
    ("zero3", "t5", None, 1, False),
]


def tiny_t5():
    torch.manual_seed(SEED)
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
    config = transformers.T5Config(vocab_size=tiny.VOCABULARY, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config)


def save_model(folder, name):
    sizes = {"num_hidden_layers": 1, "initializer_range": 0.3, "max_position_embeddings": POSITIONS}
    model = tiny_t5() if name == "t5" else tiny.causal_lm(name, SEED, **sizes)
    others = [token for token in range(tiny.VOCABULARY) if token not in LETTERS]
    model.generation_config.update(eos_token_id=STOPS, suppress_tokens=others, do_sample=True, repetition_penalty=1.5)
    model.save_pretrained(folder)
    return folder


def train(base, folder, layout="ddp", bits=None, beams=1, *, generates=True):
    settings = engines.Settings(output_dir=folder, deepspeed=deepspeed_config(layout), **SETTINGS, **runs.AUTO)
    if base.name == "gpt2_dropout":
        settings = replace(settings, max_steps=2, eval_steps=1)
    model, objective, rows = engines.Pretrained(base), CausalLM(), ROWS
    if base.name == "t5":
        model, objective = engines.Pretrained(base, auto_class=transformers.AutoModelForSeq2SeqLM), Seq2Seq()
        rows = [row | {"labels": LETTERS} for row in ROWS]
    if bits is not None:
        model = Adapted(model, Lora(r=4, lora_alpha=16), bits or None)
    options = GenerationOptions(
        predict_with_generate=generates, generation_max_length=NEW_TOKENS, generation_num_beams=beams
    )
    objective.generation = Generation.of(
        options, settings, TOKENIZER, split=lambda row: (row["prompt"], REFERENCE), metrics=("rouge", "bleu", "chrf")
    )
    return fit(Task(model, objective, rows, rows), settings, world.launched(60))


def stop_while_generating(base, folder):
    """The checkpoint is then saved while ZeRO-3's weights are gathered."""
    generate = Decoder.generate

    def interrupted(*args, **keywords):
        signal.raise_signal(signal.SIGTERM)
        return generate(*args, **keywords)

    with mock.patch.object(Decoder, "generate", interrupted), pytest.raises(engines.TrainingStopped, match="step 1"):
        train(base, folder, "zero3")


def train_all(folder):
    metrics = []
    for number, (layout, name, bits, beams, fits) in enumerate(CASES):
        # As on a device that is too small for the unsharded weights.
        with (
            nullcontext()
            if fits
            else mock.patch.object(memory, "memory_info", return_value=memory.MemoryInfo(2**40, 0))
        ):
            metrics.append(train(folder / name, folder / str(number), layout, bits, beams).metrics)
    train(folder / "gpt2_dropout", folder / "plain", "zero3", generates=False)
    stop_while_generating(folder / "gpt2_dropout", folder / "stopped")
    train(folder / "gpt2_dropout", folder / "stopped", "zero3")
    return [{name: value for name, value in own.items() if name.startswith("eval_")} for own in metrics]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("generation")
    for name in {case[1] for case in CASES}:
        save_model(folder / name, name)
    first, second = on_ranks(2, train_all, folder)
    assert first == second
    return folder, first


def plain_completions(model, prompts, new_tokens, **keywords):
    """One unpadded prompt at a time."""
    for ids in map(TOKENIZER.encode, prompts):
        room = min(new_tokens, model.config.max_position_embeddings - len(ids))
        yield model.generate(torch.tensor([ids]), max_new_tokens=room, do_sample=False, **keywords)[0, len(ids) :]


def scores_of(model, beams):
    completions = list(plain_completions(model.eval(), PROMPTS, NEW_TOKENS, num_beams=beams))
    assert len(set(map(len, completions))) > 1
    texts = [TOKENIZER.decode(ids).removesuffix("c").strip() for ids in completions]
    scorer, references = RougeScorer(["rouge1", "rougeL"], use_stemmer=True), [[REFERENCE] * len(texts)]
    return {
        **{f"eval_{n}": 100 * mean(scorer.score(REFERENCE, t)[n].fmeasure for t in texts) for n in scorer.rouge_types},
        "eval_bleu": sacrebleu.corpus_bleu(texts, references).score,
        "eval_chrf": sacrebleu.corpus_chrf(texts, references).score,
        "eval_gen_len": mean(map(len, completions)),
        "eval_gen_samples": len(PROMPTS),
    }


def assert_has(metrics, expected):
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize("number", range(5))
def test_two_ranks_match_plain_generate_and_the_packages(trained, number):
    folder, metrics = trained
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / str(number))
    model.generation_config = transformers.GenerationConfig.from_pretrained(folder / CASES[number][1])
    assert_has(metrics[number], scores_of(model, CASES[number][3]))


@pytest.mark.parametrize(("name", "bits", "numbers"), [("llama", 4, (5, 6)), ("t5", None, (7,))])
def test_sharded_qlora_and_an_encoder_decoder_match_one_process(trained, tmp_path, name, bits, numbers):
    folder, metrics = trained
    alone = train(folder / name, tmp_path, bits=bits).metrics
    assert alone["eval_chrf"] > 0
    for number in numbers:
        assert_has(metrics[number], {key: alone[key] for key in ("eval_chrf", "eval_gen_len", "eval_gen_samples")})


def test_generating_leaves_training_with_dropout_as_it_was(trained):
    folder, _ = trained
    torch.testing.assert_close(runs.weights(folder / "4"), runs.weights(folder / "plain"), rtol=0, atol=0)


def test_a_run_that_is_stopped_while_it_generates_resumes_exactly(trained):
    folder, _ = trained
    runs.assert_identical(folder / "stopped", folder / "4")


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    rows = [{"prompt": f"{word}?", "completion": f"{word} it"} for word in ("go", "do", "be")]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (folder / "plain.txt").write_text("Some words.\n")
    words = ["clm", "--model_name_or_path", tiny.save_causal_lm(folder / "base"), "--bf16", "false"]
    return folder, [*map(str, words), "--train_file", str(folder / "rows.jsonl"), "--sample_answers", "0"]


def test_clm_chooses_its_best_model_by_exact_match(job, tmp_path):
    folder, words = job
    scoring = ["--validation_file", str(folder / "rows.jsonl"), "--predict_with_generate"]
    flags = "--max_steps 45 --eval_steps 15 --learning_rate 1e-2 --metric_for_best_model exact_match"
    assert not cli.main([*words, *scoring, *flags.split(), "--load_best_model_at_end", "--output_dir", f"{tmp_path}/a"])
    scores = {line["step"]: line["eval_exact_match"] for line in runs.history(tmp_path / "a") if "eval_loss" in line}
    results = json.loads((tmp_path / "a/all_results.json").read_text())
    assert scores[15] < scores[45] == results["eval_exact_match"] == results["eval_rougeL"] == 100
    assert results["best_step"] == max(scores, key=scores.get)
    again = ["clm", "--model_name_or_path", f"{tmp_path}/a", "--do_train", "false", "--output_dir", f"{tmp_path}/b"]
    assert not cli.main([*again, *scoring])
    assert json.loads((tmp_path / "b/all_results.json").read_text())["eval_exact_match"] == 100


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--predict_with_generate", "needs validation or test data"),
        ("--predict_with_generate --validation_file {}/plain.txt", "the validation data has none"),
        ("--predict_with_generate --pipeline_parallel_size 2", "and --pipeline_parallel_size is set"),
        ("--validation_file {}/rows.jsonl --metric_for_best_model rougeL", "need --predict_with_generate"),
    ],
)
def test_what_cannot_generate_is_refused_before_training(job, tmp_path, capsys, flags, message):
    folder, words = job
    assert cli.main([*words, *flags.format(folder).split(), "--output_dir", str(tmp_path)]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "metrics.jsonl").exists()
