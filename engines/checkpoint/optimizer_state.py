"""The optimizer state in a checkpoint.

Most optimizers keep elementwise state, such as Adam's `exp_avg`. That is *portable*: it is stored as slices of the
flattened parameter, by its name, and any layout can read the slices that it needs. Other state, such as 8-bit AdamW's
blocks, is stored as each rank holds it, and only the same layout can load it.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from engines.backends.base import Backend
from engines.backends.optimizer_layout import stateful_params
from engines.backends.size_limit import has_split_groups
from engines.backends.slices import Columns, FlatParam, ParamRange, read_slice, write_slice
from engines.checkpoint.slice_writers import SliceWriters, writers_of
from engines.errors import UsageError
from engines.models.weight_files import WeightFiles, read_tensor
from engines.optim import paging
from engines.storage import shards

FOLDER = "optimizer"

# Opening a file parses a header with a key for each parameter, but all that is read stays in memory while it is open.
_BYTES_PER_OPENING = 8 * 2**20


class _StoredSlice(NamedTuple):
    start: int
    end: int
    columns: Columns
    key: str
    path: Path


class _Read(NamedTuple):
    """`destination` takes the values of the stored tensor `key`, from `offset`."""

    key: str
    offset: int
    destination: Tensor


@dataclass(frozen=True)
class OptimizerShards:
    """This rank's files of optimizer state, before they are written. No tensor is sent to another rank."""

    rank: int
    shard_bytes: int
    tensors: dict[str, Tensor]
    notes: dict[str, Any]
    """What the manifest needs from this rank."""
    description: dict[str, Any]
    writers: SliceWriters | None
    """None if the state is not portable."""

    def write(self, folder: Path) -> list[Path]:
        sizes = ((key, tensor.nbytes) for key, tensor in self.tensors.items())
        paths = []
        for number, keys in enumerate(shards.group_by_size(sizes, self.shard_bytes)):
            paths.append(folder / f"{_prefix_of(self.rank)}-{number:05d}.safetensors")
            shards.write(paths[-1], {key: self.tensors[key] for key in keys})
        return paths

    def record(self, notes_of_ranks: Sequence[dict[str, Any]]) -> dict[str, Any]:
        """The manifest's `optimizer`."""
        return self.description | {
            "portable": self.writers is not None,
            "writers": self.writers.as_record() if self.writers else None,
            "units": None if self.writers else [notes["units"] for notes in notes_of_ranks],
            "scalars": {name: values for notes in notes_of_ranks for name, values in notes["scalars"].items()},
        }


def plan(backend: Backend, shard_bytes: int) -> OptimizerShards:
    """Collective. The tensors are views of the optimizer's own."""
    world = backend.world
    states = [
        (flat_param, backend.optimizer.state.get(flat_param.parameter, {})) for flat_param in stateful_params(backend)
    ]
    description = {"class": type(backend.optimizer).__name__, "split_groups": has_split_groups(backend.optimizer)}
    if world.sum([not all(_is_portable(flat_param, state) for flat_param, state in states)])[0]:
        scalars = {f"{world.rank}/{number}": _scalars(*pair) for number, pair in enumerate(states)}
        tensors = dict(_per_rank_tensors(states, world.rank))
        notes = {"scalars": scalars, "units": _flat_param_sizes(backend)}
        return OptimizerShards(world.rank, shard_bytes, tensors, notes, description, None)

    writers = SliceWriters(backend)
    states = [(replace(flat_param, ranges=writers.own(flat_param.ranges)), state) for flat_param, state in states]
    scalars = {}
    for flat_param, state in states:
        # Every rank reads the scalars, so that all refuse one that cannot be saved. They are the same on every rank, so
        # only the writer of a parameter's first slice reports them.
        names = [each.name for each in flat_param.ranges if writers.writes_first_slice(each.name)]
        scalars |= dict.fromkeys(names, _scalars(flat_param, state))
    tensors = dict(_portable_tensors(states, shard_bytes))
    return OptimizerShards(world.rank, shard_bytes, tensors, {"scalars": scalars}, description, writers)


def values_to_write(backend: Backend) -> int:
    """Collective. For how many of the parameters' values this rank writes the state, if that is portable."""
    writers = SliceWriters(backend)
    return sum(each.size for flat_param in stateful_params(backend) for each in writers.own(flat_param.ranges))


def read(backend: Backend, folder: Path, record: dict[str, Any], listed_files: Collection[str]) -> None:
    """Load this rank's part of the state. It calls no collective."""
    if "files" in record:
        # Before version 3, the manifest had every key of every file.
        keys_by_path = {folder / file: keys for file, keys in record["files"].items()}
    else:
        prefixes = set(map(_prefix_of, _ranks_to_read(backend, record)))
        paths = [folder / file for file in listed_files if file.rpartition("-")[0] in prefixes]
        keys_by_path = {path: WeightFiles([path]).keys() for path in paths}
    located = [(key, path) for path, keys in keys_by_path.items() for key in keys]
    if record["portable"]:
        _read_portable(backend, located, record)
    else:
        _read_per_rank(backend, located, record)


def _prefix_of(rank: int) -> str:
    return f"{FOLDER}/rank{rank:05d}"


def _ranks_to_read(backend: Backend, record: dict[str, Any]) -> set[int]:
    """The ranks whose files hold state that this rank needs."""
    if not record["portable"]:
        return {backend.world.rank}
    ranges = (param_range for flat_param in stateful_params(backend) for param_range in flat_param.ranges)
    return {rank for param_range in ranges for rank in writers_of(param_range, record["writers"])}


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


def _read_portable(backend: Backend, located: list[tuple[str, Path]], record: dict[str, Any]) -> None:
    stored: dict[str, dict[str, list[_StoredSlice]]] = defaultdict(lambda: defaultdict(list))
    for key, path in located:
        name, state_key, bounds = key.rsplit("/", 2)
        start, end, *columns = map(int, bounds.replace("@", ":").split(":"))
        stored[name][state_key].append(
            _StoredSlice(start, end, (columns[0], columns[1]) if columns else None, key, path)
        )
    reads: dict[Path, list[_Read]] = defaultdict(list)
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
                if alike := [each for each in slices if each.columns == param_range.columns]:
                    is_covered = _plan_reads(values, param_range, alike, reads)
                else:
                    is_covered = _assemble(values, param_range, slices, backend.shapes[param_range.name])
                if not is_covered:
                    raise UsageError(
                        f"the checkpoint's optimizer state for {param_range.name} does not cover the parameter."
                    )
    for path, reads_of_file in reads.items():
        for batch in shards.group_by_size(((r, r.destination.nbytes) for r in reads_of_file), _BYTES_PER_OPENING):
            with safe_open(path, framework="pt") as file:
                for key, offset, destination in batch:
                    destination.copy_(file.get_tensor(key)[offset : offset + len(destination)])


def _plan_reads(
    values: Tensor, param_range: ParamRange, slices: list[_StoredSlice], reads: dict[Path, list[_Read]]
) -> bool:
    """Add to `reads` what copies the stored slices into `values`. Returns whether they cover all of it."""
    filled = 0
    for start, end, _, key, path in slices:
        first, last = max(start, param_range.start), min(end, param_range.start + param_range.size)
        if first < last:
            reads[path].append(_Read(key, first - start, values[first - param_range.start : last - param_range.start]))
            filled += last - first
    return filled == param_range.size


def _assemble(values: Tensor, param_range: ParamRange, slices: list[_StoredSlice], shape: torch.Size) -> bool:
    """Fill `values` from a matrix that was sharded along another dimension, or over other ranks."""
    unsharded = torch.empty(shape)
    for each in slices:
        write_slice(unsharded, each.start, read_tensor(each.path, each.key), each.columns)
    values.copy_(read_slice(unsharded, param_range.start, param_range.size, param_range.columns))
    return sum(each.end - each.start for each in slices) == unsharded.numel()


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


def _scalars(flat_param: FlatParam, state: dict[str, Any]) -> dict[str, Any]:
    return {key: _as_json(value) for key, value in state.items() if _is_scalar(key, value, flat_param)}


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
