"""A model source that is frozen, perhaps quantised, and given a new or a saved adapter."""

import copy
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor, nn

from engines.distributed.world import World
from engines.errors import UsageError
from engines.models import quantised
from engines.models.adapters import base_weights, injection, peft_adapter, targets
from engines.models.adapters.folder import (
    ASKED_TARGETS,
    CONTEXT_EXTENSION,
    FOUR_BIT_FORMAT,
    QUANTISED_EXPERTS,
    AdapterRecords,
)
from engines.models.adapters.format import AdapterFormat
from engines.models.adapters.lora import Lora
from engines.models.adapters.new_head import adapter_for
from engines.models.adapters.saved import SavedAdapter, is_plain_lora
from engines.models.formats import named_tensors
from engines.models.quantised_linear import FourBitFormat, QuantisedLinear
from engines.models.source import EarlierRun, ModelHandle, ModelSource, materialise
from engines.system.seeds import derive

logger = logging.getLogger(__name__)

_CPU = torch.device("cpu")
_QLORA = FourBitFormat()


@dataclass(frozen=True)
class Adapted(ModelSource):
    """A source with an adapter. If `source` names a saved one, that trains on, by default quantised as before."""

    source: ModelSource
    lora: Lora | None = None
    bits: int | None = None
    resumed: AdapterRecords | None = None
    four_bit: Mapping[str, Any] = field(default_factory=dict)
    """The fields of `FourBitFormat` that are asked for."""

    def continuing(self, earlier: EarlierRun) -> "Adapted":
        return replace(self, source=self.source.continuing(earlier), resumed=AdapterRecords.read(earlier.folder))

    def handle(self, seed: int) -> "AdaptedHandle":
        base = self.source.handle(seed)
        if self.source.adapter_folder is None:
            return self._with_new_adapter(base, seed)
        saved = adapter_for(self.source.adapter_folder, base)
        if saved.depends_on_position:
            raise UsageError(
                f"{saved.path} adds virtual tokens, or waits for certain ones, and that would not line up with the "
                "examples and labels of a micro-batch here. `finetune generate` runs it; train it with peft."
            )
        if self.lora is not None:
            saved.warn_of_frozen_rows(self.lora.rows_for(base))
        bits = self.bits or saved.bits
        skips_experts = (self.resumed or saved.folder).skips_experts(bits)
        four_bit = self._format(saved.folder.four_bit)
        return AdaptedHandle.with_saved(base, saved, bits, skips_experts=skips_experts, four_bit=four_bit)

    def _format(self, saved: Mapping[str, Any]) -> FourBitFormat | None:
        """None for a run that began on a release with only QLoRA's format, which its later checkpoints keep too."""
        asked = FourBitFormat(**{**saved, **self.four_bit})
        if self.resumed is None or self.resumed.bits != 4 or self.resumed.four_bit:
            return asked
        if asked != _QLORA:
            logger.warning("The run began in NF4 with double quantisation, and goes on in that format.")
        return None

    def _with_new_adapter(self, base: ModelHandle, seed: int) -> "AdaptedHandle":
        assert self.lora is not None
        asked = self.lora.target_modules
        model = injection.with_adapter(copy.deepcopy(base.model), self.lora.config_for(base, self.resumed))
        if self.resumed is None:
            targets.warn_of_frozen_experts(base.model, injection.adapted_base_parameters(model), asked)
        skips_experts = self.resumed is not None and self.resumed.skips_experts(self.bits)
        record = {ASKED_TARGETS: sorted(asked)}
        handle = AdaptedHandle(
            base, model, seed, self.bits, record=record, skips_experts=skips_experts, four_bit=self._format({})
        )
        if CONTEXT_EXTENSION in handle.format.reference():
            logger.info(
                "peft does not read an adapter's RoPE, so other tools need it merged: finetune export RUN --merge."
            )
        return handle


class AdaptedHandle(ModelHandle):
    model: Any
    format: AdapterFormat

    def __init__(
        self,
        base: ModelHandle,
        model: Any,
        seed: int,
        bits: int | None,
        *,
        skips_experts: bool,
        four_bit: FourBitFormat | None = None,
        record: Mapping[str, Any] | None = None,
        saved: SavedAdapter | None = None,
    ) -> None:
        """`model` is a copy of the base model with an adapter. If it has weights already, they are not read again."""
        self.base = base
        self._seed, self._bits, self._four_bit = seed, bits, four_bit or _QLORA
        supplied = saved.tensors_for(model) if saved else {}
        unsaved = saved.unsaved_tensors(base, supplied) if saved else []
        tensors = named_tensors(model)
        has_weights = not any(parameter.is_meta for parameter in model.parameters())
        self._own = {name: tensor.detach() for name, tensor in tensors.items()} if has_weights else None
        self._quantised = injection.quantise(model, bits, supplied, skips_experts=skips_experts) if bits else {}
        record = base.reference() | {"bits": bits, **(record or {})}
        if bits == 4 and four_bit is not None:
            quantised.set_format(model, four_bit)
            record[FOUR_BIT_FORMAT] = four_bit._asdict()
        if any(isinstance(layer, quantised.QuantisedStack) for layer in self._quantised.values()):
            record[QUANTISED_EXPERTS] = True
        if extension := base.context_extension():
            record[CONTEXT_EXTENSION] = extension
        made = [name for name in tensors if _origin(name) in unsaved and not peft_adapter.is_replaced(name)]
        super().__init__(model, AdapterFormat(model, base.format, record, [*supplied, *made]), base.dtype)
        name_of = {id(tensors[name]): name for name in self.names}
        self._shapes = {name: tensors[name].shape for name in self.names}
        self._supplied = {
            name_of[id(tensors[name])]: value for name, value in supplied.items() if id(tensors[name]) in name_of
        }
        if saved is not None:
            needed = map(id, peft_adapter.stored_tensors(model, save_embedding_layers=False).values())
            missing = [name_of[key] for key in needed if name_of[key] not in self._supplied]
            saved.check_complete([name for name in missing if not peft_adapter.is_replaced(name)], supplied)

    @classmethod
    def with_saved(
        cls,
        base: ModelHandle,
        saved: SavedAdapter,
        bits: int | None = None,
        *,
        skips_experts: bool = False,
        four_bit: FourBitFormat | None = None,
    ) -> "AdaptedHandle":
        saved.check_base(base)
        if saved.config.is_prompt_learning:
            raise UsageError(
                f"{saved.path} holds virtual tokens, which cannot be merged into weights. Export it as is."
            )
        if is_plain_lora(saved.config):
            model = copy.deepcopy(base.model)
        else:
            logger.info("%s is not plain LoRA, so each rank loads its full base model for peft to set up.", saved.path)
            model = _loaded_copy(base, _CPU)
        adapted = injection.with_adapter(model.train(), saved.config)
        return cls(base, adapted, 0, bits, skips_experts=skips_experts, four_bit=four_bit, saved=saved)

    def dtype_of(self, name: str) -> torch.dtype:
        """PEFT keeps an adapter in fp32, whatever the base model is in."""
        return torch.float32

    def identity(self) -> dict[str, Any]:
        bits: int | str | None = self._bits
        if bits == 4 and self._four_bit != _QLORA:
            bits = f"4 ({self._four_bit.quant_type}, {'double' if self._four_bit.double_quant else 'single'})"
        return self.base.identity() | super().identity() | {"the frozen weights' bits": bits}

    def unrecorded_identity(self, earlier: EarlierRun) -> dict[str, Any]:
        return self.base.unrecorded_identity(earlier)

    def tensors(self, world: World) -> Iterator[tuple[str, Tensor]]:
        yield from self._supplied.items()
        wanted = [name for name in (*self._quantised, *self.names) if name not in self._supplied]
        values = self._from_base(wanted, world) if self._own is None else ((name, self._own[name]) for name in wanted)
        for name, value in values:
            if name in self._quantised:
                self._quantised[name].take(value, world.device)
            else:
                yield name, value

    def add_base_weights(self, folder: Path) -> None:
        base_weights.add_to(folder, self.base, self.model.active_peft_config)

    def release(self, trained: Mapping[str, Tensor] | None, folder: Path | None) -> Callable[[], nn.Module]:
        def load() -> nn.Module:
            assert folder is not None
            # Unquantised, as PEFT would load it, so that all of PEFT's methods work on it.
            return materialise(self.with_saved(self.base, SavedAdapter(folder)), _CPU)

        return load

    def _from_base(self, names: list[str], world: World) -> Iterator[tuple[str, Tensor]]:
        originals = named_tensors(self.base.model)
        stored_as = {id(originals[name]): name for name in self.base.names}
        made_from = defaultdict(list)
        for name in names:
            if (origin := _origin(name)) is None:
                yield name, self._drawn(name)
            else:
                made_from[stored_as[id(originals[origin])]].append(name)
        for origin, tensor in self.base.tensors(world):
            yield from ((name, self._derived(name, tensor, world.device)) for name in made_from[origin])

    def _drawn(self, name: str) -> Tensor:
        """Initialise a tensor from peft's distributions, but from only the seed and the tensor's name."""
        values = torch.zeros(self._shapes[name])
        _, role = peft_adapter.added_tensor(name) or ("", "")
        generator = torch.Generator().manual_seed(derive(self._seed, "weights", name))
        if role == "lora_A":
            bound = 1 / math.sqrt(values[0].numel())
            return values.uniform_(-bound, bound, generator=generator)
        return values.normal_(generator=generator) if role == "lora_embedding_B" else values

    def _derived(self, name: str, original: Tensor, device: torch.device) -> Tensor:
        """Return the initial value with which the adapted model computes the same as the base model."""
        if (added := peft_adapter.added_tensor(name)) is None:
            return original
        layer = self.model.get_submodule(added[0])
        if added[1] == "trainable_tokens_delta":
            return original[peft_adapter.token_ids(layer)]
        frozen = layer.get_base_layer()
        is_quantised_here = isinstance(frozen, QuantisedLinear) and not frozen.is_on_other_stage
        weight = (frozen.rounded(original, device) if is_quantised_here else original).float()
        rows = weight.T if peft_adapter.has_outputs_in_columns(layer) else weight
        return rows.flatten(1).norm(dim=1).view(self._shapes[name])


def load_adapted(source: ModelSource, device: torch.device, dtype: torch.dtype | None, bits: int | None) -> nn.Module:
    """Load a saved adapter on its base model, for inference."""
    assert source.adapter_folder is not None
    saved = SavedAdapter(source.adapter_folder)
    if not saved.depends_on_position:
        return materialise(Adapted(source, bits=bits).handle(seed=0), device, dtype)
    if bits:
        raise UsageError(f"--load_in_{bits}bit cannot be used with the kind of adapter in {saved.path}. Leave it out.")
    model = materialise(source.handle(seed=0), device, dtype)
    return PeftModel.from_pretrained(model, saved.path, torch_device=str(device)).eval()


def _loaded_copy(base: ModelHandle, device: torch.device) -> nn.Module:
    handle = copy.copy(base)
    handle.model = copy.deepcopy(base.model)
    return materialise(handle, device)


def _origin(name: str) -> str | None:
    """Return the name of the base model's tensor that this one is initialised from, or None if it is random."""
    if (added := peft_adapter.added_tensor(name)) is None:
        return peft_adapter.base_name(name)
    layer, role = added
    is_derived = role in ("lora_magnitude_vector", "trainable_tokens_delta")
    return f"{peft_adapter.base_name(layer)}.weight" if is_derived else None
