"""The methods that a plan compares: full fine-tuning, LoRA and QLoRA."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from engines.config.run_config import RunConfig
from engines.errors import UsageError
from engines.models.adapters.folder import AdapterFolder
from engines.models.heads import gets_new_head
from finetune.commands.plan.activations import Activations
from finetune.commands.plan.meta_model import MetaModel, ParameterCounts
from finetune.jobs.flags import JobFlags
from finetune.modeling.adapters import adapters_of

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Method:
    """Unlike the layout, the method changes the result."""

    name: str
    flags: Mapping[str, Any]
    bits: int | None
    counts: ParameterCounts
    """Of the complete model."""
    shard_counts: ParameterCounts
    """Of a tensor parallel rank's shards, which ZeRO treats as a complete model."""
    activations: Activations
    double_quant: bool = True

    @property
    def is_adapter(self) -> bool:
        return bool(self.flags)


class Methods:
    """Each is built when it is first needed, since putting adapters on a large model takes seconds."""

    def __init__(self, meta_model: MetaModel, options: JobFlags, run_config: RunConfig) -> None:
        self._meta_model, self._options, self._run_config = meta_model, options, run_config
        self._saved = AdapterFolder.at(options.model.model_name_or_path)
        self._adapters = adapters_of(options.model, options.adapters)
        if self._saved is not None and gets_new_head(self._saved, meta_model.model):
            # The job merges such an adapter, unless it is given --use_peft.
            self._asks_for_adapters = options.adapters.use_peft
        else:
            self._asks_for_adapters = self._adapters.use_peft or bool(self._adapters.bits)
        self._is_head_only = getattr(options.model, "head_only", False)

    @property
    def requested(self) -> Method:
        """The one that the flags ask for."""
        if self._is_head_only or not self._asks_for_adapters:
            return self._full
        return self._qlora if self._adapters.bits else self._lora

    def all(self) -> list[Method]:
        """From the most memory to the least."""
        if self._is_head_only:
            return [self._full]
        try:
            lora = self._lora
        except UsageError as error:
            if self._adapters.use_peft:
                raise
            logger.info("Adapters are left out of the plan, since %s", error)
            return [self._full]
        return [self._full, lora, *([self._qlora] if lora.counts.quantisable or self._adapters.bits else [])]

    @cached_property
    def _full(self) -> Method:
        freezes = self._run_config.settings.freeze_embeddings
        meta_model = self._meta_model.with_frozen_embeddings() if freezes else self._meta_model
        return self._method("The head alone" if self._is_head_only else "Full fine-tuning", {}, meta_model)

    @cached_property
    def _lora(self) -> Method:
        adapted = self._meta_model.adapted(self._adapters, self._saved)
        return self._method(f"LoRA, rank {self._adapters.lora_r}", {"use_peft": True}, adapted)

    @cached_property
    def _qlora(self) -> Method:
        bits = self._adapters.bits or 4
        name, flags = f"QLoRA, rank {self._adapters.lora_r} on {bits} bits", {f"load_in_{bits}bit": True}
        double_quant = self._adapters.bnb_4bit_use_double_quant is not False
        return replace(self._lora, name=name, flags={**self._lora.flags, **flags}, bits=bits, double_quant=double_quant)

    def _method(self, name: str, flags: Mapping[str, Any], meta_model: MetaModel) -> Method:
        run_config, settings = self._run_config, self._run_config.settings
        counts = shard_counts = meta_model.counts(settings)
        if run_config.mesh.tp_size > 1:
            shard_counts = meta_model.sharded(run_config).counts(settings)
        return Method(name, flags, None, counts, shard_counts, Activations(meta_model, run_config))
