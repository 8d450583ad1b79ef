"""The folder that holds the weights to export, and the record of their training."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from engines.checkpoint import resuming
from engines.checkpoint.resuming import Checkpoint
from engines.distributed.world import World
from engines.errors import UsageError
from engines.models import bottleneck
from engines.models.adapters.folder import WEIGHT_FILES, AdapterFolder, AdapterRecords
from engines.models.source import ModelSource
from engines.models.weight_files import WeightFiles
from engines.storage import manifest
from engines.storage.run_folder import RESULTS_FILE, STATUS_FILE, RunFolder
from engines.system.nesting import load_json
from engines.trainer.final_record import check_final_weights
from finetune.jobs import JOBS, Head

if TYPE_CHECKING:
    from engines.models.adapters.source import AdaptedHandle

logger = logging.getLogger(__name__)

_LANGUAGE_MODEL = re.compile(r"\.(language|text)_model\.")


@dataclass(frozen=True)
class Origin:
    path: Path
    weights: WeightFiles
    adapter: AdapterFolder | None
    record: dict[str, Any]
    """The run's `settings`, `identity`, `precision`, `base_model` and `step`. Empty for another tool's model."""
    metrics: dict[str, Any]
    """Measured on exactly these weights."""
    is_checkpoint: bool

    @classmethod
    def find(cls, folder: Path) -> "Origin":
        """For a run that has not finished, take its newest valid checkpoint."""
        if not folder.is_dir():
            raise UsageError(f"{folder}: no such folder.")
        run = RunFolder(folder, World(torch.device("cpu")))
        if (folder / manifest.FILE_NAME).exists():
            try:
                return cls._of(Checkpoint(folder, manifest.read_verified(folder, run.world)))
            except manifest.DamagedCheckpoint as error:
                raise UsageError(f"{folder} is damaged: {error}. Export another checkpoint.") from error
        if weights := _weights_in(folder):
            record, metrics = run.read_json(STATUS_FILE) or {}, run.read_json(RESULTS_FILE) or {}
            check_final_weights(folder, record)
            step = {"step": metrics["best_step"]} if _ends_on_best(record, metrics) else {}
            return cls(folder, weights, AdapterFolder.at(folder), record | step, metrics, is_checkpoint=False)
        if (checkpoint := next(resuming.valid_checkpoints(run), None)) is None:
            raise UsageError(f"{folder} holds no model in safetensors and no checkpoint. Name a run's --output_dir.")
        logger.warning("%s has not finished, so %s is exported.", folder, checkpoint.path.name)
        return cls._of(checkpoint)

    @classmethod
    def _of(cls, checkpoint: Checkpoint) -> "Origin":
        path, saved = checkpoint.path, checkpoint.manifest
        manifest.refuse_half(path)
        weights = _weights_in(path)
        assert weights is not None
        metrics = saved.progress["evaluation"] if saved.progress["evaluated_step"] == saved.step else {}
        return cls(path, weights, AdapterFolder.at(path), vars(saved) | {"step": saved.step}, metrics, True)

    def adapted(self, base: ModelSource) -> "AdaptedHandle":
        """Return the base model with this folder's adapter on it, ready to be merged."""
        # peft takes seconds to import, and only a merge needs it.
        from engines.models.adapters.saved import SavedAdapter
        from engines.models.adapters.source import AdaptedHandle

        saved = SavedAdapter(self.path, is_merging=True)
        adapted = AdaptedHandle.with_saved(base.handle(seed=0), saved)
        if bits := saved.bits:
            logger.info("The adapter was trained on %d-bit weights, and is merged into the unquantised ones.", bits)
        return adapted

    @property
    def config(self) -> dict[str, Any]:
        """The folder's config.json, or {} if it has none."""
        path = self.path / "config.json"
        try:
            return load_json(path.read_bytes()) if path.is_file() and not manifest.is_unlisted(path) else {}
        except ValueError as error:
            raise UsageError(f"{path} is not valid JSON: {error}.") from error

    @property
    def is_timm(self) -> bool:
        return "pretrained_cfg" in self.config and "model_type" not in self.config

    @property
    def is_multimodal(self) -> bool:
        """Whether the model is a transformers class that holds a language model beside other parts."""
        if self.adapter is not None:
            return any(map(_LANGUAGE_MODEL.search, self.weights.keys()))
        is_causal_lm = any(name.endswith("ForCausalLM") for name in self.config.get("architectures") or ())
        return "text_config" in self.config and "auto_map" not in self.config and not is_causal_lm

    @property
    def head(self) -> Head | None:
        """The head of the job that trains this kind of model. None for a caller's own kind of module."""
        heads = [job.head for job in JOBS if job.head is not None]
        if self.is_timm:
            return next(head for head in heads if head.class_suffix is None)
        peft_task = self.adapter.config.get("task_type") if self.adapter else None
        of_adapter = [head for head in heads if peft_task and head.peft_task == peft_task]
        # Another tool may have saved the base model's config beside its adapter, or none.
        config = self.config or {"architectures": [self.adapter.base_class] if self.adapter else []}
        if named := [head for head in of_adapter or heads if head.is_in(config)]:
            return named[0]
        if of_adapter:
            return next(head for head in of_adapter if head.objective is None)
        # The class names of language models follow no rule, as GPT2LMHeadModel shows.
        if not (self.path / "generation_config.json").exists():
            return None
        is_encoder_decoder = bool(self.config.get("is_encoder_decoder"))
        return next((head for head in heads if head.generates and head.is_encoder_decoder == is_encoder_decoder), None)


def _weights_in(folder: Path) -> WeightFiles | None:
    """A model.safetensors beside an adapter belongs to the base model, and is ignored."""
    names = ("model.safetensors",) if AdapterRecords.read(folder) is None else WEIGHT_FILES
    return WeightFiles.in_folder(folder, *names, *(bottleneck.STEM_PREFIX + name for name in names))


def _ends_on_best(record: dict[str, Any], metrics: dict[str, Any]) -> bool:
    return "best_step" in metrics and bool(record.get("settings", {}).get("load_best_model_at_end"))
