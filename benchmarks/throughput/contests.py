"""The workloads, and who runs each. The first entry of a contest is the one that the others are compared with."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.throughput import ours, peers
from benchmarks.throughput.work import Run, Work

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ON_A_CPU = ("clm", "lora", "classify", "ranks", "launch", "parts", "long")
NAMES = (*ON_A_CPU, "billion")

_EXAMPLES = (1, 2, 4, 8, 16)
_TOKENS = (1024, 2048, 4096)


@dataclass(frozen=True)
class Entry:
    """A peer's `size` is what one pass holds: the fastest of `sizes`, which `--tune` finds anew."""

    name: str
    run: Callable[..., Run]
    work: Work
    size: int | None = None
    sizes: tuple[int, ...] = ()
    ranks: int = 1
    variables: Mapping[str, str] = field(default_factory=dict)


def entries(contest: str, data: Path, steps: int, scratch: Path) -> list[Entry]:
    clm = Work("clm", SMOL, {"train_file": data / "dolly/bench_64.jsonl"}, batch=16, steps=steps)
    match contest:
        case "clm":
            return list(_with_peers(clm, padded=2, grouped=2, free=4))
        case "lora":
            return list(_with_peers(replace(clm, lora_r=16), padded=1, grouped=2, free=2))
        case "billion":
            work = replace(clm, model=str(scratch), batch=64, steps=1, epochs=10 * steps, bf16=True)
            return list(_with_peers(work, padded=8, grouped=16, free=32, pack=4096))
        case "classify":
            mrpc = {"task_name": "mrpc", "data_dir": data / "glue/MRPC", "max_length": 128, "max_eval_samples": 1}
            work = Work("classify", "google-bert/bert-base-uncased", mrpc, batch=16, steps=2 * steps, zero2=False)
            kinds: tuple[peers.Batching, ...] = ("grouped", "padded", "padded to 128")
            return [_ours(work), *(_trainer(work, batching, 16) for batching in kinds)]
        case "ranks":
            work, threads = replace(clm, batch=32, steps=max(steps // 2, 1)), {"OMP_NUM_THREADS": "1"}
            named = {"Two ranks of one thread": 2, "One rank of one thread": 1}
            return [Entry(name, ours.job, work, ranks=ranks, variables=threads) for name, ranks in named.items()]
        case "launch":
            work = replace(clm, batch=1, steps=1)
            return [_ours(work), _trainer(work, "padded", 1)]
        case "parts":
            return [
                _ours(clm),
                _ours(clm, "Without packing", packing=False),
                _ours(clm, "Without the fused loss", fused_loss=False),
                _ours(clm, "Without fused layers", fused_layers=False),
                Entry("Reducing on every micro-batch", partial(ours.job, reduces_once=False), clm),
                replace(_ours(clm, "Without huge pages"), variables={"THP_MEM_ALLOC_ENABLE": "0"}),
            ]
    # Adapters have next to no state, so that the peak is the activations'.
    text, work = data / "wikitext-2-raw/wiki.valid.raw", replace(clm, batch=1, steps=1, lora_r=16)
    documents = {length: replace(work, data={"train_file": text, "max_length": length}) for length in (512, 2560, 5120)}
    return [_ours(work, f"One document of {length:,} tokens") for length, work in documents.items()]


def _with_peers(work: Work, *, padded: int, grouped: int, free: int, pack: int = 1024) -> Iterator[Entry]:
    yield _ours(work)
    yield _trainer(work, "padding-free", free)
    yield _trainer(work, "grouped", grouped)
    yield _trainer(work, "padded", padded)
    yield Entry("TRL, packed", peers.packed, work, pack, _TOKENS)


def _ours(work: Work, name: str = "ds-finetune", **flags: Any) -> Entry:
    return Entry(name, partial(ours.job, flags=flags), work)


def _trainer(work: Work, batching: peers.Batching, size: int) -> Entry:
    sizes = tuple(count * max(work.batch // 16, 1) for count in _EXAMPLES)
    return Entry(f"Trainer, {batching}", partial(peers.trainer, batching=batching), work, size, sizes)
