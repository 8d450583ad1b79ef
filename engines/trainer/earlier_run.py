"""Reads the run that is about to be resumed before the model is built, so that it is built as it was then."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from engines.models.adapters.folder import BASE_FILE, CONFIG_FILE
from engines.models.source import EarlierRun
from engines.storage.manifest import DamagedCheckpoint, FileRecords, Manifest, errors_in
from engines.storage.run_folder import STATUS_FILE, RunFolder
from engines.trainer.final_record import FinalRecord


def find_earlier_run(run: RunFolder, wanted: str | None) -> EarlierRun | None:
    """Collective. `wanted` is `--resume_from_checkpoint`. Damage is left for the resume itself to report."""
    if wanted is None:
        return None
    with run.world.together():
        found = _folder_and_identity(run, wanted) if run.world.is_main else None
    found = run.world.gather(found)[0]
    return None if found is None else EarlierRun(Path(found[0]), found[1])


def _folder_and_identity(run: RunFolder, wanted: str) -> tuple[str, dict[str, Any]] | None:
    folders, finished = [Path(wanted)], None
    if wanted == "auto":
        status = run.read_json(STATUS_FILE) or {}
        if status.get("is_trained"):
            finished, final_record = (str(run.path), status["identity"]), FinalRecord.in_status(status)
            if final_record is None or _has_its_adapter_records(run.path, final_record.model_files or {}):
                return finished
        folders = [run.checkpoint(step) for step in reversed(run.checkpoint_steps())]
        if status.get("branched_from"):
            folders.append(Path(status["branched_from"]))
    for folder in filter(Path.is_dir, folders):
        with suppress(DamagedCheckpoint):
            manifest = Manifest.read(folder)
            if _has_its_adapter_records(folder, manifest.files):
                return str(folder), manifest.identity
    return finished


def _has_its_adapter_records(folder: Path, files: FileRecords) -> bool:
    """Whether the files from which a resume takes an adapter's targets are intact."""
    return not errors_in(folder, {name: files[name] for name in (CONFIG_FILE, BASE_FILE) if name in files})
