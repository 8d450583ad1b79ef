"""What a save costs on hundreds of ranks, apart from moving and writing the tensors.

    python -m benchmarks.many_ranks [--ranks 128 512]

One process plays a rank of Llama-3-70B under ZeRO-3, on torch's fake process group, and runs the real `Saver`. Its
tensors are memory that is never touched, and its tensor files are left empty. It plays rank 1 first. Then it plays
rank 0, which writes the manifest, and is told by every other rank what rank 1 said, with that rank's file names.
"""

import argparse
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.fake_group_adapter import GroupCalls, fake_group
from benchmarks.harness import print_table, with_spread
from engines import Settings
from engines.backends.base import Backend
from engines.backends.remote import RemoteSide
from engines.backends.slices import FlatParam, LocalSlice, ParamRange
from engines.checkpoint.saving import Saver
from engines.checkpoint.slice_writers import writers_of
from engines.checkpoint.state import TrainState
from engines.checkpoint.weights import ModelWriter
from engines.distributed.mesh import Mesh
from engines.distributed.world import World
from engines.models.formats import TransformersFormat
from engines.models.source import ModelHandle
from engines.settings import as_record
from engines.storage import manifest, shards
from engines.storage.manifest import Manifest
from engines.storage.run_folder import RunFolder

LLAMA_70B = {"vocab_size": 128256, "hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
LLAMA_70B |= {"num_attention_heads": 64, "num_key_value_heads": 8}

_TRANSFERS = ("send", "recv")


@dataclass
class Costs:
    """Of one rank's saves."""

    seconds: list[float] = field(default_factory=list)
    calls: Counter[str] = field(default_factory=Counter)
    manifests_parsed: int = 0
    """In the last save."""
    manifest_bytes: int = 0
    ranks_read: int = 0
    """The ranks whose optimizer files this one reads to resume on the same layout."""
    messages: list[bytes] = field(default_factory=list)
    """What it sent in each `World.gather`."""

    @property
    def collectives(self) -> int:
        return sum(count for name, count in self.calls.items() if name not in _TRANSFERS)


@dataclass(frozen=True)
class _SimulatedRanks(World):
    """Makes the real calls, from which nothing comes back, and then fills in the other ranks' parts."""

    weight_files: int = 0
    said: list[bytes] = field(default_factory=list)
    said_by_rank_1: list[bytes] = field(default_factory=list)

    def stack(self, tensor: Tensor) -> Tensor:
        """The rows of a `SliceTable`, which begin with a slice's start and size."""
        stacked = super().stack(tensor)
        stacked[:, :, 0] = torch.arange(self.size)[:, None] * tensor[:, 1]
        return stacked

    def gather_vectors(self, vector: Tensor) -> list[Tensor]:
        super().gather_vectors(vector)
        self.said.append(vector.numpy().tobytes())
        message = (self.said_by_rank_1 or self.said)[len(self.said) - 1]
        return [vector if rank == self.rank else self._as_sent_by(rank, message) for rank in range(self.size)]

    def _as_sent_by(self, rank: int, message: bytes) -> Tensor:
        message = message.replace(b"rank00001", b"rank%05d" % rank)
        for number in range(0, self.weight_files - max(rank, 1), self.size):
            message = message.replace(b"model-%05d-of" % (number + 2), b"model-%05d-of" % (number + rank + 1))
        return torch.frombuffer(bytearray(message), dtype=torch.uint8)


class _Weightless(ModelHandle):
    def tensors(self, world: World) -> Iterator[tuple[str, Tensor]]:
        return iter(())

    def release(self, trained: Mapping[str, Tensor] | None, folder: Path | None) -> Any:
        return lambda: self.model


class _Zero3Shares(Backend):
    """Holds what a rank does under ZeRO-3 with AdamW: an equal slice of every parameter, and its state."""

    def __init__(self, handle: ModelHandle, world: World) -> None:
        super().__init__(handle, Mesh(world))
        self._shares: dict[str, FlatParam] = {}
        for name, shape in self.shapes.items():
            size, remainder = divmod(shape.numel(), world.size)
            assert not remainder, f"{name} does not divide among {world.size} ranks"
            self._shares[name] = FlatParam(torch.empty(size), [ParamRange(name, world.rank * size, size, 0)])
        self.optimizer = torch.optim.AdamW(share.parameter for share in self._shares.values())
        for share in self._shares.values():
            state = {key: torch.empty_like(share.parameter) for key in ("exp_avg", "exp_avg_sq")}
            self.optimizer.state[share.parameter] = {"step": torch.tensor(1.0), **state}

    def flat_params(self) -> list[FlatParam]:
        return list(self._shares.values())

    def local_slice(self, name: str) -> LocalSlice:
        return LocalSlice(self._shares[name].ranges[0].start, self._shares[name].parameter)

    def accumulate(self, step: Any) -> Any:
        raise NotImplementedError

    def update(self, divisor: float) -> float:
        raise NotImplementedError

    def infer(self, micro_batches: Any) -> Any:
        raise NotImplementedError


def _write_sparse_file(path: Path, tensors: Mapping[str, Tensor]) -> None:
    path.parent.mkdir(exist_ok=True)
    with path.open("wb") as file:
        file.truncate(sum(tensor.nbytes for tensor in tensors.values()))


def _play(handle: ModelHandle, world: _SimulatedRanks, settings: Settings, saves: int) -> Costs:
    """The first save is counted, which slows it. The others are timed."""
    backend, costs = _Zero3Shares(handle, world), Costs(messages=world.said)
    writer = ModelWriter(backend, handle, handle.format, None, int(settings.max_shard_megabytes * 1e6))
    description: dict[str, Any] = {"identity": handle.identity(), "settings": as_record(settings)}
    description |= {"base_model": handle.reference()}
    description |= {"layout": f"ZeRO-3 on {world.size} ranks", "precision": "bf16", "upcoming_examples": None}
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(shards, "write", _write_sparse_file),
        patch.object(manifest, "file_checksum", lambda _: "0" * 32),
    ):
        saver, calls = (
            Saver(RunFolder(Path(folder), world), writer, settings, lambda _: description, RemoteSide()),
            GroupCalls(),
        )
        for step in range(1, saves + 2):
            with calls if step == 1 else nullcontext(), patch.object(Manifest, "read", wraps=Manifest.read) as read:
                started = time.perf_counter()
                saved = saver.checkpoint(TrainState(saves + 1, step), is_temporary=False, with_optimizer=True)
                costs.seconds.append(time.perf_counter() - started)
        costs.seconds, costs.calls, costs.manifests_parsed = costs.seconds[1:], calls.counts, read.call_count
        if world.is_main:
            costs.manifest_bytes = (saved.path / manifest.FILE_NAME).stat().st_size
            record = Manifest.read(saved.path).optimizer
            assert record is not None
            ranges = [share.ranges[0] for share in backend.flat_params()]
            costs.ranks_read = len({rank for each in ranges for rank in writers_of(each, record["writers"])})
    return costs


def measure(size: int, config: Mapping[str, Any], settings: Settings, saves: int) -> tuple[Costs, Costs]:
    """The costs of ranks 0 and 1."""
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(**config))
    handle = _Weightless(model, TransformersFormat(model), torch.bfloat16)
    sizes = ((None, 4 * parameter.numel()) for parameter in model.parameters())
    files = len(shards.group_by_size(sizes, int(settings.max_shard_megabytes * 1e6)))
    cpu = torch.device("cpu")
    with fake_group(1, size) as group:
        second = _play(handle, _SimulatedRanks(cpu, 1, size, group, files), settings, saves)
    with fake_group(0, size) as group:
        world = _SimulatedRanks(cpu, 0, size, group, files, said_by_rank_1=second.messages)
        return _play(handle, world, settings, saves), second


def _row(size: int, saves: int) -> list[str]:
    ranks = first, _ = measure(size, LLAMA_70B, Settings(), saves)
    return [
        str(size),
        str(max(costs.collectives for costs in ranks)),
        *(f"{max(costs.calls[name] for costs in ranks):,}" for name in _TRANSFERS),
        f"{first.manifest_bytes / 1e6:.2f} MB",
        *(with_spread(costs.seconds, ".2f") for costs in ranks),
        f"{first.manifests_parsed} of {saves + 1}",
        str(first.ranks_read),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", default=[512], help="Powers of two, from 128 to 8,192.")
    parser.add_argument("--saves", type=int, default=5, help="How many to time.")
    options = parser.parse_args()
    columns = ("Ranks", "Collectives", "Sends", "Receives", "Manifest", "Seconds, rank 0", "Seconds, rank 1")
    print_table((*columns, "Manifests parsed", "Ranks read to resume"), (_row(n, options.saves) for n in options.ranks))


if __name__ == "__main__":
    main()
