"""An adapter's folder as PEFT loads it: the trained tensors, and a reference to the base model."""

import copy
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from engines.errors import UsageError
from engines.models import bottleneck, transformers_adapter
from engines.models.adapters.folder import BASE_FILE
from engines.models.adapters.peft_adapter import stored_tensors
from engines.models.config_file import JOB_RECORD
from engines.models.formats import FolderFormat, format_of, named_tensors
from engines.models.heads import may_be_new
from engines.models.weight_files import WeightFiles
from engines.system import atomic

_IDENTITY_KEYS = ("peft_type", "r", "lora_alpha", "lora_dropout", "use_dora", "use_rslora")


class AdapterFormat(FolderFormat):
    """PEFT's own tensors, and those that change in training but that PEFT would lose, such as BatchNorm's statistics.

    The latter are stored under the model's names for them, which PEFT's loader takes too.
    """

    stem = "adapter_model"
    may_shard = False
    model: Any

    def __init__(
        self, model: Any, base_format: FolderFormat, base: Mapping[str, Any], also: Collection[str] = ()
    ) -> None:
        """`base` describes the base model; `also` names frozen tensors that it does not supply."""
        super().__init__(model)
        self.stem = bottleneck.stem_for(getattr(base_format.model, "config", None), self.stem)
        self._base_format, self._base = base_format, base
        self._config = model.peft_config[model.active_adapter]
        tensors = named_tensors(model)
        name_of = {id(tensors[name]): name for name in self.names}
        self._keys: dict[str, list[str]] = defaultdict(list)
        for key, tensor in stored_tensors(model, save_embedding_layers=False).items():
            if id(tensor) not in name_of:
                raise UsageError(f"{key} is made only as PEFT saves, so this kind of adapter cannot be checkpointed.")
            self._keys[name_of[id(tensor)]].append(key)
        norms = [module for module in model.modules() if getattr(module, "track_running_stats", False)]
        statistics = {id(buffer) for norm in norms for buffer in norm.buffers()}
        changing = [name for name in self.names if tensors[name].requires_grad or id(tensors[name]) in statistics]
        stored_by_peft = set(self._keys)
        for key in dict.fromkeys([*changing, *also]):
            if (name := name_of.get(id(tensors[key]))) and name not in stored_by_peft:
                self._keys[name].append(key)
        self.names = [name for name in self.names if name in self._keys]
        given = stored_by_peft | {name_of.get(id(tensors[key])) for key in also}
        self._statistics = {name for name in self.names if id(tensors[name]) in statistics} - given

    @classmethod
    def of_callers(cls, model: Any) -> "AdapterFormat":
        """Return the format of a caller's PeftModel.

        There is no telling which of its frozen tensors were newly initialised, so all that may have been are stored.
        """
        if model.active_peft_config.is_prompt_learning:
            raise UsageError(
                f"{type(model.active_peft_config).__name__} adds virtual tokens, which would shift each example "
                "against its labels here. Use LoRA, or another method that adapts weights."
            )
        if len(model.active_adapters) != 1:
            raise UsageError("the PeftModel has several active adapters, and a folder holds one. Call set_adapter.")
        base, tensors = model.get_base_model(), named_tensors(model)
        resized = {id(tensor) for tensor in stored_tensors(model, save_embedding_layers="auto").values()}
        also = [name for name, tensor in tensors.items() if id(tensor) in resized]
        if transformers_adapter.inner_model(base) is not None and not base.can_generate():
            heads = {id(p) for name, p in base.named_parameters() if may_be_new(base, name)}
            also += [name for name, tensor in tensors.items() if id(tensor) in heads and "original_module" not in name]
        name = model.active_peft_config.base_model_name_or_path
        record = {
            "name_or_path": str(Path(name).resolve()) if name and Path(name).is_dir() else name,
            "revision": model.active_peft_config.revision,
            "dtype": str(next(p.dtype for p in base.parameters() if p.is_floating_point())).removeprefix("torch."),
        }
        return cls(model, format_of(base), record, also)

    def identity(self) -> dict[str, Any]:
        return {f"the adapter's {key}": getattr(self._config, key, None) for key in _IDENTITY_KEYS}

    def reference(self) -> dict[str, Any]:
        return dict(self._base)

    def keep_unchanged(self, names: Iterable[str]) -> None:
        """Leave out the statistics that the base model supplies, since servers refuse an adapter with unknown keys."""
        for name in self._statistics.intersection(names):
            self._keys.pop(name, None)
        self.names = [name for name in self.names if name in self._keys]

    def to_stored(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        # PEFT reads a tied tensor under each of its names, and a file cannot hold the same memory twice.
        return {
            key: tensor.clone() if index else tensor
            for name, tensor in tensors.items()
            for index, key in enumerate(self._keys[name])
        }

    def from_stored(self, files: WeightFiles) -> Iterator[tuple[str, Tensor]]:
        stored = set(files.keys())
        # Cloned, or each of an adapter's many small tensors would keep a mapping of the file, and the pages around its
        # own.
        return ((name, files.read(keys[0]).clone()) for name, keys in self._keys.items() if keys[0] in stored)

    def write_files(self, folder: Path, dtype: torch.dtype) -> None:
        base, record = self.model.get_base_model(), dict(self._base)
        self._base_format.write_files(folder, getattr(torch, record["dtype"]))
        if transformers_adapter.inner_model(base) is not None and base.can_generate():
            # With a config.json, transformers would expect a complete model. A classifier needs the file for its
            # labels.
            (folder / "config.json").unlink()
            record["vocab_size"] = getattr(base.config.get_text_config(), "vocab_size", None)
            if job_record := getattr(base.config, JOB_RECORD, None):
                record[JOB_RECORD] = job_record
        config = copy.deepcopy(self._config)
        config.inference_mode = True
        config.base_model_name_or_path, config.revision = record.pop("name_or_path", None), record.pop("revision", None)
        for key, value in vars(config).items():
            if isinstance(value, set):
                setattr(config, key, sorted(value))
        own_class = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
        config.save_pretrained(folder, auto_mapping_dict=None if config.task_type else own_class)
        atomic.write_json(folder / BASE_FILE, record)
