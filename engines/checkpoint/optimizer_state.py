"""The optimizer state in a checkpoint.

Most optimizers keep elementwise state, such as Adam's `exp_avg`. That is *portable*: it is stored as slices of the
flattened parameter, by its name, and any layout can read the slices that it needs. Other state, such as 8-bit AdamW's
blocks, is stored as each rank holds it, and only the same layout can load it.
"""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engines.backends.base import Backend
from engines.backends.optimizer_layout import stateful_params
from engines.backends.size_limit import has_split_groups
from engines.backends.slices import Columns, FlatParam, ParamRange, read_slice, write_slice
from engines.distributed.world import World
from engines.errors import UsageError
from engines.models.weight_files import read_tensor
from engines.optim import paging
from engines.storage import shards
from engines.system import atomic

FOLDER = "optimizer"


class _StoredSlice(NamedTuple):
    start: int
    end: int
    columns: Columns
    key: str
    path: Path


def write(backend: Backend, folder: Path, shard_bytes: int) -> tuple[dict[str, Any], list[Path]]:
    """Collective. Returns the manifest's record, and the files that this rank wrote. No tensor is sent."""
    world = backend.world
    states = [
        (flat_param, backend.optimizer.state.get(flat_param.parameter, {})) for flat_param in stateful_params(backend)
    ]
    is_portable = not world.sum([not all(_is_portable(flat_param, state) for flat_param, state in states)])[0]
    held = dict(_portable_tensors(states, shard_bytes) if is_portable else _per_rank_tensors(states, world.rank))
    files_of_rank = shards.group_by_size(
        (((key, held[key]), held[key].nbytes) for key in _own_keys(held, world)), shard_bytes
    )
    files, paths = {}, []
    with world.together(), atomic.writing(str(folder)):
        for number, shard in enumerate(files_of_rank):
            name = f"{FOLDER}/rank{world.rank:05d}-{number:05d}.safetensors"
            shards.write(folder / name, dict(shard))
            files[name] = [key for key, _ in shard]
            paths.append(folder / name)
    scalars: dict[str, dict[str, Any]] = {}
    for number, (flat_param, state) in enumerate(states):
        values = {key: _as_json(value) for key, value in state.items() if _is_scalar(key, value, flat_param)}
        owners = [each.name for each in flat_param.ranges] if is_portable else [f"{world.rank}/{number}"]
        scalars |= dict.fromkeys(owners, values)
    parts = world.gather({"files": files, "scalars": scalars})
    record = {
        "class": type(backend.optimizer).__name__,
        "portable": is_portable,
        "units": None if is_portable else world.gather(_flat_param_sizes(backend)),
        "split_groups": has_split_groups(backend.optimizer),
        **{key: {name: value for part in parts for name, value in part[key].items()} for key in ("files", "scalars")},
    }
    return record, paths


def read(backend: Backend, folder: Path, record: dict[str, Any]) -> None:
    """Load this rank's part of the state. It calls no collective."""
    located = [(key, folder / file) for file, keys in record["files"].items() for key in keys]
    if record["portable"]:
        _read_portable(backend, located, record)
    else:
        _read_per_rank(backend, located, record)


def _portable_tensors(states: list[tuple[FlatParam, dict[str, Any]]], shard_bytes: int) -> Iterator[tuple[str, Tensor]]:
    for flat_param, state in states:
        for key, value in state.items():
            if _is_scalar(key, value, flat_param):
                continue
            max_size = max(shard_bytes // value.element_size(), 1)
            for param_range in flat_param.ranges:
                values = value.view(-1)[param_range.offset : param_range.offset + param_range.size]
                columns = "@{}:{}".format(*param_range.columns) if param_range.columns else ""
                for done in range(0, param_range.size, max_size):
                    part, start = values[done : done + max_size], param_range.start + done
                    yield f"{param_range.name}/{key}/{start}:{start + len(part)}{columns}", part


def _own_keys(held: dict[str, Tensor], world: World) -> list[str]:
    """Collective. What several ranks hold is written once, by whichever of them has the least to write so far."""
    holders, sizes = defaultdict(list), dict[str, int]()
    for rank, theirs in enumerate(world.gather({key: tensor.nbytes for key, tensor in held.items()})):
        sizes |= theirs
        for key in theirs:
            holders[key].append(rank)
    bytes_of_rank, own = [0] * world.size, []
    for key, ranks in holders.items():
        writer = min(ranks, key=bytes_of_rank.__getitem__)
        bytes_of_rank[writer] += sizes[key]
        if writer == world.rank:
            own.append(key)
    return own


def _read_portable(backend: Backend, located: list[tuple[str, Path]], record: dict[str, Any]) -> None:
    stored: dict[str, dict[str, list[_StoredSlice]]] = defaultdict(lambda: defaultdict(list))
    for key, path in located:
        name, state_key, bounds = key.rsplit("/", 2)
        start, end, *columns = map(int, bounds.replace("@", ":").split(":"))
        stored[name][state_key].append(
            _StoredSlice(start, end, (columns[0], columns[1]) if columns else None, key, path)
        )
    for flat_param in stateful_params(backend):
        state = backend.optimizer.state[flat_param.parameter]
        for param_range in flat_param.ranges:
            if param_range.name not in record["scalars"]:
                raise UsageError(f"the checkpoint has no optimizer state for {param_range.name}.")
            state.update(_from_json(record["scalars"][param_range.name], flat_param, backend))
            for state_key, slices in stored[param_range.name].items():
                if state_key not in state:
                    state[state_key] = paging.new_state(backend.optimizer, flat_param.parameter, state_key)
                values = state[state_key].view(-1)[param_range.offset : param_range.offset + param_range.size]
                if not _fill(values, param_range, slices, backend.shapes[param_range.name]):
                    raise UsageError(
                        f"the checkpoint's optimizer state for {param_range.name} does not cover the parameter."
                    )


def _fill(values: Tensor, param_range: ParamRange, slices: list[_StoredSlice], shape: torch.Size) -> bool:
    """Copy the stored slices into `values`. Returns whether they covered all of it."""
    if not (alike := [each for each in slices if each.columns == param_range.columns]):
        # The matrix was sharded along another dimension or over other ranks, so it is assembled first.
        unsharded = torch.empty(shape)
        for each in slices:
            write_slice(unsharded, each.start, read_tensor(each.path, each.key), each.columns)
        values.copy_(read_slice(unsharded, param_range.start, param_range.size, param_range.columns))
        return sum(each.end - each.start for each in slices) == unsharded.numel()
    filled = 0
    for start, end, _, key, path in alike:
        first, last = max(start, param_range.start), min(end, param_range.start + param_range.size)
        if first < last:
            values[first - param_range.start : last - param_range.start] = read_tensor(path, key)[
                first - start : last - start
            ]
            filled += last - first
    return filled == param_range.size


def _per_rank_tensors(states: list[tuple[FlatParam, dict[str, Any]]], rank: int) -> Iterator[tuple[str, Tensor]]:
    for number, (flat_param, state) in enumerate(states):
        for key, value in state.items():
            if not _is_scalar(key, value, flat_param):
                # Parameters may share one small table, and a file cannot hold the same memory twice.
                yield f"{rank}/{number}/{key}", value.clone() if value.numel() <= 256 else value


def _read_per_rank(backend: Backend, located: list[tuple[str, Path]], record: dict[str, Any]) -> None:
    rank, flat_params = backend.world.rank, stateful_params(backend)
    if record["units"][rank] != _flat_param_sizes(backend):
        raise UsageError(
            f"the state of {record['class']} cannot be resharded, and this run groups the parameters differently "
            "from the checkpoint's. Resume with its DeepSpeed config and its --pipeline_layers."
        )
    for number, flat_param in enumerate(flat_params):
        backend.optimizer.state[flat_param.parameter].update(
            _from_json(record["scalars"][f"{rank}/{number}"], flat_param, backend)
        )
    for key, path in located:
        owner, place, name = key.split("/", 2)
        if int(owner) == rank:
            parameter = flat_params[int(place)].parameter
            stored = read_tensor(path, key)
            state = paging.new_state(backend.optimizer, parameter, name, like=stored)
            backend.optimizer.state[parameter][name] = state.copy_(stored)


def _flat_param_sizes(backend: Backend) -> list[list[int]]:
    return [
        [flat_param.parameter.numel(), *(param_range.offset for param_range in flat_param.ranges)]
        for flat_param in stateful_params(backend)
    ]


def _is_portable(flat_param: FlatParam, state: dict[str, Any]) -> bool:
    return all(
        _is_scalar(key, value, flat_param) or (value.shape == flat_param.parameter.shape and value.is_floating_point())
        for key, value in state.items()
    )


def _is_scalar(key: str, value: Any, flat_param: FlatParam) -> bool:
    """Whether it is a count or the like, not elementwise state. A scalar parameter's state has no dimensions either."""
    return not isinstance(value, Tensor) or (value.ndim == 0 and (flat_param.parameter.ndim > 0 or key == "step"))


def _as_json(value: Any) -> Any:
    if isinstance(value, Tensor):
        return {"tensor": value.item()}
    if value is not None and not isinstance(value, int | float | str):
        raise UsageError(f"the optimizer keeps a {type(value).__name__} in its state, which cannot be saved.")
    return value


def _from_json(scalars: dict[str, Any], flat_param: FlatParam, backend: Backend) -> dict[str, Any]:
    # Fused kernels read the step count on the parameter's device; the others want it on the host.
    on_device = any(backend.optimizer.defaults.get(kind) for kind in ("fused", "capturable"))
    device = flat_param.parameter.device if on_device else "cpu"
    return {
        key: torch.tensor(value["tensor"], device=device) if isinstance(value, dict) else value
        for key, value in scalars.items()
    }
