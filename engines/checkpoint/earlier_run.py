"""A first look at the run that is about to be resumed, so that its model is built as it was then."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from engines.checkpoint.manifest import DamagedCheckpoint, Manifest
from engines.models.source import EarlierRun
from engines.run_folder import STATUS_FILE, RunFolder


def find_earlier_run(run: RunFolder, wanted: str | None) -> EarlierRun | None:
    """Collective. `wanted` is `--resume_from_checkpoint`. Damage is left for the resume itself to report."""
    if wanted is None:
        return None
    with run.world.together():
        found = _folder_and_identity(run, wanted) if run.world.is_main else None
    found = run.world.gather(found)[0]
    return None if found is None else EarlierRun(Path(found[0]), found[1])


def _folder_and_identity(run: RunFolder, wanted: str) -> tuple[str, dict[str, Any]] | None:
    folders = [Path(wanted)]
    if wanted == "auto":
        status = run.read_json(STATUS_FILE) or {}
        if status.get("is_trained"):
            return str(run.path), status["identity"]
        folders = [run.checkpoint(step) for step in reversed(run.checkpoint_steps())]
        if status.get("branched_from"):
            folders.append(Path(status["branched_from"]))
    for folder in filter(Path.is_dir, folders):
        with suppress(DamagedCheckpoint):
            return str(folder), Manifest.read(folder).identity
    return None
