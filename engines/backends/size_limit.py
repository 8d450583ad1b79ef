"""Keeps the tensors that a bitsandbytes optimizer updates within its CUDA kernels, which count values in an int32.

ZeRO makes one flat tensor of a rank's share of each parameter group, so a large group is split into several.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from engines.config.run_config import RunConfig
from engines.errors import UsageError
from engines.optim.schedules import Schedule

# Under 2**30 with ZeRO's padding. Where groups are split decides the 8-bit blocks, so checkpoints depend on this value.
_MAX_SHARE = 10**9
# The kernels round a length up to whole blocks.
_KERNEL_LIMIT = 2**31 - 4096

_SPLIT_FROM = "split_from"
"""In a parameter group that was split off another: that one's index."""


def limit_sizes(optimizer: Optimizer, model: nn.Module, run_config: RunConfig) -> None:
    """Call this before ZeRO takes the optimizer. The groups that it had keep their indices."""
    if not _is_bitsandbytes(optimizer):
        return
    is_flattened = run_config.flattens_parameters
    ranks = run_config.mesh.dp_sp_size if is_flattened else 1
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and _overflows(share := _share(parameter, ranks), run_config):
            raise UsageError(
                f"{type(optimizer).__name__} cannot update {name}: a rank holds {share:,} of its values, and "
                f"bitsandbytes' kernels take at most {_KERNEL_LIMIT:,}. Shard it over more ranks with ZeRO, freeze it, "
                "or use torch's AdamW (--optim adamw)."
            )
    if not is_flattened:
        return
    for index, group in enumerate(list(optimizer.param_groups)):
        group["params"], *rest = _split(group["params"], ranks)
        for parameters in rest:
            optimizer.param_groups.append({**group, "params": parameters, _SPLIT_FROM: index})


def has_split_groups(optimizer: Optimizer) -> bool:
    return any(_SPLIT_FROM in group for group in optimizer.param_groups)


def overflow_in(record: Mapping[str, Any], optimizer: Optimizer, run_config: RunConfig) -> str | None:
    """Why the kernels cannot resume the optimizer state that a checkpoint's record describes; None if they can."""
    if not _is_bitsandbytes(optimizer):
        return None
    largest = max((flat_param[0] for flat_params in record["units"] or () for flat_param in flat_params), default=0)
    if not _overflows(largest, run_config):
        return None
    return f"its {record['class']} was given {largest:,} values at once, and its kernels did not update them all"


def schedule_for(optimizer: Optimizer, make_schedule: Callable[[], Schedule]) -> Schedule:
    """A scheduler may have a setting for each group, so it sees the groups as they were before any was split."""
    if not has_split_groups(optimizer):
        return make_schedule()
    with _original_groups(optimizer):
        schedule = make_schedule()

    def on_all_groups(step: int) -> None:
        with _original_groups(optimizer):
            schedule(step)

    return on_all_groups


@contextmanager
def _original_groups(optimizer: Optimizer) -> Iterator[None]:
    """Afterwards, each group that was split off takes the settings of its original."""
    groups = optimizer.param_groups
    optimizer.param_groups = [group for group in groups if _SPLIT_FROM not in group]
    try:
        yield
    finally:
        optimizer.param_groups = groups
    for group in groups:
        if _SPLIT_FROM in group:
            group.update({key: value for key, value in groups[group[_SPLIT_FROM]].items() if key != "params"})


def _split(parameters: list[Tensor], ranks: int) -> list[list[Tensor]]:
    parts: list[list[Tensor]] = [[]]
    total = 0
    for parameter in parameters:
        share = _share(parameter, ranks)
        if parts[-1] and total + share > _MAX_SHARE:
            parts.append([])
            total = 0
        parts[-1].append(parameter)
        total += share
    return parts


def _share(parameter: Tensor, ranks: int) -> int:
    return math.ceil(parameter.numel() / ranks)


def _overflows(values: int, run_config: RunConfig) -> bool:
    """On a CPU, and so with offload, bitsandbytes updates with torch's own operators."""
    is_offloaded = run_config.deepspeed is not None and "offload_optimizer" in run_config.deepspeed.offloads
    return values > _KERNEL_LIMIT and run_config.world.device.type == "cuda" and not is_offloaded


def _is_bitsandbytes(optimizer: Optimizer) -> bool:
    """By name, since importing bitsandbytes takes seconds."""
    return any(kind.__module__.startswith("bitsandbytes.") for kind in type(optimizer).__mro__)
