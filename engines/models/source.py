"""Model sources and handles. A backend first shards a handle's empty model, then loads the weights that it needs."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from engines.distributed.world import World
from engines.errors import UsageError
from engines.models import multimodal, quantised, rope_config, transformers_adapter
from engines.models.formats import FolderFormat, format_of, is_peft, named_tensors, unique_names
from engines.models.rnn_adapter import drop_weak_references
from engines.models.weight_files import WeightFiles

logger = logging.getLogger(__name__)

_IGNORED_CONFIG_KEYS = ("transformers_version", "dtype", "use_cache")


class ModelHandle(ABC):
    """A model's modules and initial weights, for the length of one run."""

    is_saved = True
    """If not, no frozen matrix needs its exact values, and a backend holds each in the run's precision."""

    def __init__(self, model: nn.Module, folder_format: FolderFormat, dtype: torch.dtype) -> None:
        self.model = model
        """Its parameters may be on the meta device until a backend loads them."""
        self.names = unique_names(model)
        self.format = folder_format
        self.dtype = dtype
        """The dtype of the final model."""

    @abstractmethod
    def tensors(self, world: World) -> Iterator[tuple[str, Tensor]]:
        """Yield the initial value of every tensor that needs one. All ranks get the same values."""

    @abstractmethod
    def release(self, trained: Mapping[str, Tensor] | None, folder: Path | None) -> Callable[[], nn.Module]:
        """End the run, and return a function that gives the trained model. `folder` holds it if the run finished."""

    def finished_earlier(self, folder: Path) -> Callable[[], nn.Module]:
        """Like `release`, when no training was needed since `folder` already holds the final model."""
        return self.release(dict(self.format.read(folder)) if self.wants_weights_back else None, folder)

    @property
    def wants_weights_back(self) -> bool:
        """Whether `release` needs the unsharded trained tensors."""
        return False

    def dtype_of(self, name: str) -> torch.dtype:
        """A parameter's dtype in the final model."""
        return self.dtype

    def new_parameters(self) -> dict[str, int]:
        """Return the parameters that are partly or entirely new, each with the number of its rows that are stored."""
        return {}

    def stand_in_for(self, reference: Mapping[str, Any]) -> None:
        """For a handle built from an fp32 checkpoint: give the final model its base's dtype, from `reference`."""
        self.dtype = getattr(torch, reference["dtype"])

    def weight_files(self) -> WeightFiles | None:
        """Return the files that the initial weights are read from, if there are any."""
        return None

    def context_extension(self) -> dict[str, Any] | None:
        """Return the config's RoPE and positions, if they are not those that are stored beside the weights."""
        return None

    def add_base_weights(self, folder: Path) -> None:  # noqa: B027 - most final models are complete
        """Add the unchanged weights that the final model's library needs in order to load the folder."""

    def identity(self) -> dict[str, Any]:
        """Return the values that a checkpoint must match to belong to this model."""
        trainable = [p for p in self.model.parameters() if p.requires_grad]
        inner = transformers_adapter.inner_model(self.model)
        config = inner.config.get_text_config().to_dict() if inner else {}
        return {
            "the model's class": type(self.model).__name__,
            "the model's parameter count": quantised.parameter_count(self.model),
            "the model's trainable parameter count": sum(p.numel() for p in trainable),
            **self.format.identity(),
            **(rope_config.identity(inner.config) if inner else {}),
            **{
                f"the model's {key}": value
                for key, value in config.items()
                if isinstance(value, int | float | str) and not key.startswith("_") and key not in _IGNORED_CONFIG_KEYS
            },
        }

    def unrecorded_identity(self, earlier: "EarlierRun") -> dict[str, Any]:
        """Return values of an earlier run's identity that its release did not record, and that may have changed."""
        return {}

    def reference(self) -> dict[str, Any]:
        """Describe where the initial weights came from, for a checkpoint's record."""
        return {"dtype": str(self.dtype).removeprefix("torch."), **self.format.reference()}


@dataclass(frozen=True)
class EarlierRun:
    """The run that is about to be resumed."""

    folder: Path
    """A checkpoint, or the folder of a finished run."""
    identity: Mapping[str, Any]


class ModelSource(ABC):
    """A model that is not loaded yet, so that no rank need ever hold all of it."""

    adapter_folder: Path | None = None
    """A saved adapter that belongs on top of the model that `handle` gives."""

    def relocated(self, find: Callable[[str], Path | None]) -> "ModelSource":
        """Return this source as read from the folder that `find` gives for its name, if it gives one."""
        return self

    @abstractmethod
    def handle(self, seed: int) -> ModelHandle:
        """Build the model without weights. `seed` decides the values of newly initialised tensors."""

    def continuing(self, earlier: EarlierRun) -> "ModelSource":
        """Return a source that builds the model as the resumed run did, even if this release would not."""
        return self


class BorrowedModule(ModelHandle):
    """The caller's own module. It is returned trained and unsharded, with its original dtypes and devices."""

    def __init__(self, model: nn.Module) -> None:
        if any(p.is_meta or hasattr(p, "ds_id") for p in model.parameters()):
            raise UsageError(
                "the model has no weights of its own: it is on the meta device, or was made under zero.Init. "
                "To train a model that no rank can hold, pass engines.Pretrained(name) in its place."
            )
        dtypes = [p.dtype for p in model.parameters() if p.is_floating_point()]
        super().__init__(model, _callers_format(model), dtypes[0] if dtypes else torch.float32)
        quantised.keep_trainable(model)
        tensors = named_tensors(model)
        self._modes = {module: module.training for module in model.modules()}
        self._requires_grad = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
        self._devices = {name: tensor.device for name, tensor in tensors.items()}
        self._originals = {name: tensors[name].detach().cpu().contiguous() for name in self.names}

    @property
    def wants_weights_back(self) -> bool:
        return True

    def dtype_of(self, name: str) -> torch.dtype:
        return self._originals[name].dtype

    def tensors(self, world: World) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in self._originals.items():
            # Each rank may have drawn its own random weights; rank 0's are the ones that count, as in DDP.
            world.broadcast(tensor)
            yield name, tensor

    def release(self, trained: Mapping[str, Tensor] | None, folder: Path | None) -> Callable[[], nn.Module]:
        for name, tensor in named_tensors(self.model).items():
            if name in self._originals:
                value = (trained or {}).get(name, self._originals[name])
                tensor.grad = None
                tensor.data = value.to(self._devices[name], self._originals[name].dtype)
            elif not isinstance(tensor, nn.Parameter):
                tensor.data = tensor.data.to(self._devices.get(name, tensor.device))
        for module, mode in self._modes.items():
            module.training = mode
        for parameter, requires_grad in self._requires_grad:
            parameter.requires_grad_(requires_grad)
        return lambda: self.model


def _callers_format(model: nn.Module) -> FolderFormat:
    if is_peft(model):
        # peft takes seconds to import, and only its users should wait for that.
        from engines.models.adapters.format import AdapterFormat

        return AdapterFormat.of_callers(model)
    has_adapters = any(type(module).__module__.startswith("peft.") for module in model.modules())
    if has_adapters or any(map(quantised.is_packed, model.parameters())):
        raise UsageError(
            "the model is quantised or has adapters, but is not a PeftModel, so it could not be saved. Make it with "
            "peft.get_peft_model(model, config) or PeftModel.from_pretrained(model, folder, is_trainable=True)."
        )
    return format_of(model)


@torch.no_grad()
def materialise(
    handle: ModelHandle,
    device: torch.device,
    dtype: torch.dtype | None = None,
    layers: dict[str, quantised.Quantised] | None = None,
) -> nn.Module:
    """Load the weights into a handle's model. `layers` are its quantised modules, by the names of their weights."""
    drop_weak_references(handle.model)
    tensors = named_tensors(handle.model)
    for name, value in handle.tensors(World(device)):
        if layers and name in layers:
            layers[name].take(value, device)
        elif isinstance(tensor := tensors[name], nn.Parameter):
            # Swapped in place so that tied weights stay tied, and copied so that the model does not depend on its
            # files.
            loaded = value.to(device, dtype or handle.dtype, copy=True)
            torch.utils.swap_tensors(tensor, nn.Parameter(loaded, tensor.requires_grad))
        else:
            tensor.copy_(value)
    for buffer in handle.model.buffers():
        buffer.data = buffer.data.to(device)
    return handle.model.eval()


def make_read_only(handle: ModelHandle) -> None:
    """For a model that is neither trained nor saved. In bf16 it then takes 2 bytes a weight, and not 6."""
    handle.model.requires_grad_(False)
    handle.is_saved = False


def freeze_towers(handle: ModelHandle) -> None:
    """Freeze a multimodal model's towers. Text gives them no gradient, yet they would decay and get optimizer state."""
    towers = multimodal.tower_parameters(handle.model)
    if count := sum(parameter.numel() for parameter in set(towers.values()) if parameter.requires_grad):
        logger.info("The data is text, so the %s parameters outside the language model are frozen.", f"{count:,}")
    for parameter in towers.values():
        parameter.requires_grad_(False)
    prefixes = tuple(f"{name}." for name in multimodal.tower_names(handle.model))
    buffers = [name for name, _ in handle.model.named_buffers() if name.startswith(prefixes)]
    handle.format.keep_unchanged([*towers, *buffers])


def freeze_embeddings(handle: ModelHandle) -> None:
    inner = transformers_adapter.inner_model(handle.model)
    if inner is None:
        name = type(handle.model).__name__
        raise UsageError(f"--freeze_embeddings is set, but {name} is not one of transformers' models.")
    if (embeddings := transformers_adapter.input_embeddings(inner)) is None:
        name = type(inner).__name__
        raise UsageError(f"--freeze_embeddings is set, but {name} does not say which layer embeds its tokens.")
    freeze(handle, embeddings.parameters(), "--freeze_embeddings")


def freeze(handle: ModelHandle, parameters: Iterable[Tensor], flag: str) -> None:
    """Freeze the parameters. Added tokens' embeddings are never frozen, since they would keep their initial values."""
    to_freeze = set(map(id, parameters))
    grown = {name for name, stored_rows in handle.new_parameters().items() if stored_rows}
    for name, parameter in handle.model.named_parameters():
        if id(parameter) in to_freeze and name in grown:
            raise UsageError(
                f"{flag} would leave the added tokens unlearned. Leave it out; or add --use_peft, which trains their "
                "rows alone."
            )
        if id(parameter) in to_freeze and "trainable_tokens_delta" not in name:
            parameter.requires_grad_(False)


def enable_activation_checkpointing(model: Any) -> None:
    inner = transformers_adapter.inner_model(model)
    try:
        if inner is not None:
            transformers_adapter.enable_activation_checkpointing(inner)
        else:
            model.set_grad_checkpointing(True)
    except (AssertionError, AttributeError, ValueError) as error:
        name = type(inner or model).__name__
        raise UsageError(f"--gradient_checkpointing is set, but {name} does not offer it.") from error
