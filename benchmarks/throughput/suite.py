"""The benchmarks, each a list of variants. The others are compared with the first variant."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.throughput import baselines, ours
from benchmarks.throughput.work import Run, Work

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BERT = "google-bert/bert-base-uncased"
NAMES = ("clm", "lora", "classify", "ranks", "launch", "parts", "long")

_EXAMPLES = (1, 2, 4, 8, 16)
_TOKENS = (1024, 2048, 4096)


@dataclass(frozen=True)
class Variant:
    """ds-finetune or a baseline, on one workload.

    A baseline's `size` is the size of its micro-batches. `--tune` looks for a faster one among `sizes`.
    """

    name: str
    run: Callable[..., Run]
    work: Work
    size: int | None = None
    sizes: tuple[int, ...] = ()
    ranks: int = 1
    variables: Mapping[str, str] = field(default_factory=dict)


def variants(benchmark: str, data: Path, steps: int, *, bf16: bool) -> list[Variant]:
    clm = Work("clm", SMOL, {"train_file": data / "dolly/bench_64.jsonl"}, batch=16, steps=steps, bf16=bf16)
    match benchmark:
        case "clm":
            return list(_with_baselines(clm))
        case "lora":
            return list(_with_baselines(replace(clm, lora_r=16)))
        case "classify":
            mrpc = {"task_name": "mrpc", "data_dir": data / "glue/MRPC", "max_length": 128, "max_eval_samples": 1}
            work = replace(clm, job="classify", model=BERT, data=mrpc, steps=2 * steps, zero2=False)
            return [_ours(work), _trainer(work, "grouped", 16), _trainer(work, "padded", 16)]
        case "ranks":
            work, threads = replace(clm, batch=32, steps=max(steps // 2, 1)), {"OMP_NUM_THREADS": "1"}
            named = {"Two ranks of one thread": 2, "One rank of one thread": 1}
            return [Variant(name, ours.job, work, ranks=ranks, variables=threads) for name, ranks in named.items()]
        case "launch":
            work = replace(clm, batch=1, steps=1)
            return [_ours(work), replace(_trainer(work, "padded", 1), sizes=())]
        case "parts":
            return [
                _ours(clm),
                _ours(clm, "Without packing", packing=False),
                _ours(clm, "Without the fused loss", fused_loss=False),
                _ours(clm, "Without fused layers", fused_layers=False),
                Variant("Reducing on every micro-batch", partial(ours.job, reduces_once=False), clm),
                replace(_ours(clm, "Without huge pages"), variables={"THP_MEM_ALLOC_ENABLE": "0"}),
            ]
    # Adapters have next to no state, so that the peak is the activations'.
    text, work = data / "wikitext-2-raw/wiki.valid.raw", replace(clm, batch=1, steps=1, lora_r=16)
    documents = {length: replace(work, data={"train_file": text, "max_length": length}) for length in (512, 2560, 5120)}
    return [_ours(work, f"One document of {length:,} tokens") for length, work in documents.items()]


def _with_baselines(work: Work) -> Iterator[Variant]:
    """Unsorted padded batches are left out: they never do less work than sorted ones."""
    yield _ours(work)
    yield _trainer(work, "padding-free", 2 if work.lora_r else 4)
    yield _trainer(work, "grouped", 4 if work.bf16 and not work.lora_r else 2)
    yield Variant("TRL, packed", baselines.packed, work, 1024, _TOKENS)


def _ours(work: Work, name: str = "ds-finetune", **flags: Any) -> Variant:
    return Variant(name, partial(ours.job, flags=flags), work)


def _trainer(work: Work, batching: baselines.Batching, size: int) -> Variant:
    return Variant(f"Trainer, {batching}", partial(baselines.trainer, batching=batching), work, size, _EXAMPLES)
