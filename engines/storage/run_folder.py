"""A run's output folder: its status, and the names of its files."""

import json
import logging
import os
import re
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from engines.distributed.world import World
from engines.errors import TrainingFailed, TrainingStopped, UsageError
from engines.storage.manifest import checksum_of
from engines.storage.metrics_file import MetricsFile
from engines.system import atomic
from engines.system.nesting import load_json

logger = logging.getLogger(__name__)

STATUS_FILE = "run.json"
RESULTS_FILE = "all_results.json"
EVENTS_FILE = "events.jsonl"
REPORT_FILE = "report.html"
COMPLETIONS_FILE = "sample_answers.json"
PREDICTIONS_FILE = "predictions.txt"
# Each takes the name of a set, as in run_qa.py.
ANSWERS_FILE, N_BEST_FILE, NULL_ODDS_FILE = "{}_predictions.json", "{}_nbest_predictions.json", "{}_null_odds.json"
GENERATED_FILE = "generated_predictions.txt"
TRACKERS_FILE = "trackers.json"
TENSORBOARD_FOLDER = "runs"
SET_ASIDE = "set-aside"

PROCESSOR_FILES = (
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    *("audio_tokenizer_config.json", "chat_template.json"),
)
MODEL_FILES = ("config.json", "generation_config.json", "adapter_config.json", "base_model.json", *PROCESSOR_FILES)
TOKENIZER_FILES = (
    *("tokenizer.*", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.*", "additional_chat_templates"),
    *("vocab.json", "vocab.txt", "merges.txt", "dict.txt", "*.model", "*.spm", "*.codes", "*.tiktoken"),
)
WEIGHT_PATTERNS = ("*model.safetensors.index.json", "*model*.safetensors", "pytorch_model*.bin")
_PREDICTIONS = (
    *(PREDICTIONS_FILE, GENERATED_FILE),
    *(name.format(prefix) for name in (ANSWERS_FILE, N_BEST_FILE, NULL_ODDS_FILE) for prefix in ("eval", "predict")),
)
_RECORDS = (
    *(STATUS_FILE, RESULTS_FILE, EVENTS_FILE, REPORT_FILE, COMPLETIONS_FILE, TRACKERS_FILE),
    *_PREDICTIONS,
    "trace.json",
)


class RunFolder:
    """Only rank 0 renames files and writes records. The other ranks write only into temporary folders."""

    def __init__(self, path: Path, world: World, *, replaces_another: bool = False) -> None:
        self.path = path
        self.world = world
        self.metrics = MetricsFile(path)
        self.events = MetricsFile(path, EVENTS_FILE)
        self._replaces_another = replaces_another

    def checkpoint(self, step: int) -> Path:
        return self.path / f"checkpoint-{step}"

    def checkpoint_steps(self) -> list[int]:
        names = (re.fullmatch(r"checkpoint-(\d+)", path.name) for path in self.path.iterdir() if path.is_dir())
        return sorted(int(name[1]) for name in names if name)

    def weights(self) -> list[Path]:
        return self._matching(WEIGHT_PATTERNS)

    def read_json(self, name: str) -> dict[str, Any] | None:
        try:
            content = load_json((self.path / name).read_bytes())
            if name == STATUS_FILE:
                _verify_status(content)
        except FileNotFoundError:
            return None
        except ValueError as error:
            raise UsageError(f"{self.path / name} is damaged ({error}). Remove it.") from error
        return content

    def set_status(self, status: str, **details: Any) -> None:
        if self.world.is_main:
            stamp = time.strftime("%Y-%m-%dT%H:%M:%S%z")
            record = {"status": status, "time": stamp, **details}
            atomic.write_json(self.path / STATUS_FILE, record | {"checksum": _status_checksum(record)})

    @contextmanager
    def keeping_status(self, details: Callable[[], dict[str, Any]]) -> Iterator[None]:
        """Collective. Record in run.json how the block ends, since launchers hide a rank's exit status."""

        def record(status: str, message: str | None = None) -> None:
            # A job may still mark a trained model as failed, and a restart must then not train it again.
            self.set_status(status, message=message, is_trained=status == "finished", **details())

        with self.on_main():
            record("running")
        try:
            yield
        except BaseException as error:
            try:
                with atomic.writing(f"the run's status in {self.path}"):
                    record("stopped" if isinstance(error, TrainingStopped) else "failed", str(error) or repr(error))
            except TrainingFailed as second:
                logger.warning("%s", second)
            raise
        with self.on_main():
            record("finished")

    @contextmanager
    def on_main(self, what: str = "") -> Iterator[None]:
        """Collective. Wrap a write by rank 0: the other ranks wait for it, and fail if it fails."""
        with self.world.together(), atomic.writing(f"{what} in {self.path}" if what else f"to {self.path}"):
            yield

    def make_room(self, inputs: Iterable[str | Path | None]) -> None:
        """Collective. Set aside the run that `overwrite_output_dir` replaces, unless it holds one of the `inputs`."""
        with self.on_main():
            if not self._replaces_another:
                return
            files = self._matching((*_RECORDS, *MODEL_FILES, *TOKENIZER_FILES, f"{TENSORBOARD_FOLDER}/events.out.*"))
            paths = [*map(self.checkpoint, self.checkpoint_steps()), *self.weights(), *files]
            for needed in (Path(name).resolve() for name in inputs if name):
                if needed == self.path.resolve() or any(needed.is_relative_to(path.resolve()) for path in paths):
                    raise UsageError(
                        f"--overwrite_output_dir would move {needed}, which this run starts from. "
                        "Choose another --output_dir."
                    )
            self.set_aside([*paths, self.metrics.path])

    def start_from(
        self,
        step: int,
        source: Path | None,
        *,
        evaluated: bool,
        best_step: int | None,
        keeps_model: bool = False,
        damaged_files: Iterable[str] = (),
    ) -> None:
        """Restore the folder to its state at `step`. Later checkpoints and results are set aside, never deleted.

        `source` is the checkpoint that is resumed. If it lies in another run's folder, that run's history and best
        checkpoint are copied.
        """
        later = [self.checkpoint(other) for other in self.checkpoint_steps() if other > step]
        others = [self.path / name for name in (*damaged_files, RESULTS_FILE)]
        weights = [] if keeps_model else self.weights()
        self.set_aside([*later, *weights, *others])
        # These describe a model that is no longer the final one, and will be written again.
        for path in self._matching((REPORT_FILE, COMPLETIONS_FILE, *_PREDICTIONS)):
            path.unlink()
        if source is not None and not source.parent.samefile(self.path):
            origin = RunFolder(source.parent, self.world)
            for history in (origin.metrics.path, origin.events.path):
                if history.exists() and (origin.path / STATUS_FILE).exists():
                    shutil.copyfile(history, self.path / history.name)
            if best_step is not None and not self.checkpoint(best_step).exists():
                self._copy_checkpoint(source if best_step == step else origin.checkpoint(best_step), best_step)
        self.metrics.rewind(step, keep_its_evaluation=evaluated)
        self.events.rewind(step, keep_its_evaluation=True)

    def set_aside(self, paths: list[Path]) -> None:
        """Move those of the paths that exist into a new folder under set-aside/."""
        paths = [path for path in dict.fromkeys(paths) if path.exists()]
        if not paths:
            return
        folder = new_folder(self.path / SET_ASIDE, time.strftime("%Y%m%d-%H%M%S"))
        for path in paths:
            path.rename(folder / path.name)
        atomic.sync(self.path)
        logger.warning("Moved to %s: %s.", folder, ", ".join(path.name for path in paths))

    def _copy_checkpoint(self, checkpoint: Path, step: int) -> None:
        if checkpoint.is_dir():
            scratch = self.path / atomic.scratch_name(checkpoint.name)
            is_same_disk = checkpoint.stat().st_dev == self.path.stat().st_dev
            shutil.copytree(checkpoint, scratch, copy_function=os.link if is_same_disk else shutil.copy2)
            atomic.publish(scratch, self.checkpoint(step))

    def _matching(self, patterns: Iterable[str]) -> list[Path]:
        return list(dict.fromkeys(path for pattern in patterns for path in sorted(self.path.glob(pattern))))


def _status_checksum(record: dict[str, Any]) -> str:
    content = {key: value for key, value in record.items() if key != "checksum"}
    # JSON turns a key that is a number into text, which sorts differently.
    return checksum_of(json.loads(json.dumps(content)))


def _verify_status(record: Any) -> None:
    """Earlier releases wrote no checksum, and their records pass."""
    if isinstance(record, dict) and "checksum" in record and record["checksum"] != _status_checksum(record):
        raise ValueError("it does not match its checksum")


def new_folder(parent: Path, name: str) -> Path:
    """Create a folder called `name`, with a number appended if that name is taken."""
    parent.mkdir(parents=True, exist_ok=True)
    number = 1
    while True:
        path = parent / (name if number == 1 else f"{name}-{number}")
        try:
            path.mkdir()
        except FileExistsError:
            number += 1
        else:
            return path
