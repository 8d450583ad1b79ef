"""The activation memory that `finetune plan` finds on the meta device, against a real micro-batch's."""

import pytest
import torch

from engines import Settings
from engines.config.run_config import RunConfig
from engines.distributed.mesh import Mesh
from engines.distributed.world import World
from engines.models.source import enable_activation_checkpointing
from finetune.commands.plan.meta_model import MetaModel
from finetune.commands.plan.torch_adapter import MemoryMeter
from finetune.commands.plan.trial import MicroBatchShape, Trials
from finetune.jobs.clm.plan import clm_workload
from tests.support import tiny
from tests.support.parity import prepared


@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize("name", ["llama", "gpt_neox", "gemma"])
def test_a_trial_of_three_layers_with_no_values_finds_the_peak_of_a_real_micro_batch(name, recomputes):
    model, lengths = tiny.causal_lm(name, num_hidden_layers=8).train(), (200, 90)
    run_config = RunConfig(Settings(), None, torch.float32, Mesh(World(torch.device("cpu"))))
    trials = Trials(MetaModel(model, clm_workload(200)), run_config)
    found = trials.measure(
        MicroBatchShape(lengths, torch.float32, is_autocast=False, gradient_checkpointing=recomputes)
    )
    if recomputes:
        enable_activation_checkpointing(model)
    objective, collator = prepared(model)
    batch = collator.collate([{"input_ids": [1] * length} for length in lengths], range(2))
    with objective.active(model), torch.profiler.profile(profile_memory=True) as profile:
        objective.compute_loss(model, batch).loss.backward()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    sizes = torch.tensor([event.nbytes() for event in events if event.name() == "[memory]"])
    assert not trials.is_rough
    assert max(found.forward, found.loss_backward, found.layers_backward) == pytest.approx(
        sizes.cumsum(0).max().item(), rel=0.15
    )


def test_the_meter_counts_a_tensor_once_and_forgets_it_when_it_is_gone():
    with MemoryMeter() as meter:
        kept = torch.zeros(10).view(2, 5).add_(1)
        torch.zeros(100)
    assert (meter.live, meter.peak) == (kept.nbytes, 440)
