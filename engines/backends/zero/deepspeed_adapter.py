"""Every use of DeepSpeed's private names. test_private_names.py fails if one of them changes."""

import io
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stdout
from types import SimpleNamespace
from typing import Any

import deepspeed
import torch
from accelerate.utils import patch_environment
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.config import DeepSpeedConfig
from torch import Tensor, nn
from torch.optim import Optimizer

from engines.backends.slices import FlatParam, LocalSlice, ParamRange
from engines.distributed.mesh import Mesh
from engines.distributed.world import World, device_group, ensure_process_group
from engines.errors import UsageError
from engines.kernels import torch_adapter
from engines.models.overriding import overriding


def join(world: World) -> None:
    """Let DeepSpeed use the process group that is already there."""
    if (chosen := deepspeed.get_accelerator().device_name()) != world.device.type:
        raise UsageError(
            f"this rank runs on {world.device.type}, but DeepSpeed chose {chosen} when it was imported. Set "
            f"DS_ACCELERATOR={world.device.type} before the launch, or pass --use_cpu to put both on the CPU."
        )
    ensure_process_group(world)
    if not deepspeed.comm.is_initialized():
        # On a CPU, DeepSpeed would spend a minute compiling a shared-memory all-reduce, which then spins for ever on
        # a dead peer. This table is the only switch, and filling it in for real probes for every compiler.
        vars(deepspeed.ops).setdefault("__compatible_ops__", defaultdict(bool))["deepspeed_shm_comm"] = False
        deepspeed.init_distributed(torch.distributed.get_backend(), auto_mpi_discovery=False, verbose=False)


def check_config(config: dict[str, Any]) -> None:
    """Have DeepSpeed parse a config, which it would otherwise first do with the weights loaded."""
    DeepSpeedConfig(config)


def start(
    module: nn.Module, optimizer: Optimizer | None, config: dict[str, Any], mesh: Mesh
) -> tuple[Any, Callable[[], None]]:
    """Returns an engine, and a function that destroys it and removes what it set on the modules and parameters."""
    owners = [*module.modules(), *module.parameters()]
    before = [dict(vars(owner)) for owner in owners]
    linear = nn.functional.linear
    with ExitStack() as starting:
        # DeepSpeed reads this as it runs too, and only a launcher sets it.
        device_index = mesh.world.device.index or 0
        starting.enter_context(patch_environment(local_rank=device_index))
        if "OMPI_COMM_WORLD_LOCAL_RANK" in os.environ:
            # It takes both for the GPU's index, and asserts that they are equal.
            starting.enter_context(patch_environment(ompi_comm_world_local_rank=device_index))
        # DeepSpeed would clone the world's group with torch's timeout, and not the run's.
        everyone = device_group([list(range(mesh.world.size))], mesh.timeout_seconds)
        # It keeps the groups of its last engine for the whole process.
        groups = deepspeed.utils.groups
        starting.enter_context(overriding(groups, _WORLD_GROUP=everyone, mpu=groups.mpu))
        if config["zero_optimization"]["stage"] == 3:
            # This shards one tensor at a time. The engine would first put the unsharded model on every rank's device.
            deepspeed.zero.Init(module=module, config_dict_or_path=config)
        # It prints some of its reports, which bypasses the user's log level.
        with redirect_stdout(io.StringIO()) as printed:
            engine, *_ = deepspeed.initialize(model=module, optimizer=optimizer, config=config, mpu=_groups(mesh))
        deepspeed.utils.logger.info(printed.getvalue())
        environment = starting.pop_all()
    changed = [
        [key for key, value in vars(owner).items() if key not in own or own[key] is not value]
        for owner, own in zip(owners, before, strict=True)
    ]

    def stop() -> None:
        with environment:
            engine.destroy()
        for owner, own, keys in zip(owners, before, changed, strict=True):
            restored = keys if isinstance(owner, nn.Module) else list(vars(owner))
            for key in restored:
                vars(owner).pop(key, None)
                if key in own:
                    vars(owner)[key] = own[key]
        # ZeRO-3 puts a function of its own in this one's place, for the whole process.
        nn.functional.linear = linear

    return engine, stop


def _groups(mesh: Mesh) -> Any:
    """The mesh, as the "model parallelism unit" that DeepSpeed asks for its process groups.

    ZeRO shards over the "sequence data parallel" group. It sums the gradient within a sequence parallel group, and
    averages it between the replicas.
    """
    if mesh.tp_size == 1 and mesh.sp_size == 1:
        return None
    replicas, shards, slices, holders = mesh.dp_group(), mesh.tp_group(), mesh.sp_group(), mesh.dp_sp_group()
    return SimpleNamespace(
        get_data_parallel_group=lambda: replicas,
        get_data_parallel_rank=lambda: mesh.dp_rank,
        get_data_parallel_world_size=lambda: mesh.dp_size,
        get_model_parallel_group=lambda: shards,
        get_model_parallel_rank=lambda: mesh.tp_rank,
        get_model_parallel_world_size=lambda: mesh.tp_size,
        get_sequence_parallel_group=lambda: slices,
        get_sequence_parallel_rank=lambda: mesh.sp_rank,
        get_sequence_parallel_world_size=lambda: mesh.sp_size,
        get_sequence_data_parallel_group=lambda: holders,
        get_sequence_data_parallel_rank=lambda: mesh.dp_sp_rank,
        get_sequence_data_parallel_world_size=lambda: mesh.dp_sp_size,
    )


def step(engine: Any, divisor: float) -> float:
    """Step with the gradient divided by `divisor`. Returns its norm, or NaN if DeepSpeed skipped the step."""
    zero = engine.optimizer
    if isinstance(zero, BF16_Optimizer):
        if divisor != 1:
            # It takes the norm from the complete gradient, and not from this rank's share.
            for gradient in zero.fp32_groups_gradients_flat:
                gradient.div_(divisor)
        engine.step()
    else:
        # ZeRO divides by its loss scale before it clips. The scale is 1 in the backward pass, where we apply our own.
        zero.loss_scaler.cur_scale = divisor
        engine.step()
        zero.loss_scaler.cur_scale = 1.0
    return float(engine.get_global_grad_norm()) if engine.was_step_applied() else math.nan


def share_master_weights(engine: Any, rank: int) -> None:
    """Make the master weights views of the parameters. In fp32, stages 1 and 2 would keep a second copy."""
    zero = engine.optimizer
    if not zero.cpu_offload:
        for masters, shares in zip(
            zero.single_partition_of_fp32_groups, zero.parallel_partitioned_bit16_groups, strict=True
        ):
            masters.data = shares[rank].data
        zero._link_all_hp_params()


@contextmanager
def not_reducing(engine: Any) -> Iterator[None]:
    """Stage 2's backward passes leave their gradients on the parameters, and reduce nothing."""
    with overriding(engine, _flush_coalesced_reduction_zero12=lambda _: None), engine.coalesce_grad_reduction():
        yield
    engine.set_gradient_accumulation_boundary(True)


def remove_gradient_hooks(engine: Any) -> None:
    """Remove the hooks by which stage 2 copies each gradient into a bucket."""
    for hook in engine.optimizer._grad_acc_hooks:
        hook.remove()


def has_gradient_shares(engine: Any) -> bool:
    """Whether stage 2 sums each group's share in one fp32 tensor on the device, as it does for a model in bf16."""
    zero = engine.optimizer
    is_on_device = engine.zero_optimization_stage() == 2 and not zero.cpu_offload
    return is_on_device and all(map(zero._use_compact_grad_partition_buffer, range(len(zero.bit16_groups))))


def take_gradient_shares(engine: Any) -> list[Tensor]:
    """Returns each group's share of the gradient after a step's last backward pass. The next step makes new ones."""
    zero = engine.optimizer
    shares = [zero.averaged_gradients[group].flat_partition for group in range(len(zero.bit16_groups))]
    zero.averaged_gradients.clear()
    return shares


def step_by(engine: Any, update: Callable[[], float]) -> float:
    """Stage 2's step, in which `update` changes this rank's master weights and returns the norm, as `step` does."""
    zero = engine.optimizer

    def own_step() -> None:
        zero._global_grad_norm = update()
        zero.overflow = not math.isfinite(zero._global_grad_norm)
        if not zero.overflow:
            zero._lazy_init_hp_params_optimizer_state()
            zero.update_lp_params()
            for group in range(len(zero.bit16_groups)):
                zero._update_model_bit16_weights(group)

    with overriding(zero, step=own_step):
        engine.step()
    return float(engine.get_global_grad_norm())


def stage_3_flat_params(engine: Any, parameters: Mapping[str, Any], rank: int) -> list[FlatParam]:
    """This rank's flat fp32 partitions, and which part of which parameter lies where in them."""
    zero = engine.optimizer
    flat_params = [FlatParam(flat, []) for flat in zero.fp32_partitioned_groups_flat]
    for name, parameter in parameters.items():
        if parameter.requires_grad and (local := partition(parameter, rank)):
            number, offset, _ = zero.grad_position[zero.get_param_id(parameter)]
            flat_params[number].ranges.append(ParamRange(name, local.start, len(local.values), offset))
    return flat_params


def stage_2_flat_param(share: Tensor, members: Mapping[str, Tensor], rank: int) -> FlatParam:
    """The same for stages 1 and 2, which make a group's `members` views of one buffer, and shard it evenly.

    DeepSpeed's own record of this, `_hp_mapping`, is wrong under "round_robin_gradients".
    """
    assert len({member.untyped_storage().data_ptr() for member in members.values()}) == 1
    first, ranges = rank * len(share), []
    for name, member in members.items():
        place = int(member.storage_offset())
        start, end = max(place, first), min(place + member.numel(), first + len(share))
        if start < end:
            ranges.append(ParamRange(name, start - place, end - start, start - first))
    return FlatParam(share, ranges)


def partition(parameter: Any, rank: int) -> LocalSlice | None:
    """This rank's share of a ZeRO-3 parameter's working copy, without its padding."""
    share: Tensor = parameter.ds_tensor.detach().view(-1)
    start = rank * len(share)
    size = min(len(share), parameter.ds_numel - start)
    return LocalSlice(start, share[:size]) if size > 0 else None


def drop_unfinished_trace(engine: Any) -> None:
    """Make ZeRO-3 record the next pass, if it has just recorded one. It prefetches in the order of that trace."""
    coordinator = engine.optimizer.parameter_offload.get_param_coordinator()
    if coordinator.is_record_trace():
        coordinator._invalidate_trace()


def drop_trace(engine: Any) -> None:
    """Make ZeRO-3 forget the order of its gathers, which is about to change."""
    coordinator = engine.optimizer.parameter_offload.get_param_coordinator()
    if not coordinator.is_invalid_trace():
        coordinator._invalidate_trace()


@contextmanager
def gathering_at_once(module: Any) -> Iterator[None]:
    """Make ZeRO-3 gather all of a module's weights around its call, and none around those of its submodules."""
    with ExitStack() as stack:
        external = module._external_params | {id(parameter): parameter for parameter in module.parameters()}
        stack.enter_context(overriding(module, _external_params=external))
        for part in list(module.modules())[1:]:
            stack.enter_context(torch_adapter.without_zero3_hooks(part))
        yield


@contextmanager
def unsharded(engine: Any, model: nn.Module) -> Iterator[None]:
    """Collective. Gather all of a ZeRO-3 model's weights, so that a forward pass in the block calls no collective."""
    forget_gathered(engine)
    with ExitStack() as stack:
        # One at a time: gathered together, they would be held twice for a moment.
        for parameter in model.parameters():
            stack.enter_context(deepspeed.zero.GatheredParameters([parameter]))
        for module in model.modules():
            stack.enter_context(torch_adapter.without_zero3_hooks(module))
        yield


def forget_gathered(engine: Any) -> None:
    """Drop ZeRO-3's gathered copies of small and recently used parameters: writing the shards makes them stale."""
    getattr(engine.optimizer, "parameter_offload", engine.optimizer).partition_all_parameters()
