"""The results as Markdown, short enough for the end of a terminal."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from benchmarks.gpu.results import Record
from benchmarks.gpu.runner import DONE
from benchmarks.gpu.speed import BASELINE, PLAN_SUFFIX, PROFILED
from benchmarks.harness import print_table

_PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312, "B200": 2250}
"""Dense bf16, by NVIDIA's data sheets. The first that is in a card's name counts."""
_TARGET_RATIO, _TARGET_MFU, _MFU_BENCHMARK = 1.2, 0.4, "1.5B-full"
_SAME_LOSS = 0.01
_ATTENTION = re.compile(r"flash|fmha|sdpa|attention", re.IGNORECASE)
_COLUMNS = (
    "Case",
    "Tokens/s",
    "Times TRL",
    "MFU",
    "Peak GB (plan)",
    "Kernels",
    "Waits",
    "Busy",
    "Start s",
    "Loss",
    "On",
)


def print_report(records: Mapping[str, Record], names: Sequence[str]) -> None:
    """`names` lists all cases. Those with no record have not run."""
    machine, ran = records.get("machine", {}), {name: records[name] for name in names if name in records}
    cards = dict.fromkeys(record["card"] for record in (*ran.values(), machine) if record.get("card"))
    print(f"\n# On {' and '.join(cards)}\n")
    print(", ".join(f"{name} {version}" for name, version in machine.get("versions", {}).items()))
    for line in (*machine.get("unmet", ()), *machine.get("import_failures", ())):
        print(f"warning: {_short(line)}")
    timed = {name: record for name, record in ran.items() if "tokens_per_second" in record}
    for name, record in timed.items():
        if planned := ran.get(name + PLAN_SUFFIX, {}).get("planned_bytes"):
            timed[name] = record | {"planned_bytes": planned}
    if PROFILED in timed and "slowest_kernels" in timed[PROFILED]:
        _print_profile(timed[PROFILED])
    print()
    for line in _outcomes(ran, names):
        print(f"- {line}")
    if timed:
        _print_speeds(timed)


def _outcomes(ran: Mapping[str, Record], names: Sequence[str]) -> Iterator[str]:
    for part in dict.fromkeys(name.partition("/")[0] for name in names):
        statuses = (ran.get(name, {}).get("status") for name in names if name.partition("/")[0] == part)
        counts = Counter(status if status in (*DONE, "failed") else "not done" for status in statuses)
        yield f"{part}: {', '.join(f'{count} {status}' for status, count in counts.items())}"
    yield from (f"{name}: {record['finding']}" for name, record in ran.items() if "finding" in record)
    for status in ("skipped", "failed"):
        by_reason: dict[str, list[str]] = {}
        for name, record in ran.items():
            if record["status"] == status:
                by_reason.setdefault(_short(record["reason"]), []).append(name)
        for reason, (first, *others) in by_reason.items():
            more = f" and {len(others)} more" if others else ""
            yield f"{status.upper() if status == 'failed' else status} {first}{more}: {reason}"


def _print_profile(record: Record) -> None:
    print(f"\nThe slowest kernels of one step of {PROFILED}:\n")
    total = record["kernel_seconds"]
    rows = (
        [f"{took / total:.1%}", str(calls), _short(name, 70)] for name, calls, took in record["slowest_kernels"][:8]
    )
    print_table(("Time", "Calls", "Kernel"), rows)


def _print_speeds(timed: Mapping[str, Record]) -> None:
    cards = dict.fromkeys(record["card"] for record in timed.values())
    letters = {text: chr(ord("A") + n) for n, text in enumerate(dict.fromkeys(map(_what_ran, timed.values())))}

    def cells(name: str, record: Record) -> list[str]:
        title = name.removeprefix("speed/")
        if "micro_batch_size" in record:
            title += f", micro-batch {record['micro_batch_size']}"
        if len(cards) > 1:
            title += f", {record['card']}"
        planned = f" ({record['planned_bytes'] / 1e9:.1f})" if "planned_bytes" in record else ""
        busy = record["kernel_seconds"] / record["median_step_seconds"] if "kernel_seconds" in record else None
        return [
            title,
            f"{record['tokens_per_second']:,.0f}",
            _shown(_ratio(timed, name, BASELINE), ".2f"),
            _shown(_mfu(record), ".1%"),
            f"{record['peak_bytes'] / 1e9:.1f}{planned}",
            _shown(record.get("kernels"), ","),
            _shown(record.get("waits"), ","),
            _shown(busy, ".0%"),
            f"{record['startup_seconds']:.0f}",
            f"{record['losses'][0]:.3f} to {record['losses'][-1]:.3f}",
            letters[_what_ran(record)],
        ]

    print(f"\nSpeed in bf16 on {' and '.join(cards)}:\n")
    print_table(_COLUMNS, (cells(name, record) for name, record in timed.items()))
    print()
    for text, letter in letters.items():
        print(f"- {letter}: {text}")
    for line in _verdicts(timed):
        print(f"- {line}")


def _verdicts(timed: Mapping[str, Record]) -> Iterator[str]:
    ratios, mfus, gains = {}, {}, {}
    for name, record in timed.items():
        _, benchmark, setup = name.split("/")
        if setup == BASELINE:
            continue
        if (ratio := _ratio(timed, name, BASELINE)) and not benchmark.startswith("8B"):
            ratios[f"{benchmark}/{setup}"] = f"{ratio:.2f} {'met' if ratio >= _TARGET_RATIO else 'MISSED'}"
        if (mfu := _mfu(record)) and benchmark == _MFU_BENCHMARK:
            mfus[setup] = f"{mfu:.1%} {'met' if mfu >= _TARGET_MFU else 'MISSED'}"
        if setup == "compile" and record["status"] == "passed" and (gain := _ratio(timed, name, "ours")):
            longer = record["startup_seconds"] - timed[f"speed/{benchmark}/ours"]["startup_seconds"]
            gains[benchmark] = f"{gain:.2f} ({longer:+.0f} s at the start)"
        other = timed.get(f"speed/{benchmark}/{BASELINE}")
        if other and abs(_first_result(record) / _first_result(other) - 1) > _SAME_LOSS:
            yield f"WARNING: {name} and TRL differ in their first step, so they do not compute the same"
    titles = (
        f"Target, {_TARGET_RATIO} times TRL with Liger",
        f"Target, {_TARGET_MFU:.0%} MFU for {_MFU_BENCHMARK} on an H100",
        "--torch_compile, times the speed without it",
    )
    for title, found in zip(titles, (ratios, mfus, gains), strict=True):
        yield f"{title}: {'; '.join(f'{key} {text}' for key, text in found.items()) or 'not measured'}"


def _first_result(record: Record) -> float:
    return record.get("first_chosen_logps", record["losses"][0])


def _ratio(timed: Mapping[str, Record], name: str, setup: str) -> float | None:
    """The speed relative to another set-up of the same benchmark, if that ran on the same kind of card."""
    other = timed.get(f"{name.rpartition('/')[0]}/{setup}")
    if other is None or other["card"] != timed[name]["card"]:
        return None
    return timed[name]["tokens_per_second"] / other["tokens_per_second"]


def _mfu(record: Record) -> float | None:
    for model, peak in _PEAK_TFLOPS.items():
        if model in record["card"] and "flops_per_token" in record:
            return record["tokens_per_second"] * record["flops_per_token"] / (peak * 1e12)
    return None


def _what_ran(record: Record) -> str:
    """What ds-finetune logged, and the attention kernel that took the most time."""
    log = record.get("log", ())
    used = sorted(line.removeprefix("Using ").rstrip(".") for line in log if line.startswith("Using "))
    others = [_short(line) for line in log if not line.startswith("Using ")]
    names = [name for name, _, _ in record.get("slowest_kernels", ()) if _ATTENTION.search(name)]
    attention = [f"attention ran as {_short(re.split(r'[<(]', name.removeprefix('void '))[0], 70)}" for name in names]
    missing = ["the profiler saw no kernels"] if record.get("profile_missing") else []
    return "; ".join([*used, *attention[:1], *others, *missing]) or "nothing was logged"


def _shown(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _short(text: str, length: int = 200) -> str:
    text = " ".join(text.split())
    return text if len(text) <= length else f"{text[: length - 3]}..."
