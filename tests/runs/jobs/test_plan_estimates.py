"""`finetune plan` against real runs, and against the ZeRO paper."""

import pytest
import torch
import transformers

from benchmarks.harness import on_fresh_ranks
from benchmarks.planning import measured, planned
from engines import Settings
from engines.models.source import enable_activation_checkpointing
from finetune.commands.plan.activations import Activations, Pass
from finetune.commands.plan.meta_model import MetaModel
from finetune.commands.plan.torch_adapter import Meter
from tests.engines.kernels.test_fast_paths import prepared
from tests.finetune.commands.test_plan import plan_of
from tests.support import tiny
from tests.support.clm_job import ROOT
from tests.support.ranks import on_ranks

TEXT = {"train_file": ROOT / "LICENSE", "file_format": "text", "global_batch_size": 4, "bf16": False}
LORA = {"use_peft": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save_causal_lm(
        tmp_path_factory.mktemp("model"), hidden_size=128, intermediate_size=512, num_hidden_layers=4
    )


@pytest.mark.parametrize(
    "more",
    [
        {},
        *({"deepspeed": config, "bf16": bf16} for config in ("zero1", "zero2", "zero3") for bf16 in (False, True)),
        *({"deepspeed": "zero2_offload", "bf16": bf16} for bf16 in (False, True)),
        {"deepspeed": "zero3_offload"},
        {"optim": "sgd", "bf16": True},
        {"optim": "adamw_8bit"},
        LORA | {"bf16": True},
        LORA | {"deepspeed": "zero3"},
        LORA | {"load_in_4bit": True, "deepspeed": "zero2"},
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


def test_7_5_billion_parameters_on_64_devices_take_what_the_zero_paper_says(tmp_path, capsys):
    sizes = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "vocab_size": 124_928}
    transformers.LlamaConfig(**sizes).save_pretrained(tmp_path)
    plan = plan_of(capsys, tmp_path, "--devices 64 --device_memory 32GB --fp16 --max_length 64")
    assert plan["parameters"] == pytest.approx(7.5e9, rel=1e-4)
    replicated, *sharded = (row["state"] for row in plan["layouts"][:4])
    assert [round(state / 1e9, 1) for state in sharded] == [31.4, 16.6, 1.9]
    # The paper has 16 bytes a parameter there too, but ours hold no 16-bit weights. The layers' come on top.
    in_layers = 32 * 4096 * (4 * 4096 + 3 * 11008)
    assert round((replicated - 2 * in_layers) / 1e9, 1) == 120


@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize("name", ["llama", "gpt_neox", "gemma"])
def test_a_trial_of_three_layers_with_no_values_finds_the_peak_of_a_real_pass(name, recomputes):
    model, lengths = tiny.causal_lm(name, num_hidden_layers=8).train(), (200, 90)
    trial = Activations(MetaModel(model, 200), Settings(), is_clm=True)
    expected = trial.peak(Pass(lengths, torch.float32, is_autocast=False, recomputes=recomputes))
    if recomputes:
        enable_activation_checkpointing(model)
    objective, collation = prepared(model)
    batch = collation.collate([{"input_ids": [1] * length} for length in lengths], range(2))
    with objective.active(model), torch.profiler.profile(profile_memory=True) as profile:
        objective.compute_loss(model, batch).loss.backward()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    sizes = torch.tensor([event.nbytes() for event in events if event.name() == "[memory]"])
    assert not trial.is_rough
    assert expected == pytest.approx(sizes.cumsum(0).max().item(), rel=0.15)


def test_the_meter_counts_a_tensor_once_and_forgets_it_when_it_is_gone():
    with Meter() as meter:
        kept = torch.zeros(10).view(2, 5).add_(1)
        torch.zeros(100)
    assert (meter.live, meter.peak) == (kept.nbytes, 440)
