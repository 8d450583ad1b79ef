"""A job's model as far as its config shows it: every parameter's shape, and no values."""

import copy
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification, GenerationConfig

from engines.backends.data_parallel import hidden_size_of
from engines.distributed.world import World
from engines.errors import UsageError
from engines.models import quantised, transformers_adapter
from engines.models.adapters.folder import AdapterFolder
from engines.models.formats import FolderFormat, is_peft
from engines.models.pretrained import skeleton_of
from engines.models.source import ModelHandle, ModelSource, freeze_embeddings, freeze_towers
from engines.settings import Settings
from finetune.flags import parsing
from finetune.inputs.classify.examples import model_length_limit
from finetune.inputs.clm.examples import clm_max_length
from finetune.modeling.adapters import with_adapters
from finetune.modeling.causal_lm import check_causal_lm, is_causal_lm
from finetune.modeling.classifier import TrainedHead, check_architecture
from finetune.modeling.loading import load_config, load_tokenizer, position_limit
from finetune.modeling.options import AdapterOptions, ModelOptions
from finetune.modeling.sources import pretrained

logger = logging.getLogger(__name__)

_LONGEST_UNASKED = 8192


@dataclass(frozen=True)
class Counts:
    """Of values."""

    trainable_sizes: tuple[int, ...]
    frozen_sizes: tuple[int, ...]
    quantisable: int
    """Those of the frozen ones that QLoRA keeps in few bits."""
    largest_quantisable: int
    working_copies: int
    """Those of the trainable ones that the fused layers keep in 16 bits too, where the weights are in fp32."""
    hidden_size: int

    @cached_property
    def trainable(self) -> int:
        return sum(self.trainable_sizes)

    @cached_property
    def frozen(self) -> int:
        return sum(self.frozen_sizes)

    @cached_property
    def largest_trainable(self) -> int:
        return max(self.trainable_sizes)


@dataclass(frozen=True)
class MetaModel:
    model: nn.Module
    length: int | None = None
    """The tokens of the longest example, if the examples are texts."""
    picture: tuple[int, ...] = ()
    skips_experts: bool = False
    """Whether QLoRA leaves them unquantised, as it did for an adapter of the first release."""

    def adapted(self, adapters: AdapterOptions, saved: AdapterFolder | None = None) -> "MetaModel":
        """A `saved` adapter goes on training as it is."""
        # peft takes seconds to import, and only its users should wait for that.
        from peft import PeftConfig

        from engines.models.adapters.injection import with_adapter

        if saved is not None:
            config = PeftConfig.from_pretrained(str(saved.path))
            model = with_adapter(copy.deepcopy(self.model), config)
            return replace(self, model=model, skips_experts=saved.skips_experts(adapters.bits))
        unquantised = replace(adapters, use_peft=True, load_in_4bit=False, load_in_8bit=False)
        return replace(self, model=with_adapters(_Weightless(self.model), unquantised).handle(seed=0).model)

    def with_frozen_embeddings(self) -> "MetaModel":
        freeze_embeddings(handle := _Weightless(copy.deepcopy(self.model)))
        return replace(self, model=handle.model)

    def counts(self, settings: Settings) -> Counts:
        sizes = [(parameter.numel(), parameter.requires_grad) for parameter in self.model.parameters()]
        quantisable = self._quantisable_sizes()
        return Counts(
            trainable_sizes=tuple(size for size, trains in sizes if trains),
            frozen_sizes=tuple(size for size, trains in sizes if not trains),
            quantisable=sum(quantisable),
            largest_quantisable=max(quantisable, default=0),
            working_copies=self.working_copies(settings),
            hidden_size=hidden_size_of(self.model),
        )

    def working_copies(self, settings: Settings) -> int:
        inner = transformers_adapter.inner_model(self.model)
        if inner is None or settings.fused_layers is False:
            return 0
        # The fused loss casts the output layer anew for each micro-batch.
        head = inner.get_output_embeddings()
        linears = (layer for layer in self.model.modules() if type(layer) is nn.Linear and layer is not head)
        return sum(layer.weight.numel() for layer in linears if layer.weight.requires_grad)

    def _quantisable_sizes(self) -> list[int]:
        """Of what is unpacked at one time: a linear layer, or all of a layer's experts."""
        if not is_peft(self.model):
            return []
        from engines.models.adapters.injection import unquantised_modules

        excluded = unquantised_modules(self.model)
        sizes = Counter(
            {n: layer.weight.numel() for n, layer in quantised.frozen_linear_layers(self.model, excluded).items()}
        )
        if not self.skips_experts:
            for name, weight in quantised.frozen_expert_weights(self.model, excluded).items():
                sizes[name.rpartition(".")[0]] += weight.numel()
        return list(sizes.values())


def job_for(values: Mapping[str, Any], jobs: Sequence[str]) -> str:
    """Of the `jobs` that take the user's flags, the one that trains such a model."""
    if len(jobs) == 1:
        return jobs[0]
    try:
        config = load_config(parsing.build(ModelOptions, values, {}))
    except UsageError:
        if "vision" in jobs and _is_image_model(values["model_name_or_path"]):
            return "vision"
        raise
    if "vision" in jobs and config.model_type == "timm_wrapper":
        return "vision"
    return "clm" if "clm" in jobs and is_causal_lm(config) and not TrainedHead.of(config) else "classify"


def meta_model_of(name: str, job: Any) -> MetaModel:
    if name == "vision":
        return _of_pictures(job.model)
    meta_model = _of_texts(name, job)
    freeze_towers(_Weightless(meta_model.model))
    return meta_model


def _of_texts(name: str, job: Any) -> MetaModel:
    config = load_config(job.model)
    if name == "clm":
        check_causal_lm(job.model, config)
        source = pretrained(job.model, config=config, generation_config=GenerationConfig())
        return MetaModel(skeleton_of(source), clm_max_length(job.data.max_length, position_limit(config)))
    check_architecture(job.model, config)
    config.get_text_config().pad_token_id = getattr(config.get_text_config(), "pad_token_id", None) or 0
    model = skeleton_of(pretrained(job.model, auto_class=AutoModelForSequenceClassification, config=config))
    return MetaModel(model, _classified_length(job, config))


def _classified_length(job: Any, config: Any) -> int:
    try:
        tokenizer = load_tokenizer(job.model)
    except UsageError:
        # A config alone is enough for a plan.
        tokenizer = None
    limit = model_length_limit(config, tokenizer)
    if job.data.max_length:
        return clm_max_length(job.data.max_length, limit)
    if limit is None or limit > _LONGEST_UNASKED:
        logger.warning(
            "The job would keep longer texts, but the plan and its command cut them at %d tokens. Pass --max_length.",
            _LONGEST_UNASKED,
        )
    return min(limit or _LONGEST_UNASKED, _LONGEST_UNASKED)


def adapters_of(job: Any) -> AdapterOptions:
    """A saved adapter goes on training as it is, whatever the flags leave unsaid."""
    if (saved := AdapterFolder.at(job.model.model_name_or_path)) is None:
        return job.adapters
    bits = job.adapters.bits or saved.bits
    rank = saved.config.get("r") or job.adapters.lora_r
    return AdapterOptions(use_peft=True, lora_r=rank, load_in_4bit=bits == 4, load_in_8bit=bits == 8)


def _is_image_model(name: str) -> bool:
    # timm takes seconds to import.
    from finetune.modeling.image_model import is_image_model

    return is_image_model(name)


def _of_pictures(options: Any) -> MetaModel:
    from finetune.modeling.image_model import ImageModel

    stored = ImageModel.named(options.model_name_or_path, revision=options.model_revision, cache_dir=options.cache_dir)
    model = replace(stored, image_size=options.image_size or stored.image_size, head_only=options.head_only)
    if fault := model.size_fault():
        raise UsageError(f"--image_size {options.image_size} does not suit this model: {fault}.")
    return MetaModel(model.handle(seed=0).model, picture=tuple(model.preprocessing["input_size"]))


class _Weightless(ModelSource, ModelHandle):
    """Enough of a source for an adapter to be put on it, which for a real one would fetch the weights."""

    def __init__(self, model: nn.Module) -> None:
        ModelHandle.__init__(self, model, FolderFormat(model), torch.float32)

    def handle(self, seed: int) -> ModelHandle:
        return self

    def tensors(self, world: World) -> Iterator[tuple[str, Tensor]]:
        _has_no_values()

    def release(self, trained: Mapping[str, Tensor] | None, folder: Path | None) -> Callable[[], nn.Module]:
        _has_no_values()


def _has_no_values() -> NoReturn:
    raise TypeError("a sketch of a model has no weights")
