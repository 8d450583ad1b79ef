"""Renders and writes report.html."""

import functools
import logging
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import jinja2
import xxhash

from engines.reporting.history import History, Record
from engines.reporting.report import charts, tables
from engines.storage.run_folder import REPORT_FILE, RunFolder
from engines.system import atomic

logger = logging.getLogger(__name__)

_TEMPLATE = Path(__file__).with_name("page.html.jinja")
_END = b"</html>"
# Of the metrics that preference tuning and reward models log at each step, those that show whether a run learns.
_STEP_METRICS = (
    *("rewards/accuracies", "rewards/margins", "rewards/chosen", "rewards/rejected", "nll_loss", "kl"),
    *("accuracy", "margin", "mean_reward"),
)


def leave_report(run: RunFolder) -> None:
    """Write the run's report on rank 0. This never raises, so that it cannot hide how the run ended."""
    try:
        if run.world.is_main:
            write_report([History.of(run)], run.path / REPORT_FILE)
    except Exception as error:  # noqa: BLE001
        logger.warning("Could not write %s (%s). `finetune report` tries again.", run.path / REPORT_FILE, error)


@functools.cache
def template() -> jinja2.Template:
    """Return the page's compiled template."""
    # Every value is escaped, so class names, prompts and paths cannot inject HTML.
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["shown"] = tables.shown
    return environment.from_string(_TEMPLATE.read_text("utf-8"))


def write_report(runs: Sequence[History], path: Path) -> None:
    page = template().render(runs=runs, names=_names(runs), charts=list(_charts(runs)), tables=tables, box=charts)
    content = page.encode("utf-8", "backslashreplace").rpartition(_END)[0]
    atomic.write_bytes(path, content + _END + _checksum_comment(content))


def is_intact(path: Path) -> bool:
    """Return whether a report is complete and matches its checksum. Those of earlier releases have no checksum."""
    if not path.is_file():
        return False
    content, end, comment = path.read_bytes().rpartition(_END)
    return bool(end) and comment in (b"", _checksum_comment(content))


def _checksum_comment(content: bytes) -> bytes:
    return f"\n<!-- xxh3_128 {xxhash.xxh3_128_hexdigest(content)} -->\n".encode()


def _names(runs: Sequence[History]) -> list[str]:
    short = [run.settings.get("run_name") or run.path.resolve().name for run in runs]
    return [name if short.count(name) == 1 else str(run.path) for name, run in zip(short, runs, strict=True)]


def _charts(runs: Sequence[History]) -> Iterator[charts.Chart]:
    steps, evaluations = [run.steps for run in runs], [run.evaluations for run in runs]
    last_step = max([1, *(lines[-1]["step"] for lines in (*steps, *evaluations) if lines)])

    def of(title: str, key: str, lines: list[list[Record]], unit: float = 1, zero: bool = False) -> list[charts.Chart]:
        series = _series(lines, key, unit)
        return [charts.chart(title, series, last_step, from_zero=zero)] if series else []

    if validation := _series(evaluations, "eval_loss"):
        yield charts.chart("Training and validation loss", _series(steps, "loss"), last_step, second=validation)
    else:
        yield from of("Training loss", "loss", steps)
    for key in _STEP_METRICS:
        yield from of(tables.set_title(f"training_{key}"), key, steps)
    for key in dict.fromkeys(key for lines in evaluations for line in lines for key in line):
        if key.startswith("eval_") and not key.endswith("_samples") and key != "eval_loss":
            yield from of(tables.set_title(key), key, evaluations)
    yield from of("Learning rate", "learning_rate", steps, zero=True)
    yield from of("Gradient norm, before clipping", "grad_norm", steps)
    tokens = of("Tokens per second", "tokens_per_second", steps, zero=True)
    yield from tokens or of("Examples per second", "samples_per_second", steps, zero=True)
    yield from of("Peak memory of the largest rank, GB", "peak_memory_bytes", steps, 1e9, zero=True)
    yield from of("Sent over links in a step, MB", "link_bytes", steps, 1e6, zero=True)


def _series(lines: list[list[Record]], key: str, unit: float = 1) -> dict[int, charts.Points]:
    return {number: points for number, own in enumerate(lines) if (points := _points(own, key, unit))}


def _points(lines: list[Record], key: str, unit: float) -> charts.Points:
    pairs = ((line["step"], line.get(key)) for line in lines)
    return [(step, value / unit) for step, value in pairs if isinstance(value, int | float) and math.isfinite(value)]
