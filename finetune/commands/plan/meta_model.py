"""A job's model on the meta device: built from its config, with every parameter's shape and no values."""

import copy
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NoReturn

import torch
from torch import Tensor, nn

from engines.backends.data_parallel import hidden_size_of
from engines.config.run_config import RunConfig
from engines.distributed.world import World
from engines.models import quantised, transformers_adapter
from engines.models.adapters.folder import AdapterFolder
from engines.models.formats import FolderFormat, is_peft
from engines.models.source import ModelHandle, ModelSource, freeze_embeddings, freeze_towers
from engines.optim.kinds import KINDS
from engines.settings import Settings
from finetune.commands.plan.tensor_shards import shard
from finetune.jobs import JobSpec
from finetune.jobs.flags import JobFlags
from finetune.jobs.interfaces import PlanWorkload
from finetune.modeling.adapters import with_adapters
from finetune.modeling.options import AdapterOptions


@dataclass(frozen=True)
class ParameterCounts:
    """Numbers of parameter elements."""

    trainable_sizes: tuple[int, ...]
    frozen_sizes: tuple[int, ...]
    quantisable: int
    """The frozen elements that QLoRA quantises."""
    largest_quantisable: int
    quantisable_per_block: int
    """The most of them in one of the model's repeated layers."""
    factor_bytes: int
    """The optimizer's state that does not grow with the elements: Adafactor's factors."""
    working_copies: int
    """The trainable elements of which the fused layers keep a 16-bit copy, where the weights are in fp32."""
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

    @cached_property
    def largest_frozen(self) -> int:
        return max(self.frozen_sizes, default=0)


@dataclass(frozen=True)
class MetaModel:
    model: nn.Module
    workload: PlanWorkload
    skips_experts: bool = False
    """Whether QLoRA leaves the experts unquantised, as it did for an adapter of the first release."""

    def adapted(self, adapters: AdapterOptions, saved: AdapterFolder | None = None) -> "MetaModel":
        """Return the model with new adapters, or with the `saved` adapter, which continues training unchanged."""
        # peft takes seconds to import, and only its users should wait for that.
        from peft import PeftConfig

        from engines.models.adapters.injection import with_adapter

        if saved is not None:
            config = PeftConfig.from_pretrained(str(saved.path))
            model = with_adapter(copy.deepcopy(self.model), config)
            return replace(self, model=model, skips_experts=saved.skips_experts(adapters.bits))
        unquantised = replace(adapters, use_peft=True, load_in_4bit=False, load_in_8bit=False)
        return replace(self, model=with_adapters(_MetaSource(self.model), unquantised).handle(seed=0).model)

    def with_frozen_embeddings(self) -> "MetaModel":
        handle = _MetaSource(copy.deepcopy(self.model))
        freeze_embeddings(handle)
        return replace(self, model=handle.model)

    def sharded(self, run_config: RunConfig) -> "MetaModel":
        """Return the model as one tensor parallel rank holds it."""
        model = copy.deepcopy(self.model)
        shard(model, run_config)
        return replace(self, model=model)

    def counts(self, settings: Settings) -> ParameterCounts:
        parameters = list(self.model.parameters())
        sizes = [(parameter.numel(), parameter.requires_grad) for parameter in parameters]
        quantisable, by_block = self._quantisable_sizes(), Counter[str]()
        for name, size in quantisable.items():
            by_block[re.sub(r"(\.\d+)\..*", r"\1", name)] += size
        return ParameterCounts(
            trainable_sizes=tuple(size for size, trains in sizes if trains),
            frozen_sizes=tuple(size for size, trains in sizes if not trains),
            quantisable=quantisable.total(),
            largest_quantisable=max(quantisable.values(), default=0),
            quantisable_per_block=max(by_block.values(), default=0),
            factor_bytes=KINDS[settings.optim].factor_bytes(p.shape for p in parameters if p.requires_grad),
            working_copies=sum(weight.numel() for weight in weights_with_working_copies(self.model, settings)),
            hidden_size=hidden_size_of(self.model),
        )

    def _quantisable_sizes(self) -> Counter[str]:
        """Return the size of each unit that is dequantised at once: a linear layer, or all of a layer's experts."""
        if not is_peft(self.model):
            return Counter()
        from engines.models.adapters.injection import unquantised_modules

        excluded = unquantised_modules(self.model)
        sizes = Counter(
            {n: layer.weight.numel() for n, layer in quantised.frozen_linear_layers(self.model, excluded).items()}
        )
        if not self.skips_experts:
            for name, weight in quantised.frozen_expert_weights(self.model, excluded).items():
                sizes[name.rpartition(".")[0]] += weight.numel()
        return sizes


def weights_with_working_copies(model: nn.Module, settings: Settings) -> list[Tensor]:
    inner = transformers_adapter.inner_model(model)
    if inner is None or settings.fused_layers is False or settings.tensor_parallel_size > 1:
        return []
    # The fused loss casts the output layer anew for each micro-batch.
    head = inner.get_output_embeddings()
    linears = (layer for layer in model.modules() if type(layer) is nn.Linear and layer is not head)
    return [layer.weight for layer in linears if layer.weight.requires_grad]


def meta_model_of(job: JobSpec, flags: JobFlags) -> MetaModel:
    model, workload = job.module("plan").describe(flags)
    if workload.max_length is not None:
        freeze_towers(_MetaSource(model))
    return MetaModel(model, workload)


class _MetaSource(ModelSource, ModelHandle):
    """A minimal source to put an adapter on. With a real source, that would download the weights."""

    def __init__(self, model: nn.Module) -> None:
        ModelHandle.__init__(self, model, FolderFormat(model), torch.float32)

    def handle(self, seed: int) -> ModelHandle:
        return self

    def tensors(self, world: World) -> Iterator[tuple[str, Tensor]]:
        _has_no_values()

    def release(self, trained: Mapping[str, Tensor] | None, folder: Path | None) -> Callable[[], nn.Module]:
        _has_no_values()


def _has_no_values() -> NoReturn:
    raise TypeError("a meta model has no weights")
