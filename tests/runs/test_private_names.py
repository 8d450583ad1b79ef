"""The unpublished names of DeepSpeed that its adapter leans on. If a release changes one, this says which."""

import functools
import inspect

import pytest
import torch

from engines.distributed.mesh import Mesh
from engines.distributed.world import one_device
from tests.support.ranks import on_ranks

OF_THE_ENGINE = {
    1: ["optimizer.fp32_groups_gradients_flat"],
    2: [
        "optimizer.loss_scaler.cur_scale",
        "optimizer.single_partition_of_fp32_groups",
        "optimizer.parallel_partitioned_bit16_groups",
        "optimizer._grad_acc_hooks",
        "optimizer._global_grad_norm",
        "optimizer.overflow",
        "optimizer.averaged_gradients",
        "optimizer._use_compact_grad_partition_buffer",
        "optimizer._lazy_init_hp_params_optimizer_state",
        "optimizer.update_lp_params",
        "optimizer._update_model_bit16_weights",
        "optimizer._link_all_hp_params",
        "_flush_coalesced_reduction_zero12",
    ],
    3: [
        "optimizer.loss_scaler.cur_scale",
        "optimizer.fp32_partitioned_groups_flat",
        "optimizer.grad_position",
        "optimizer.get_param_id",
        "optimizer.parameter_offload.partition_all_parameters",
        "optimizer.parameter_offload.param_coordinator._invalidate_trace",
        "module.weight.ds_tensor",
        "module.weight.ds_numel",
        "module.weight.ds_id",
    ],
}


def look_up_on_an_engine(stage):
    from engines.backends.zero import deepspeed_adapter

    deepspeed_adapter.join(one_device())
    config = {"train_batch_size": 1, "zero_optimization": {"stage": stage, "reduce_bucket_size": 100}}
    if stage == 1:
        # This gets DeepSpeed's BF16_Optimizer.
        config |= {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}}
    module = torch.nn.Linear(4, 4)
    engine, _ = deepspeed_adapter.start(module, torch.optim.AdamW(module.parameters()), config, Mesh(one_device()))
    return [functools.reduce(getattr, path.split("."), engine) is not None for path in OF_THE_ENGINE[stage]]


@pytest.mark.parametrize("stage", OF_THE_ENGINE)
def test_deepspeeds_engine_has_what_the_adapter_reads(stage):
    assert all(*on_ranks(1, look_up_on_an_engine, stage))


def test_deepspeed_still_reads_the_switch_for_its_shared_memory_extension():
    from deepspeed.comm.torch import build_shm_op

    assert "__compatible_ops__" in inspect.getsource(build_shm_op)


def test_deepspeed_keeps_its_process_groups_where_the_adapter_looks():
    from deepspeed.utils import groups

    assert hasattr(groups, "mpu")
    assert "if _WORLD_GROUP is None" in inspect.getsource(groups._clone_world_group)
