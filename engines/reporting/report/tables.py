"""The contents of the report's tables."""

import json
import shlex
from collections.abc import Sequence
from typing import Any, NamedTuple

from tqdm import tqdm

from engines.reporting.history import History, Record
from engines.reporting.learning_curve import learning_note
from engines.reporting.sources import SOURCES_KEY
from engines.settings import OUTPUT_DIR_SETTINGS, Settings, as_record

_MAX_CLASSES = 20
_MAX_CONFUSIONS = 20

Rows = list[tuple[str, list[str]]]
"""A title, and a cell for each run."""


class Classes(NamedTuple):
    """A classifier's per-class metrics and confusion matrix on one dataset."""

    title: str
    scores: dict[str, Record]
    confusion: dict[str, dict[str, int]]

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.scores, *self.confusion]))

    @property
    def has_room_for_matrix(self) -> bool:
        return len(self.names) <= _MAX_CLASSES

    @property
    def commonest_mistakes(self) -> list[tuple[str, str, int]]:
        cells = ((label, other, count) for label, row in self.confusion.items() for other, count in row.items())
        return sorted((cell for cell in cells if cell[0] != cell[1]), key=lambda cell: -cell[2])[:_MAX_CONFUSIONS]


def shown(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"
    if value is None:
        return "not finite"
    return f"{value:,}" if isinstance(value, int) else str(value)


def summary(runs: Sequence[History]) -> Rows:
    return _side_by_side(list(map(_facts, runs)))


def settings(runs: Sequence[History]) -> tuple[Rows, Rows]:
    """Return the rows of the flags that any run changed or that differ between the runs, and those of the others."""
    rows = _side_by_side([{name: _plain(value) for name, value in (run.flags | run.settings).items()} for run in runs])
    changed = {name for run in runs for name in (*run.status.get("changed_flags", ()), *_changed(run))}
    # A default may depend on the model, as that of max_length does.
    changed |= {name for name, values in rows if len(set(filter(None, values))) > 1}
    return [row for row in rows if row[0] in changed], [row for row in rows if row[0] not in changed]


def repetition(run: History) -> str:
    """Return how to repeat a run: the job's command, or the `Settings` of a run that was started from Python."""
    if command := run.status.get("command"):
        return f"cd {shlex.quote(run.status['directory'])}\n{command}"
    keywords = [f"{name}={value!r}" for name, value in _changed(run).items() if name not in OUTPUT_DIR_SETTINGS]
    return f"Settings({', '.join(keywords)})" if "command" in run.status else ""


def classes(run: History) -> list[Classes]:
    sets = [name.removesuffix("_per_class") for name in run.results if name.endswith("_per_class")]
    return [
        Classes(set_title(s), run.results[f"{s}_per_class"], run.results.get(f"{s}_confusion_matrix", {})) for s in sets
    ]


def sources(run: History) -> Record:
    return run.status.get(SOURCES_KEY, {})


def set_title(name: str) -> str:
    """Turn a name such as `eval_matched_f1` into a title: "Validation matched f1"."""
    prefix, _, rest = name.partition("_")
    return f"{'Validation' if prefix == 'eval' else prefix.capitalize()} {rest.replace('_', ' ')}".strip()


def _facts(run: History) -> dict[str, str]:
    status, results = run.status, run.results
    state = status.get("status", "unknown")
    facts = {
        "Status": "running, or killed" if state == "running" else state,
        "Cause": status.get("message"),
        "Model": status.get("base_model", {}).get("name_or_path")
        or status.get("identity", {}).get("the model's class"),
        "Layout": f"{status['layout']}, {status['precision']}" if "layout" in status else None,
        "Steps": run.steps[-1]["step"] if run.steps else None,
        "Epochs": run.steps[-1].get("epoch") if run.steps else None,
        "Global batch size": status.get("identity", {}).get("global_batch_size"),
        "Skipped steps": sum("skipped" in line for line in run.steps) or None,
        "Damaged lines of metrics.jsonl, left out": ", ".join(map(str, run.damaged_lines))[:200] or None,
        "Resumed after step": "; ".join(f"{step:,}, on {layout}" for step, layout in run.resumes.items()) or None,
        "Trainable parameters": results.get("trainable_parameters"),
        "Time in steps": tqdm.format_interval(results["train_runtime"]) if "train_runtime" in results else None,
        "Tokens per second": results.get("train_tokens_per_second") or None,
        "Examples per second": results.get("train_samples_per_second"),
        "Peak memory": f"{results['peak_memory_bytes'] / 1e9:.2f} GB" if "peak_memory_bytes" in results else None,
        "Mean training loss": results.get("train_loss"),
        "Best step": results.get("best_step"),
        "Note": learning_note([*run.steps, *run.evaluations]) if results else None,
    }
    scores = results or (run.evaluations[-1] if run.evaluations else {})
    numbers = {name: value for name, value in scores.items() if not isinstance(value, dict)}
    known = {title: value for title, value in facts.items() if value is not None}
    known |= {set_title(name): value for name, value in numbers.items() if name.startswith(("eval_", "test_"))}
    return {title: shown(value) for title, value in known.items()}


def _changed(run: History) -> Record:
    defaults = json.loads(json.dumps(as_record(Settings())))
    return {name: value for name, value in run.settings.items() if value != defaults.get(name)}


def _plain(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _side_by_side(columns: Sequence[dict[str, str]]) -> Rows:
    titles = dict.fromkeys(title for column in columns for title in column)
    return [(title, [column.get(title, "") for column in columns]) for title in titles]
