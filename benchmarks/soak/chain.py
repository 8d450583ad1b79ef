"""One run that is killed and resumed until it finishes, and the checks after each kill and at its end."""

import json
import random
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from benchmarks.soak import killing
from benchmarks.soak.jobs import JOBS, STEPS, Job, Layout
from benchmarks.soak.killing import Kill, LaunchResult

TOLERANCE = 1e-4
# For each phase: its sampling weight, and the most file changes and the most stack samples before the kill.
_WHILE_TRAINING = {
    "choosing a checkpoint": (1, 0, 10),
    "loading": (1, 0, 8),
    "rewinding the history": (1, 4, 4),
    "a step": (3, 0, 40),
    "an evaluation": (1, 0, 8),
    "saving a checkpoint": (5, 16, 20),
    "removing old checkpoints": (2, 8, 0),
}
_AT_THE_END = {"saving the final model": (3, 16, 10), "writing the report": (1, 2, 6)}
_KILLS_AT_THE_END = 2
_RESUME_PHASES = ("loading", "rewinding the history")


@dataclass
class Chain:
    """Each kill's phase and layout, the checks that failed, and the largest differences from the uninterrupted run."""

    job: str
    seed: int
    kills: list[tuple[str, str]] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    weight_gap: float = 0.0
    metric_gap: float = 0.0


def killed_run(folder: Path, name: str, seed: int, kills: int) -> Chain:
    """Kill and resume one run. If a check fails, the run's folder is kept, with its log beside it."""
    job, generator, chain = JOBS[name], random.Random(f"{name} {seed}"), Chain(name, seed)
    output, layout = folder / f"{name}-{seed}", generator.choice(job.layouts)
    shutil.rmtree(output, ignore_errors=True)
    reference = _reference_run(folder, name, layout if job.has_dropout else job.layouts[0])
    log, saved = [], 0
    schedule = [_WHILE_TRAINING] * (kills - _KILLS_AT_THE_END) + [_AT_THE_END] * _KILLS_AT_THE_END
    for targets in [*schedule, None]:
        if not job.has_dropout:
            layout = generator.choice(job.layouts)
        kill = None if targets is None else _random_kill(targets, layout, generator, resumes=saved > 0)
        result = killing.run(job.command(folder, output, layout), layout.ranks, kill, output.with_suffix(".killed"))
        log.append(f"=== {layout} {kill}: {result.killed_in}, {result.statuses}\n{result.output}")
        chain.faults += _failed_checks(result, saved, output)
        saved = _newest_step(output)
        if result.killed_in is None:
            break
        chain.kills.append((result.killed_in, layout.name))
    if not chain.faults:
        _compare(chain, job, output, reference)
    if chain.faults:
        output.with_suffix(".log").write_text("".join(log))
    else:
        shutil.rmtree(output)
    return chain


def _random_kill(
    targets: dict[str, tuple[int, int, int]], layout: Layout, generator: random.Random, *, resumes: bool
) -> Kill:
    phases = [phase for phase in targets if resumes or phase not in _RESUME_PHASES]
    (phase,) = generator.choices(phases, [targets[phase][0] for phase in phases])
    _, writes, samples = targets[phase]
    at_a_write = not samples or (bool(writes) and generator.random() < 0.6)
    # Rank 0 makes most of the changes to files, and only it writes the report.
    rank = 0 if at_a_write or targets is _AT_THE_END else generator.randrange(layout.ranks)
    count = generator.randint(1, writes if at_a_write else samples)
    return Kill(phase, count, at_a_write, rank, kills_all_ranks=generator.random() < 0.5)


def _failed_checks(result: LaunchResult, saved: int, output: Path) -> Iterator[str]:
    allowed = (0,) if result.killed_in is None else (None, 0, 1)
    if any(status not in allowed for status in result.statuses):
        yield f"the ranks ended with {result.statuses}"
    if "Traceback" in result.output:
        yield "a rank printed a traceback"
    # The report comes last, so a kill may leave a finished run without one.
    if any("damaged" in line and "report.html" not in line for line in result.output.splitlines()):
        yield "a launch reported a damaged file"
    if _newest_step(output) < saved:
        yield f"the checkpoint of step {saved} was lost"


def _newest_step(output: Path) -> int:
    return max((int(path.name.removeprefix("checkpoint-")) for path in output.glob("checkpoint-*")), default=0)


def _reference_run(folder: Path, name: str, layout: Layout) -> Path:
    output = folder / f"unbroken-{name}-{JOBS[name].layouts.index(layout)}"
    if not (output / "report.html").exists():
        result = killing.run(JOBS[name].command(folder, output, layout), layout.ranks, None, folder / "unused")
        if any(result.statuses):
            raise SystemExit(result.output)
    return output


def _compare(chain: Chain, job: Job, output: Path, reference: Path) -> None:
    own_files, files = ({path.name for path in run.iterdir()} - {"set-aside"} for run in (output, reference))
    if own_files != files:
        chain.faults.append(f"it has {sorted(own_files - files)} and lacks {sorted(files - own_files)}")
    events = [json.loads(line) for line in (output / "events.jsonl").read_text().splitlines()]
    if [event["step"] for event in events if event["event"] == "step"] != list(range(1, STEPS + 1)):
        chain.faults.append("events.jsonl does not have each step once")
    (own_weights, own_metrics), (weights, metrics) = _results(output), _results(reference)
    if own_weights.keys() != weights.keys() or own_metrics.keys() != metrics.keys():
        chain.faults.append("it has other tensors, or other lines in metrics.jsonl")
        return
    chain.weight_gap = max(float(np.abs(own_weights[name] - weights[name]).max()) for name in weights)
    chain.metric_gap = max(abs(own_metrics[key] - value) / (abs(value) or 1) for key, value in metrics.items())
    if not max(chain.weight_gap, chain.metric_gap) <= (0 if job.has_dropout else TOLERANCE):
        chain.faults.append("it differs from the uninterrupted run")


def _results(run: Path) -> tuple[dict[str, np.ndarray], dict[tuple[int, str], float]]:
    """The final weights, and each value of the history by its line. A pipeline's count of bytes sent is left out."""
    weights = {name: value for path in run.glob("*.safetensors") for name, value in load_file(path).items()}
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    results = json.loads((run / "all_results.json").read_text())
    lines.append({name: value for name, value in results.items() if name.endswith(("loss", "accuracy", "_step"))})
    values = {(number, name): value for number, line in enumerate(lines) for name, value in line.items()}
    return weights, {key: value for key, value in values.items() if "bytes" not in key[1]}
