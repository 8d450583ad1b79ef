"""What a checkpoint holds."""

import json

import pytest
import torch
import xxhash
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import engines
from tests.support import tiny
from tests.support.ranks import on_ranks
from tests.support.reference import assert_same_weights, plain_training
from tests.support.runs import train, train_here

SHARD_BYTES = 40_000


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Step 3 of a run on ZeRO-3 that takes the examples in file order, at a constant learning rate."""
    folder = tmp_path_factory.mktemp("run")
    settings = {"shuffle": False, "lr_scheduler_type": "constant", "warmup_steps": 0, "weight_decay": 0.0}
    settings |= {"save_steps": 3, "max_shard_megabytes": SHARD_BYTES / 1e6}
    on_ranks(2, train, "zero3", folder, settings, {"tokenizer": tiny.byte_tokenizer()})
    return folder / "checkpoint-3"


def test_a_checkpoint_holds_plain_pytorchs_weights_and_optimizer_state_as_documented(checkpoint):
    model = tiny.causal_lm("llama_tied")
    adamw = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-4, weight_decay=0)
    plain_training(model, tiny.rows(10), batch_size=4, epochs=1, make_optimizer=lambda _: adamw, max_norm=1.0)
    assert_same_weights(AutoModelForCausalLM.from_pretrained(checkpoint).state_dict(), model.state_dict())
    assert AutoTokenizer.from_pretrained(checkpoint).encode("ab") == tiny.byte_tokenizer().encode("ab")

    expected = {
        f"{name}/{kind}": adamw.state[parameter][kind].flatten()
        for name, parameter in model.named_parameters()
        for kind in ("exp_avg", "exp_avg_sq")
    }
    optimizer_state = {key: torch.full_like(values, torch.nan) for key, values in expected.items()}
    for path in checkpoint.glob("optimizer/*"):
        for key, values in load_file(path).items():
            owner, _, bounds = key.rpartition("/")
            optimizer_state[owner][slice(*map(int, bounds.split(":")))] = values
    torch.testing.assert_close(optimizer_state, expected, atol=1e-6, rtol=1e-4)


def test_a_checkpoint_describes_itself_and_holds_no_pickle(checkpoint):
    record = json.loads((checkpoint / "checkpoint.json").read_text())
    files = {str(path.relative_to(checkpoint)): path for path in checkpoint.rglob("*") if path.is_file()}
    del files["checkpoint.json"]
    assert record["files"] == {
        name: {"bytes": path.stat().st_size, "xxh3_128": xxhash.xxh3_128_hexdigest(path.read_bytes())}
        for name, path in files.items()
    }
    assert {path.suffix for path in files.values()} == {".json", ".safetensors"}
    assert (record["format_version"], record["settings"]["learning_rate"]) == (3, 1e-2)
    assert torch.__version__.startswith(record["libraries"]["torch"])


def test_files_keep_to_the_shard_size_and_both_ranks_write(checkpoint):
    for path in checkpoint.rglob("*.safetensors"):
        assert sum(tensor.nbytes for tensor in load_file(path).values()) <= SHARD_BYTES
    assert {path.name.split("-")[0] for path in checkpoint.glob("optimizer/*")} == {"rank00000", "rank00001"}


@pytest.mark.parametrize("wanted", ["auto", "checkpoint-8"])
def test_a_newer_format_is_refused_by_name(wanted, tmp_path):
    train_here(tmp_path)
    (tmp_path / "run.json").unlink()
    (tmp_path / "checkpoint-8/checkpoint.json").write_text('{"format_version": 99}')
    with pytest.raises(engines.UsageError, match="format version 99, and this release reads up to version 3"):
        train_here(tmp_path, resume_from_checkpoint=wanted if wanted == "auto" else tmp_path / wanted)
