"""What only a CUDA device can show of the paged optimizers, and of quantised weights that are sharded."""

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from tests.support import adapter_runs, tiny
from tests.support.gpus import on_gpus
from tests.support.layouts import train_on
from tests.support.model_parallel import TENSOR
from tests.support.parity import PLAIN
from tests.support.ranks import IS_REHEARSAL, gpu_count
from tests.support.reference import assert_same_curve

pytestmark = pytest.mark.gpu


def resumed_with_paging(optim, folder):
    """bitsandbytes pages the state of tensors with 100,000 values or more, such as ZeRO's flat partition here."""
    paged, histories = [], []

    def note_paging(optimizer, *_):
        large = [state["state1"] for tensor, state in optimizer.state.items() if state and tensor.numel() >= 10**5]
        paged.extend(getattr(moment, "is_paged", False) for moment in large)

    settings = PLAIN | {"optim": optim, "learning_rate": 1e-3, "max_steps": 3, "save_steps": 1}
    with register_optimizer_step_post_hook(note_paging):
        for run, checkpoint in (("unbroken", None), ("resumed", folder / "unbroken/checkpoint-1")):
            model, place = tiny.causal_lm(intermediate_size=512), {"resume_from_checkpoint": checkpoint}
            result = train_on("zero2", model, tiny.rows(10), output_dir=folder / run, **settings | place)
            histories.append(result.history)
    return paged, histories


@pytest.mark.parametrize("optim", ["paged_adamw_8bit", "paged_adamw_32bit"])
def test_paged_state_is_saved_and_resumes_paged(optim, tmp_path):
    paged, (unbroken, resumed) = on_gpus(1, resumed_with_paging, optim, tmp_path)
    assert set(paged) == {not IS_REHEARSAL}
    assert_same_curve(resumed, unbroken, 1e-4)


def sharded_qlora(folder, shares_a_gpu):
    """Adafactor's sums must leave the host under offload. NCCL takes one rank a GPU."""
    if shares_a_gpu:
        torch.distributed.init_process_group("gloo")
    common = {"bf16": True, "optim": "adafactor", "learning_rate": 1e-3, "gradient_checkpointing": True, "max_steps": 2}
    layouts = ("ddp", {}), ("zero3_offload", {}), ("ddp", TENSOR)
    return [
        adapter_runs.trained(layout, folder / "base", folder / str(number), {}, 4, common | settings)[0]
        for number, (layout, settings) in enumerate(layouts)
    ]


def test_sharded_qlora_with_adafactor_follows_the_unsharded(tmp_path):
    tiny.save_causal_lm(tmp_path / "base", hidden_size=128, intermediate_size=128)
    shares_a_gpu = gpu_count() < 2
    env = {"LOCAL_RANK": 0} if shares_a_gpu else None
    unsharded, *sharded = on_gpus(2, sharded_qlora, tmp_path, shares_a_gpu, env=env)
    for lines in sharded:
        assert_same_curve(lines, unsharded, 0.02)
