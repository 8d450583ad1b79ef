"""A timm model as the flags name it, ready for an engine to load."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import timm
import torch
from timm.data import ImageNetInfo, infer_imagenet_subset, resolve_input_data_config
from torch import Tensor, nn

from engines.distributed.world import World
from engines.errors import UsageError
from engines.models.adapters.folder import AdapterFolder
from engines.models.formats import FolderFormat
from engines.models.heads import head_modules
from engines.models.source import ModelHandle, ModelSource
from engines.system.seeds import derive
from finetune.modeling import channels_last, timm_adapter
from finetune.modeling.options import CONFIG_RECORD
from finetune.modeling.timm_location import TimmLocation


@dataclass(frozen=True, kw_only=True)
class ImageModel(ModelSource):
    """Names a timm model without loading it. `dataclasses.replace` gives one for other classes or another size."""

    base: TimmLocation
    class_names: tuple[str, ...]
    """The base's own head is kept only if it is for the same classes, in the same order."""
    first_class_number: int | None = None
    """The number that stood for the first class in training, if the classes had numbers."""
    image_size: int | None = None
    head_only: bool = False
    freeze_batch_norm: bool = False
    channels_last: bool = False
    adapter_folder: Path | None = None

    @classmethod
    def named(cls, name: str, *, revision: str | None = None, cache_dir: str | None = None) -> "ImageModel":
        """Return the stored model. `name` is a timm name, a hub name, or a folder, which may hold an adapter."""
        location = TimmLocation.of(name, revision, cache_dir)
        adapter, classes = AdapterFolder.at(location.name), _class_names(location.stored)
        first = location.folder_config().get(CONFIG_RECORD, {}).get("first_class_number")
        model = cls(base=location, class_names=classes, first_class_number=first)
        if adapter is None:
            return model
        base = TimmLocation.of(adapter.base_name, adapter.base_revision, cache_dir)
        size, base_size = (tuple(each.stored.pretrained_cfg["input_size"]) for each in (location, base))
        image_size = None if size == base_size else size[-1]
        return replace(model, base=base, image_size=image_size, adapter_folder=adapter.path)

    @cached_property
    def preprocessing(self) -> dict[str, Any]:
        """The model's own image preprocessing, as keywords of timm's `create_transform`."""
        return resolve_input_data_config(self.skeleton, {"img_size": self.image_size})

    @cached_property
    def skeleton(self) -> Any:
        """The model with no weights. Copy it before changing it."""
        return self.base.skeleton(num_classes=len(self.class_names), **self._size_argument())

    @property
    def keeps_head(self) -> bool:
        return self.class_names == _class_names(self.base.stored)

    def handle(self, seed: int) -> "TimmHandle":
        return TimmHandle(self, seed)

    def size_error(self) -> str | None:
        """Run an image of this size through the model on the meta device. Return the error, if it fails."""
        model, image = copy.deepcopy(self.skeleton).to("meta"), torch.empty(1, *self.preprocessing["input_size"])
        try:
            with torch.no_grad():
                model.eval()(image.to("meta"))
        except (AssertionError, RuntimeError) as error:
            return str(error).partition("\n")[0].rstrip(".")
        return None

    def head_names(self) -> set[str]:
        """The classifier's tensors, and any others whose shape depends on the classes, such as an auxiliary head's."""
        heads = tuple(f"{name}." for name in head_modules(self.skeleton))
        wider = self.base.skeleton(num_classes=len(self.class_names) + 1, **self._size_argument()).state_dict()
        tensors = self.skeleton.state_dict()
        return {name for name in tensors if name.startswith(heads) or tensors[name].shape != wider[name].shape}

    def new_names(self) -> set[str]:
        """The tensors that the base does not supply."""
        if self.keeps_head:
            return set()
        return self.head_names() | (self.skeleton.state_dict().keys() - self.base.stored.state_dict().keys())

    def weights(self, seed: int) -> dict[str, Tensor]:
        """Load all the weights by timm, which renames other libraries' tensors and resamples position embeddings."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive(seed, "weights", "head"))
            new = self._initialised(names) if (names := self.new_names()) else {}
            # With the stored head, timm loads strictly. With another head, it would ignore missing tensors.
            return self.base.create(pretrained=True, **self._size_argument()).state_dict() | new

    def _initialised(self, names: set[str]) -> dict[str, Tensor]:
        model = self.base.create(pretrained=False, num_classes=len(self.class_names), **self._size_argument())
        for name in head_modules(model):
            # EfficientNet's own initialisation scales by the number of classes, and with few it gives huge logits.
            if isinstance(head := model.get_submodule(name), nn.Linear):
                head.reset_parameters()
        return {name: tensor for name, tensor in model.state_dict().items() if name in names}

    def _size_argument(self) -> dict[str, int]:
        """Only a model with a fixed grid of patches is built for a size; the others take no such argument."""
        is_fixed = self.base.stored.pretrained_cfg.get("fixed_input_size")
        return {"img_size": self.image_size} if self.image_size and is_fixed else {}


class TimmFormat(FolderFormat):
    """What `timm.create_model("local-dir:...")` reads: config.json, and all the weights in one file."""

    may_shard = False

    def __init__(self, model: nn.Module, source: ImageModel) -> None:
        super().__init__(model)
        # timm loads strictly, so a tensor that has two names is stored under both.
        self._aliases = _aliases(model, self.names)
        self._source = source

    def to_stored(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return dict(tensors) | {
            alias: tensors[name].clone() for alias, name in self._aliases.items() if name in tensors
        }

    def write_files(self, folder: Path, dtype: torch.dtype) -> None:
        source, model = self._source, copy.deepcopy(self._source.skeleton)
        if not source.keeps_head:
            model.pretrained_cfg.pop("label_descriptions", None)
        entries = {
            "label_names": list(source.class_names),
            CONFIG_RECORD: {"first_class_number": source.first_class_number},
        }
        timm_adapter.write_config(model, folder, entries, source.preprocessing)


class TimmHandle(ModelHandle):
    def __init__(self, source: ImageModel, seed: int) -> None:
        self._source, self._seed = source, seed
        model = copy.deepcopy(source.skeleton)
        head = source.head_names() if source.head_only or source.freeze_batch_norm else set()
        for name, parameter in model.named_parameters():
            if source.head_only and name not in head:
                parameter.requires_grad_(False)
        for name, _ in model.named_buffers():
            if source.freeze_batch_norm and name.endswith(".running_var") and name not in head:
                model.get_submodule(name.removesuffix(".running_var")).register_forward_pre_hook(_use_stored_statistics)
        if source.channels_last:
            channels_last.convert_images(model)
        super().__init__(model, TimmFormat(model, source), torch.float32)

    def new_parameters(self) -> dict[str, int]:
        new = self._source.new_names()
        return {name: 0 for name, _ in self.model.named_parameters() if name in new}

    def identity(self) -> dict[str, Any]:
        source = self._source
        # Checkpoints store these keys, so their wording must not change.
        return super().identity() | {
            "the base model's weights": source.base.fingerprint(),
            "the pictures' size": list(source.preprocessing["input_size"]),
            "freeze_batch_norm": source.freeze_batch_norm,
        }

    def reference(self) -> dict[str, Any]:
        base = self._source.base
        return super().reference() | {
            "name_or_path": base.name,
            "revision": base.commit(),
            "fingerprint": base.fingerprint(),
        }

    def tensors(self, world: World) -> Iterator[tuple[str, Tensor]]:
        weights = self._source.weights(self._seed)
        for name in self.names:
            yield name, weights.pop(name)

    def release(self, trained: Mapping[str, Tensor] | None, folder: Path | None) -> Callable[[], nn.Module]:
        return lambda: timm.create_model(f"local-dir:{folder}", pretrained=True).eval()


def is_image_model(name: str) -> bool:
    """Whether a name is that of a timm model, or of adapters for one."""
    try:
        ImageModel.named(name)
    except UsageError:
        return False
    return True


def _class_names(model: Any) -> tuple[str, ...]:
    """Return the config's label names, stored as a list or by number; or ImageNet's synsets, which timm omits."""
    names = model.pretrained_cfg.get("label_names")
    if isinstance(names, dict):
        return tuple(str(names.get(str(number), number)) for number in range(model.num_classes))
    if not names and (subset := infer_imagenet_subset(model)):
        names = ImageNetInfo(subset).label_names()
    return tuple(map(str, names if names and len(names) == model.num_classes else range(model.num_classes)))


def _aliases(model: nn.Module, names: Sequence[str]) -> dict[str, str]:
    tensors = model.state_dict(keep_vars=True)
    by_tensor = {id(tensors[name]): name for name in names}
    return {alias: by_tensor[id(tensor)] for alias, tensor in tensors.items() if by_tensor[id(tensor)] != alias}


def _use_stored_statistics(module: nn.Module, inputs: Any) -> None:
    """A hook, because the loop calls `train()` on the whole model before every step."""
    module.training = False
