"""What run.json keeps of a run that has taken its last step, so that its outputs can be verified and made again."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from engines.checkpoint.state import TrainState
from engines.errors import UsageError
from engines.models.weight_files import WeightFiles
from engines.reporting.report import page
from engines.storage import manifest
from engines.storage.manifest import FileRecords, Manifest
from engines.storage.run_folder import COMPLETIONS_FILE, MODEL_FILES, REPORT_FILE, RESULTS_FILE, STATUS_FILE, RunFolder
from engines.system import atomic
from engines.system.nesting import load_json

logger = logging.getLogger(__name__)

STATUS_KEY = "completion"


@dataclass
class FinalRecord:
    state: TrainState
    model_files: FileRecords | None = None
    """None until the final model is written."""
    results: dict[str, Any] | None = None
    """A copy of all_results.json, once the test sets are evaluated."""

    @classmethod
    def in_status(cls, status: Mapping[str, Any]) -> Self | None:
        """None if the run has not taken its last step, or if the release that ran it kept no such record."""
        record = status.get(STATUS_KEY)
        if record is None:
            return None
        return cls(TrainState.from_record(record["progress"]), record["model_files"], record["results"])

    def as_record(self) -> dict[str, Any]:
        return {"progress": self.state.as_record(), "model_files": self.model_files, "results": self.results}


def find_damage(run: RunFolder, final_record: FinalRecord | None, stem: str) -> dict[str, str]:
    """Collective. The errors, by file name, that only a checkpoint can repair. `stem` is that of the weights' files."""
    if final_record is None:
        with run.world.together():
            errors = _visible_damage(run, stem) if run.world.is_main else {}
        return run.world.gather(errors)[0]
    if final_record.model_files is None:
        return {}
    errors = manifest.verify(run.path, final_record.model_files, run.world)
    return errors | run.world.gather(_files_that_hide_shards(run.path, final_record.model_files))[0]


def check_final_weights(folder: Path, status: Mapping[str, Any]) -> None:
    """Raise if a run's final weights differ from the checksums in its `status`, if that has any."""
    final_record = FinalRecord.in_status(status)
    if final_record is None or final_record.model_files is None:
        return
    files = manifest.weights_among(final_record.model_files)
    if errors := manifest.errors_in(folder, files) | _files_that_hide_shards(folder, files):
        raise UsageError(
            f"{folder} is damaged: {next(iter(errors.values()))}. Run its job with --output_dir {folder} "
            "--resume_from_checkpoint auto, which rebuilds the model; or, if you changed its weights on purpose, move "
            f"its {STATUS_FILE} away."
        )


def restore_records(run: RunFolder, final_record: FinalRecord | None) -> None:
    """Collective. Write a finished run's results and report again, where they are not as it left them."""
    with run.on_main():
        if not run.world.is_main:
            return
        results, completions, report = (run.path / name for name in (RESULTS_FILE, COMPLETIONS_FILE, REPORT_FILE))
        if final_record is not None and _json_object(results) != final_record.results:
            logger.warning("%s is missing or damaged, so it is written again.", results)
            run.set_aside([results])
            atomic.write_json(results, final_record.results)
        if _json_object(completions) is None:
            run.set_aside([completions])
        if not page.is_intact(report):
            logger.warning("%s is missing or damaged, so it is written again.", report)
            page.leave_report(run)


def _files_that_hide_shards(folder: Path, files: FileRecords) -> dict[str, str]:
    """A loader prefers a single file to the index of the same name."""
    unsharded = (folder / name.removesuffix(".index.json") for name in files if name.endswith(".index.json"))
    return {path.name: f"{path} is not the run's own, and hides its shards" for path in unsharded if path.exists()}


def _visible_damage(run: RunFolder, stem: str) -> dict[str, str]:
    """With no checksums, only a missing or truncated file can be detected."""
    errors = {}
    weights = f"{stem}.safetensors"
    try:
        if WeightFiles.in_folder(run.path, weights) is None:
            errors[weights] = f"{run.path / weights} is missing"
    except (KeyError, ValueError) as error:
        errors[weights] = f"its weights cannot be read ({str(error).rstrip('.')})"
    present = [name for name in MODEL_FILES if (run.path / name).exists()]
    for name in (*_files_beside_the_weights(run), *present, RESULTS_FILE):
        path = run.path / name
        if not path.is_file():
            errors[name] = f"{path} is missing"
        elif path.suffix == ".json" and _json_object(path) is None:
            errors[name] = f"{path} is damaged"
    return errors


def _files_beside_the_weights(run: RunFolder) -> list[str]:
    """The final model has the same ones as a checkpoint."""
    for step in reversed(run.checkpoint_steps()):
        with suppress(UsageError):
            return [name for name in Manifest.read(run.checkpoint(step)).files if ".safetensors" not in name]
    return []


def _json_object(path: Path) -> dict[str, Any] | None:
    try:
        content = load_json(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    return content if isinstance(content, dict) else None
