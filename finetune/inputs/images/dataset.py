"""From checked images to tensors, by the model's own preprocessing."""

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from PIL import Image
from timm.data import create_transform
from torch import Tensor

from engines.data.dataset import digest
from engines.errors import TrainingFailed, UsageError
from finetune.inputs.images.corpus import ImageSet
from finetune.inputs.images.decoding import BadImage, open_image
from finetune.inputs.images.options import Augmentation

Preprocessing = Mapping[str, Any]
"""timm's data config: `input_size`, `mean`, `std`, `interpolation`, `crop_pct` and `crop_mode`."""

_MODES = {1: "L", 3: "RGB"}


class ImageDataset:
    """A map-style dataset of (tensor, class). The engine seeds the augmentation by epoch and example."""

    def __init__(
        self,
        images: ImageSet,
        class_names: Sequence[str],
        preprocessing: Preprocessing,
        augmentation: Augmentation | None = None,
    ) -> None:
        channels = preprocessing["input_size"][0]
        if channels not in _MODES:
            raise UsageError(f"the model takes images of {channels} channels, and only grey and RGB can be read.")
        if augmentation is not None and not augmentation.augment:
            augmentation = None
        self.classes = tuple(class_names)
        self._images = images
        self._mode = _MODES[channels]
        self._transform = _transform(preprocessing, augmentation)
        settings = [class_names, dict(preprocessing), dataclasses.asdict(augmentation) if augmentation else None]
        self.fingerprint = digest([images.contents, images.targets, json.dumps(settings, sort_keys=True)])
        """It follows the files' content, not their paths, so a run resumes after its images have moved."""

    def __len__(self) -> int:
        return len(self._images.paths)

    @property
    def class_counts(self) -> dict[str, int]:
        return self._images.class_counts(self.classes)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        path = self._images.paths[index]
        try:
            image = open_image(path)
        except BadImage as error:
            raise TrainingFailed(f"{path} was valid when the run began, but now it {error}.") from error
        return self._transform(image.convert(self._mode)), int(self._images.targets[index])


def _transform(preprocessing: Preprocessing, augmentation: Augmentation | None) -> Callable[[Image.Image], Tensor]:
    if augmentation is None:
        return create_transform(**preprocessing)
    try:
        return create_transform(
            **preprocessing,
            is_training=True,
            scale=(augmentation.min_crop_area, 1.0),
            hflip=augmentation.flip_probability,
            color_jitter=augmentation.color_jitter or None,
            auto_augment=augmentation.auto_augment,
            re_prob=augmentation.erase_probability,
            re_mode="pixel",
        )
    except (AssertionError, ValueError) as error:
        raise UsageError(
            f"--auto_augment {augmentation.auto_augment} is not a policy that timm knows. "
            "Examples are rand-m9-mstd0.5-inc1, augmix-m5, original and v0."
        ) from error
