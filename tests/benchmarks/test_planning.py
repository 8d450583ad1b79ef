"""`finetune plan` against real runs."""

import pytest

from benchmarks.harness import on_fresh_ranks
from benchmarks.planning import measured, planned
from tests.support import tiny
from tests.support.clm_job import ROOT
from tests.support.ranks import on_ranks

TEXT = {"train_file": ROOT / "LICENSE", "file_format": "text", "global_batch_size": 4, "bf16": False}
LORA = {"use_peft": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save_causal_lm(
        tmp_path_factory.mktemp("model"), hidden_size=128, intermediate_size=4096, num_hidden_layers=2
    )


@pytest.mark.parametrize(
    "more",
    [
        {},
        {"deepspeed": "zero1"},
        {"deepspeed": "zero1", "bf16": True},
        {"deepspeed": "zero2", "optim": "adafactor"},
        {"deepspeed": "zero3", "bf16": True, "sequence_parallel_size": 2},
        {"deepspeed": "zero2_offload", "bf16": True},
        {"deepspeed": "zero3_offload"},
        {"optim": "sgd", "bf16": True},
        {"optim": "paged_adamw_8bit"},
        LORA | {"bf16": True, "tensor_parallel_size": 2},
        LORA | {"load_in_4bit": True, "deepspeed": "zero3"},
    ],
    ids=lambda more: "-".join(f"{name}={value}" for name, value in more.items()),
)
def test_the_state_and_the_checkpoint_are_within_5_percent_of_a_real_run(more, model, tmp_path):
    flags = TEXT | {"model_name_or_path": model, "max_length": 8, "max_tokens_per_microbatch": 8} | more
    (real, _), plan = on_ranks(2, measured, flags | {"output_dir": tmp_path}), planned(2, flags)
    assert plan["state"] == pytest.approx(real["state"], rel=0.05)
    assert plan["checkpoint"] == pytest.approx(real["checkpoint"], rel=0.05)


def test_the_peak_is_within_20_percent_of_a_real_run(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    flags = TEXT | {"model_name_or_path": "EleutherAI/pythia-14m", "max_length": 512, "max_tokens_per_microbatch": 512}
    flags |= {"global_batch_size": 2, "save_steps": 0}
    (real,) = on_fresh_ranks(1, measured, flags | {"output_dir": tmp_path})
    assert planned(1, flags)["peak"] == pytest.approx(real["peak"], rel=0.2)
