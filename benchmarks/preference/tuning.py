"""Finds TRL's fastest settings, one setting at a time, from single steps in one process."""

import gc
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from benchmarks.gpu.results import Results
from benchmarks.harness import print_table
from benchmarks.preference import baseline
from benchmarks.preference.baseline import TrlSettings
from benchmarks.preference.process import in_a_new_process
from benchmarks.preference.work import Work

# A smaller gain is noise, and most changes cost memory.
_LEAST_GAIN = 0.03


def tune(data_set: str, work: Work, sample_size: int, results: Results) -> None:
    """A trial is one step on `sample_size` of the work's pairs, those of median length."""
    sample_size = min(sample_size, work.batch_size)
    start = (len(work.pairs) - sample_size) // 2
    sample = replace(work, batch_size=sample_size, pairs=work.pairs[start : start + sample_size])
    prefix = _prefix(data_set, work)
    if prefix not in results.latest():
        in_a_new_process(partial(_search, prefix=prefix, results=results), sample)
    print(f"\nOne step of {data_set}: {sample.name}")
    trials = [record for case, record in results.latest().items() if case.startswith(f"{prefix}/")]
    print_table(("", "Seconds"), ([trial["name"], f"{trial['seconds']:.1f}"] for trial in trials))
    print(f"\nThe fastest: {best_settings(data_set, work, results)}.", flush=True)


def best_settings(data_set: str, work: Work, results: Results) -> TrlSettings:
    record = results.latest().get(_prefix(data_set, work))
    if record is None:
        raise SystemExit(f"{results.path} has no settings of TRL for {data_set} and this model. Run `tune` first.")
    return TrlSettings(**record["settings"])


def _prefix(data_set: str, work: Work) -> str:
    return f"tune/{data_set}/{work.model}, bf16 {work.bf16}, {work.batch_size} per step"


def _search(sample: Work, folder: Path, prefix: str, results: Results) -> None:
    def seconds(settings: TrlSettings) -> float:
        case = f"{prefix}/{settings}"
        if case not in results.latest():
            gc.collect()
            run = baseline.dpo(sample, folder, settings)
            results.append(case, name=str(settings), seconds=run.ended - run.started)
        return float(results.latest()[case]["seconds"])

    def faster(settings: TrlSettings, other: TrlSettings) -> TrlSettings:
        return other if seconds(settings) * (1 - _LEAST_GAIN) > seconds(other) else settings

    best = TrlSettings()
    # A process's first step is slow, whatever its settings.
    baseline.dpo(replace(sample, batch_size=1, pairs=sample.pairs[:1]), folder, best)
    best = faster(best, replace(best, reference="bfloat16" if sample.bf16 else "float32"))
    best = faster(best, replace(best, attention="eager"))
    while sample.batch_size % (2 * best.micro_batch_size) == 0:
        larger = replace(best, micro_batch_size=2 * best.micro_batch_size)
        if faster(best, larger) == best:
            break
        best = larger
    best = faster(best, replace(best, pad_to_multiple_of=32))
    results.append(prefix, settings=asdict(best))
