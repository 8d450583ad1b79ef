"""Any model source, frozen and perhaps quantised, under a new adapter or a saved one."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from peft import get_peft_model
from torch import Tensor, nn

from engines.errors import UsageError
from engines.models import quantised
from engines.models.adapters import peft_adapter
from engines.models.adapters.format import AdapterFormat
from engines.models.adapters.lora import Lora
from engines.models.adapters.saved import SavedAdapter
from engines.models.formats import named_tensors
from engines.models.heads import head_modules
from engines.models.loading import materialise
from engines.models.source import Blueprint, EarlierRun, ModelSource
from engines.seeds import derive
from engines.world import World


@dataclass(frozen=True)
class Adapted(ModelSource):
    """If `source` names an adapter's folder, that adapter goes on training, by default quantised as it was."""

    source: ModelSource
    lora: Lora | None = None
    bits: int | None = None

    def continuing(self, earlier: EarlierRun) -> "Adapted":
        return replace(self, source=self.source.continuing(earlier))

    def blueprint(self, seed: int) -> "AdaptedBlueprint":
        base = self.source.blueprint(seed)
        if self.source.adapter_folder is None:
            assert self.lora is not None
            return AdaptedBlueprint(base, self.lora.config_for(base), seed, self.bits)
        saved = SavedAdapter(self.source.adapter_folder)
        if self.lora is not None:
            saved.warn_of_frozen_rows(self.lora.rows_for(base))
        return AdaptedBlueprint.with_saved(base, saved, self.bits or saved.bits)


class AdaptedBlueprint(Blueprint):
    model: Any
    format: AdapterFormat

    def __init__(
        self, base: Blueprint, config: Any, seed: int, bits: int | None = None, saved: SavedAdapter | None = None
    ) -> None:
        self.base = base
        self._seed, self._bits, self._saved = seed, bits, saved
        model = _injected(copy.deepcopy(base.model), config)
        self._packed = _quantise(model, head_modules(base.model), bits) if bits else {}
        record = base.reference() | {"bits": bits}
        also = saved.names_in(model) if saved else ()
        super().__init__(model, AdapterFormat(model, base.format, record, also), base.dtype)
        tensors, originals = named_tensors(model), named_tensors(base.model)
        self._shapes = {name: tensors[name].shape for name in self.names}
        stored_as = {id(originals[name]): name for name in base.names}
        self._made_from: dict[str | None, list[str]] = defaultdict(list)
        for name in [*self._packed, *self.names]:
            origin = _origin(name)
            self._made_from[origin and stored_as[id(originals[origin])]].append(name)

    @classmethod
    def with_saved(cls, base: Blueprint, saved: SavedAdapter, bits: int | None = None) -> "AdaptedBlueprint":
        saved.check_base(base)
        blueprint = cls(base, saved.config, 0, bits, saved)
        saved.check_tensors(blueprint.format, base)
        return blueprint

    def dtype_of(self, name: str) -> torch.dtype:
        """PEFT keeps an adapter in fp32, whatever the base model is in."""
        return torch.float32

    def identity(self) -> dict[str, Any]:
        return self.base.identity() | super().identity() | {"the frozen weights' bits": self._bits}

    def tensors(self, world: World) -> Iterator[tuple[str, Tensor]]:
        if self._saved is None:
            yield from ((name, self._drawn(name)) for name in self._made_from[None])
        else:
            yield from self.format.read(self._saved.path)
        given = set(self.format.names if self._saved else ())
        for origin, tensor in self.base.tensors(world):
            for name in self._made_from[origin]:
                if name in self._packed:
                    self._packed[name].take(tensor, world.device)
                elif name not in given:
                    yield name, self._derived(name, tensor)

    def release(self, trained: Mapping[str, Tensor] | None, folder: Path | None) -> Callable[[], nn.Module]:
        def load() -> nn.Module:
            assert folder is not None
            # Unquantised, as PEFT would load it, so that all of PEFT's methods work on it.
            return materialise(self.with_saved(self.base, SavedAdapter(folder)), torch.device("cpu"))

        return load

    def _drawn(self, name: str) -> Tensor:
        """From the distributions that peft draws from, but by the seed and the tensor's name alone."""
        values, (_, role) = torch.zeros(self._shapes[name]), peft_adapter.added_tensor(name) or ("", "")
        generator = torch.Generator().manual_seed(derive(self._seed, "weights", name))
        if role == "lora_A":
            bound = 1 / math.sqrt(values[0].numel())
            return values.uniform_(-bound, bound, generator=generator)
        return values.normal_(generator=generator) if role == "lora_embedding_B" else values

    def _derived(self, name: str, original: Tensor) -> Tensor:
        """The value with which the adapted model starts out computing what the base model does."""
        if (added := peft_adapter.added_tensor(name)) is None:
            return original
        layer = self.model.get_submodule(added[0])
        if added[1] == "trainable_tokens_delta":
            return original[peft_adapter.token_ids(layer)]
        frozen = layer.get_base_layer()
        is_quantised_here = isinstance(frozen, quantised.QuantisedLinear) and not frozen.is_elsewhere
        weight = (frozen.weight if is_quantised_here else original).float()
        rows = weight.T if peft_adapter.has_outputs_in_columns(layer) else weight
        return rows.flatten(1).norm(dim=1).view(self._shapes[name])


def _origin(name: str) -> str | None:
    """The base model's tensor that a tensor starts from; None for one that is drawn."""
    if (added := peft_adapter.added_tensor(name)) is None:
        return peft_adapter.base_name(name)
    layer, role = added
    is_derived = role in ("lora_magnitude_vector", "trainable_tokens_delta")
    return f"{peft_adapter.base_name(layer)}.weight" if is_derived else None


def _injected(model: nn.Module, config: Any) -> Any:
    config = copy.deepcopy(config)
    config.inference_mode, config.base_model_name_or_path = False, None
    try:
        with torch.random.fork_rng(devices=[]):
            adapted = get_peft_model(model, config)
    except (NotImplementedError, TypeError, ValueError) as error:
        cause = str(error).splitlines()[0]
        raise UsageError(f"peft cannot put this adapter on {type(model).__name__}: {cause}") from error
    # peft keeps the trained rows' first values in a buffer, which only undoing a merge reads.
    for module in adapted.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            if buffer.is_meta:
                setattr(module, name, torch.zeros_like(buffer, device="cpu"))
    return adapted


def _quantise(model: Any, heads: list[str], bits: int) -> dict[str, quantised.QuantisedLinear]:
    trained = [module for module in peft_adapter.wrappers(model).values() if not peft_adapter.is_lora(module)]
    inner = model.get_base_model()
    return quantised.replace_layers(model, bits, spared=[*trained, *map(inner.get_submodule, heads)])
