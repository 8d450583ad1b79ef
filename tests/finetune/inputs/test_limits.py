"""Past a limit, the answer is a short message, at once."""

import json
import shutil
import sys

import pytest
import torch

from engines import Settings, train
from engines.errors import UsageError
from engines.settings import as_record
from engines.system.nesting import load_json, nests_too_deep
from finetune import cli
from finetune.flags import parsing
from finetune.inputs.classify.dataset import TextEncoder
from finetune.inputs.readers.reading import MAX_TOKENISED_CHARACTERS
from finetune.jobs.clm.flags import ClmJob
from tests.support import tiny
from tests.support.reading import write

pytestmark = pytest.mark.timeout(60)


def nested(depth):
    return "[" * depth + "]" * depth


def aliases(levels, width):
    items = (f"&a{level + 1} [{', '.join([f'*a{level}'] * width)}]" for level in range(levels))
    return f"[&a0 [x], {', '.join(items)}]"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.save_causal_lm(tmp_path_factory.mktemp("base"))


@pytest.fixture
def refusal(base, tmp_path, capsys):
    def refusal(*words, model=base):
        data = write(tmp_path, "rows.jsonl", '{"text": "One row."}')
        argv = ["clm", "--model_name_or_path", model, "--train_file", data, "--output_dir", tmp_path / "run", *words]
        assert cli.main(list(map(str, argv))) == 2
        message = capsys.readouterr().err.partition("error: ")[2]
        assert len(message) < 600
        return message

    return refusal


@pytest.mark.parametrize("key", ["seed", "train_file", "do_eval", "fsdp"])
@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (aliases(9, 9), "with its aliases written out"),
        (aliases(100, 1), "nests deeper"),
        (nested(100_000), "nests deeper"),
        ("&a [*a]", "recursive"),
    ],
    ids=["wide", "chained", "deep", "circular"],
)
def test_a_config_file_that_stands_for_too_much_is_refused(refusal, tmp_path, key, value, cause):
    assert cause in refusal("--config", write(tmp_path, "run.yaml", f"{key}: {value}"))


def test_ordinary_aliases_are_read(tmp_path):
    path = write(tmp_path, "run.yaml", "eval_steps: &every 50\nsave_steps: *every\n")
    assert parsing.read(ClmJob, ["--config", str(path)], prog="clm").values == {"eval_steps": 50, "save_steps": 50}


@pytest.mark.parametrize(
    ("flag", "value", "wanted"),
    [
        ("num_train_epochs", "1e300", "at most 1,000,000,000"),
        ("num_train_epochs", "1e-12", "at least 1e-09"),
        ("max_shard_megabytes", "1e-7", "at least 0.001"),
        ("max_steps", "9" * 400, "at most 9,223,372,036,854,775,807"),
        ("learning_rate", "1e39", "at most 1e+30"),
        ("learning_rate", "1e999", "a finite number"),
        ("adam_epsilon", "1e-50", "at least 1e-30"),
        ("ddp_timeout", 10**15, "at most 5,000,000,000"),
        ("dataloader_num_workers", 10**6, "at most 1,024"),
        ("lora_r", 10**9, "at most 65,536"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_an_absurd_number_is_refused(refusal, flag, value, wanted):
    assert f"--{flag} must be {wanted}, not" in refusal(f"--{flag}", value)


def test_the_large_numbers_that_recipes_use_for_never_are_taken():
    given = {"ddp_timeout": 180_000_000, "save_steps": sys.maxsize, "max_grad_norm": 1e30, "seed": 2**128}
    assert as_record(Settings(**given)).items() >= given.items()


def test_a_shard_size_that_would_fill_the_disk_with_files_is_refused(tmp_path):
    settings = Settings(output_dir=tmp_path, max_shard_megabytes=0.001)
    with pytest.raises(UsageError, match="would make 128,000 files"):
        train(torch.nn.Linear(4000, 4000, bias=False), [(torch.zeros(4000), 0)], settings)


def test_the_limit_on_nesting_is_64_levels():
    assert not nests_too_deep(load_json(nested(64)))
    for depth in (65, 100_000):
        with pytest.raises(ValueError, match="64 levels"):
            load_json(nested(depth))


@pytest.mark.parametrize("depth", [500, 100_000])
def test_a_deep_deepspeed_config_is_refused(refusal, tmp_path, depth):
    assert "nests deeper" in refusal("--deepspeed", write(tmp_path, "ds.json", f'{{"a": {nested(depth)}}}'))


def test_a_loss_scale_that_no_float_holds_is_refused(refusal, tmp_path):
    path = write(tmp_path, "ds.json", '{"fp16": {"enabled": true, "initial_scale_power": 5000}}')
    assert "fp16.initial_scale_power" in refusal("--deepspeed", path)


@pytest.mark.parametrize(
    "name",
    ["config", "generation_config", "tokenizer_config", "tokenizer", "adapter_config", "model.safetensors.index"],
)
def test_a_deep_file_of_a_model_is_refused(refusal, base, tmp_path, name):
    model = shutil.copytree(base, tmp_path / "model")
    path = model / f"{name}.json"
    content = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(content | {"deep": "HERE"}).replace('"HERE"', nested(100_000)))
    if name.endswith("index"):
        (model / "model.safetensors").unlink()
    assert "nests" in refusal(model=model)


@pytest.mark.parametrize("side", ["right", "left"])
def test_of_an_enormous_text_only_the_end_that_is_kept_is_tokenised(side):
    tokenizer, calls = tiny.byte_tokenizer(), []
    tokenizer.truncation_side = side

    class Watched:
        truncation_side = side

        def __call__(self, texts, **options):
            calls.append(sum(map(len, texts)))
            return tokenizer([text[:20] + text[-20:] for text in texts], **options)

    text = "The start. " + "x" * 30_000_000 + " The end."
    (row,), (length,) = TextEncoder(Watched(), max_length=8).tokens([[text]])
    assert tokenizer.decode(row["input_ids"]) == (text[:8] if side == "right" else text[-8:])
    assert length > 8
    assert max(calls) == MAX_TOKENISED_CHARACTERS


def test_the_sides_of_an_enormous_pair_share_the_limit():
    given = []

    class Watched:
        truncation_side = "right"

        def __call__(self, firsts, seconds, **options):
            given.append(len(firsts[0]) + len(seconds[0]))
            return {"input_ids": [[1]]}

    TextEncoder(Watched(), max_length=8).tokens([["x" * 2_000_000] * 2])
    assert given == [MAX_TOKENISED_CHARACTERS]
