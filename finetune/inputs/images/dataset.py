"""From checked pictures to tensors, by the model's own preprocessing."""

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
    """A map-style data set of (tensor, class). The engine seeds the augmentation by epoch and example."""

    def __init__(
        self,
        pictures: ImageSet,
        class_names: Sequence[str],
        preprocessing: Preprocessing,
        augmentation: Augmentation | None = None,
    ) -> None:
        channels = preprocessing["input_size"][0]
        if channels not in _MODES:
            raise UsageError(f"the model takes pictures of {channels} channels, and only grey and RGB can be read.")
        if augmentation is not None and not augmentation.augment:
            augmentation = None
        self.classes = tuple(class_names)
        self._pictures = pictures
        self._mode = _MODES[channels]
        self._transform = _transform(preprocessing, augmentation)
        recipe = [class_names, dict(preprocessing), augmentation and dataclasses.asdict(augmentation)]
        self.fingerprint = digest([pictures.contents, pictures.targets, json.dumps(recipe, sort_keys=True)])
        """It follows the files' content, not their paths, so a run resumes after its pictures have moved."""

    def __len__(self) -> int:
        return len(self._pictures.paths)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        path = self._pictures.paths[index]
        try:
            picture = open_image(path)
        except BadImage as fault:
            raise TrainingFailed(f"{path} was sound when the run began, but now it {fault}.") from fault
        return self._transform(picture.convert(self._mode)), int(self._pictures.targets[index])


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
