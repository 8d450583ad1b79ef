"""Runs the kit's cases, and prints one table. Start it by `bash benchmarks/gpu/run.sh`."""

import argparse
import io
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from benchmarks.gpu import checks, faults, long_context, machine, speed
from benchmarks.gpu.folder import KitFolder
from benchmarks.gpu.results import FILE_NAME, Record, Results
from benchmarks.gpu.runner import DONE, KitCase, Runner
from benchmarks.gpu.table import print_report
from benchmarks.gpu.workload import Workload
from engines.errors import UsageError

PARTS = ("check", "ranks", "faults", "speed", "long")

_MAX_WORKERS = 8
_SOME_FAILED, _BAD_USAGE, _NOT_FINISHED = 1, 2, 3


def main() -> int:
    options = _parse()
    kit, out, scratch = KitFolder(options.folder.resolve()), options.out_dir.resolve(), options.scratch
    if not kit.manifest.is_file():
        raise UsageError(f"{options.folder} is not a kit. Make one with `python -m benchmarks.gpu pack`.")
    results = _results_in(out, kit)
    machine.set_environment(scratch, tiny=options.tiny)
    # What a killed case leaves behind goes with the scratch folder.
    tempfile.tempdir = str(scratch)
    if not (scratch / "site").exists():
        machine.install(kit, scratch / "site")
    workers = min(max(len(os.sched_getaffinity(0)) // 2, 1), _MAX_WORKERS)
    runner = Runner(results, out / "log.txt", options.started + options.seconds, workers)
    _warm_up(runner, options)

    work = Workload(kit, scratch, options.tiny)
    collection = KitCase("check/collection", checks.collect, 0)
    # The table counts the tests even in a call that runs none, if an earlier one has found them.
    if any(pattern.partition("/")[0] in ("check", "ranks") for pattern in options.parts):
        runner.run([collection])
    found = results.latest().get(collection.name, {})
    tests = checks.cases(found["tests"]) if found.get("status") == "passed" else [collection]
    cases = [*tests, *faults.cases(work), *speed.cases(work, out), *long_context.cases(work)]
    if options.tiny:
        cases = [replace(case, expected_seconds=0) for case in cases]
    chosen = _chosen(cases, options.parts, lacks_tests=tests == [collection])
    try:
        runner.run(_to_do([case for case in chosen if case is not collection], results.latest()))
    finally:
        with redirect_stdout(io.StringIO()) as report:
            print_report(results.latest(), sorted((case.name for case in cases), key=_index_of_part))
        (out / "table.md").write_text(report.getvalue())
        print(report.getvalue())
    return _exit_status(chosen, results)


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("bash benchmarks/gpu/run.sh", description=__doc__)
    parser.add_argument("folder", type=Path, help="What `python -m benchmarks.gpu pack` made.")
    parser.add_argument("out_dir", type=Path, help="For the results. A second call continues from them.")
    parser.add_argument("parts", nargs="*", help=f"Of {', '.join(PARTS)}, or cases, such as speed/1.5B. Default: all.")
    parser.add_argument("--tiny", action="store_true", help="Rehearse on the CPU, with tiny models.")
    parser.add_argument("--seconds", type=float, default=450, help="Stop after this long. Default: %(default)s.")
    parser.add_argument("--started", type=float, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--scratch", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--preload", type=int, default=0, help=argparse.SUPPRESS)
    options = parser.parse_intermixed_args()
    options.parts = [part for word in options.parts for part in word.replace(",", " ").split()] or PARTS
    for pattern in options.parts:
        if pattern.partition("/")[0] not in PARTS:
            raise UsageError(f"{pattern} is not a part. The parts are {', '.join(PARTS)}.")
    return options


def _results_in(out: Path, kit: KitFolder) -> Results:
    """On a machine that keeps nothing between calls, earlier results can be brought along in the kit."""
    out.mkdir(parents=True, exist_ok=True)
    if not (out / FILE_NAME).exists() and (kit.path / FILE_NAME).exists():
        print(f"Continuing from {kit.path / FILE_NAME}.")
        shutil.copyfile(kit.path / FILE_NAME, out / FILE_NAME)
    return Results(out / FILE_NAME)


def _warm_up(runner: Runner, options: argparse.Namespace) -> None:
    """Import the libraries, and prove that a process that is forked from this one can use the GPU."""
    earlier_card = runner.results.latest().get("machine", {}).get("card")
    if earlier_card and (earlier_card == machine.REHEARSAL_CARD) != options.tiny:
        raise UsageError(f"{runner.results.path} has results from {earlier_card}. Name another OUT_DIR.")
    import_failures = machine.preload(options.preload, tiny=options.tiny)
    signal.signal(signal.SIGTERM, runner.stop)
    signal.signal(signal.SIGINT, runner.stop)
    runner.run([KitCase("machine", partial(machine.describe, options.scratch / "site", tiny=options.tiny), 0, 90)])
    record = runner.results.latest().get("machine", {})
    if record.get("status") == "passed":
        runner.results.append("machine", import_failures=import_failures)
        runner.card = record["card"]
        return
    if "reason" not in record:
        raise UsageError("the call ended before its first case. Pass more --seconds.")
    reason = record["reason"]
    if record["status"] == "skipped":
        raise UsageError(f"{reason}. To rehearse on the CPU, pass --tiny.")
    if options.preload + 1 == len(machine.PRELOADS):
        raise UsageError(f"the GPU cannot be used: {reason}. `finetune doctor` says more.")
    print(f"A forked process cannot use the GPU ({reason}). Starting again with fewer imports.", flush=True)
    os.execv(sys.executable, [*sys.orig_argv, "--preload", str(options.preload + 1)])


def _chosen(cases: Sequence[KitCase], patterns: Sequence[str], *, lacks_tests: bool) -> list[KitCase]:
    """In the order of the patterns. If the tests could not be collected, that failure stands for them."""
    chosen: dict[str, KitCase] = {}
    for pattern in patterns:
        if lacks_tests and pattern.startswith(("check", "ranks")):
            pattern = "check"
        matches = [case for case in cases if case.name.startswith(pattern) or fnmatchcase(case.name, pattern)]
        if not matches:
            part = pattern.partition("/")[0]
            names = ", ".join(case.name for case in cases if case.name.startswith(part))
            raise UsageError(f"no case matches {pattern}. There are {names}.")
        chosen |= {case.name: case for case in matches}
    return list(chosen.values())


def _to_do(cases: Sequence[KitCase], records: Mapping[str, Record]) -> list[KitCase]:
    """What has failed before comes last, so that it cannot use up every call's time."""
    statuses = {case.name: records.get(case.name, {}).get("status") for case in cases}
    waiting = [case for case in cases if statuses[case.name] not in DONE]
    return sorted(waiting, key=lambda case: statuses[case.name] in ("failed", "started"))


def _index_of_part(name: str) -> int:
    return PARTS.index(name.partition("/")[0])


def _exit_status(chosen: Sequence[KitCase], results: Results) -> int:
    records = results.latest()
    statuses = [records.get(case.name, {}).get("status") for case in chosen]
    failed, left = statuses.count("failed"), sum(status not in (*DONE, "failed") for status in statuses)
    if failed:
        print(f"{failed} of {len(chosen)} cases failed. {results.path.with_name('log.txt')} has their output.")
    if left:
        print(f"{left} of {len(chosen)} cases are not done. The same command continues from {results.path}.")
    if failed:
        return _SOME_FAILED
    return _NOT_FINISHED if left else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(_BAD_USAGE)
