"""A checkpoint of a complete model stands in for the run's base model, once that model's folder is gone."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch

from engines.checkpoint import optimizer_state
from engines.distributed.world import World
from engines.errors import UsageError
from engines.models.adapters.folder import CONFIG_FILE as ADAPTER_CONFIG
from engines.settings import Settings
from engines.storage.manifest import Manifest, errors_in
from engines.storage.run_folder import STATUS_FILE, RunFolder

logger = logging.getLogger(__name__)


def find(name: str, settings: Settings) -> Path | None:
    """The checkpoint to load in the place of the model `name`; None if that exists, or was not the run's base.

    A job reads its config before its ranks have connected, so this calls no collective.
    """
    folder = Path(name)
    has_weights = any(folder.glob("*model*.safetensors")) or any(folder.glob("*model*.bin"))
    if has_weights and (folder / "config.json").is_file():
        return None
    for path, saved in _full_model_checkpoints(settings):
        if not _is_base(folder, saved):
            continue
        needed = {file: record for file, record in saved.files.items() if Path(file).parts[0] != optimizer_state.FOLDER}
        if not errors_in(path, needed):
            logger.warning("The model in %s is gone, so its config and tokenizer come from %s.", name, path)
            return path
    return None


def manifest_of(name: str | None, settings: Settings) -> Manifest | None:
    """If `name` is a checkpoint that the run may resume, its manifest, which records the real base model."""
    return next((saved for path, saved in _full_model_checkpoints(settings) if str(path.resolve()) == name), None)


def _is_base(folder: Path, saved: Manifest) -> bool:
    """A relative name is enough to tell, since the run may have moved to another machine without its base."""
    recorded = Path(saved.base_model.get("name_or_path") or "")
    is_named = recorded == folder.resolve() or recorded.parts[-len(folder.parts) :] == folder.parts
    return recorded.is_absolute() and is_named


def _full_model_checkpoints(settings: Settings) -> Iterator[tuple[Path, Manifest]]:
    for path in filter(Path.is_dir, _resumable(settings)):
        with suppress(UsageError):
            saved = Manifest.read(path)
            if "config.json" in saved.files and ADAPTER_CONFIG not in saved.files:
                yield path, saved


def _resumable(settings: Settings) -> list[Path]:
    """The checkpoints that the run may resume, newest first."""
    if settings.resume_from_checkpoint != "auto":
        return [Path(settings.resume_from_checkpoint)] if settings.resume_from_checkpoint else []
    run = RunFolder(Path(settings.output_dir or ""), World(torch.device("cpu")))
    if not run.path.is_dir():
        return []
    paths = [run.checkpoint(step) for step in reversed(run.checkpoint_steps())]
    with suppress(UsageError):
        status = run.read_json(STATUS_FILE)
        if isinstance(status, dict) and status.get("branched_from"):
            paths.append(Path(status["branched_from"]))
    return paths
