"""The flags that name the images, and set their augmentation."""

import dataclasses
from dataclasses import dataclass

from engines.errors import UsageError
from engines.options import check_options, option, options_of
from finetune.inputs.labels.options import ClassifyDataOptions
from finetune.inputs.options import MixtureOptions

_DATA = "data"
_AUGMENTATION = "augmentation"
_TABLE_FLAGS = {field.name for field in options_of(ClassifyDataOptions)}


@dataclass(frozen=True, kw_only=True)
class ImageDataOptions(MixtureOptions):
    data_dir: str | None = option(
        None,
        "A folder of class folders, or one that holds train, validation and test as such folders or as list files. "
        "Paths in list files are relative to it, if it is given.",
        group=_DATA,
    )
    train_file: tuple[str, ...] = option(
        (), "The training data: list files, or folders of class folders.", group=_DATA, aliases=("train_dir",)
    )
    validation_file: tuple[str, ...] = option(
        (), "The data to evaluate on during training, in the same forms.", group=_DATA, aliases=("validation_dir",)
    )
    test_file: tuple[str, ...] = option(
        (), "The data to evaluate on once, after training.", group=_DATA, aliases=("test_dir",)
    )
    validation_split_percentage: float | None = option(
        None, "Hold out this percentage of each class for validation.", group=_DATA, above=0, below=100
    )
    max_train_samples: int | None = option(
        None, "Train on the first N images only, taken from each class folder in turn.", group=_DATA, at_least=1
    )
    max_eval_samples: int | None = option(None, "Evaluate on the first N images only.", group=_DATA, at_least=1)
    skip_bad_rows: bool = option(
        False, "Skip and count the images that cannot be used, instead of stopping.", group=_DATA
    )
    preprocessing_num_workers: int | None = option(
        None,
        "The number of processes that check the images. Default: one for each core, up to 16.",
        group=_DATA,
        at_least=1,
    )
    image_column: str | None = option(
        None, "The column of a table that holds the images' paths.", group=_DATA, aliases=("image_column_name",)
    )
    label_column: str | None = option(
        None, "The column of a table that holds the labels.", group=_DATA, aliases=("label_column_name",)
    )
    class_file: str | None = option(
        None,
        "A file of class names in order, one per line or as a JSON list. Default: class.txt beside a list file.",
        group=_DATA,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.for_tables()

    def for_tables(self) -> ClassifyDataOptions:
        """A list file is a table of labels, and is read by the rules of the text classifier's."""
        shared = {name: value for name, value in dataclasses.asdict(self).items() if name in _TABLE_FLAGS}
        shared.update(data_dir=None, datasets=(), label_column=self.label_column or ())
        return ClassifyDataOptions(**shared, problem_type="single_label_classification")


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    augment: bool = option(
        True,
        "Apply random augmentation to training images. If false, they are preprocessed as for evaluation.",
        group=_AUGMENTATION,
    )
    min_crop_area: float = option(
        0.5, "The minimum fraction of an image's area in a random crop.", group=_AUGMENTATION, above=0
    )
    flip_probability: float = option(0.5, "The probability of a horizontal flip.", group=_AUGMENTATION, at_least=0)
    color_jitter: float = option(
        0.0, "The jitter of brightness, contrast and saturation. 0.4 is usual.", group=_AUGMENTATION, at_least=0
    )
    auto_augment: str | None = option(
        None, "An auto-augment policy in timm's notation, such as rand-m9-mstd0.5-inc1.", group=_AUGMENTATION
    )
    erase_probability: float = option(
        0.0, "The probability of random erasing, which fills a rectangle with noise.", group=_AUGMENTATION, at_least=0
    )

    def __post_init__(self) -> None:
        check_options(self)
        for name in ("min_crop_area", "flip_probability", "erase_probability"):
            if getattr(self, name) > 1:
                raise UsageError(f"--{name} must be at most 1, not {getattr(self, name)}.")
        changed = [f.name for f in options_of(self) if f.name != "augment" and getattr(self, f.name) != f.default]
        if changed and not self.augment:
            raise UsageError(f"--{changed[0]} is set, but --augment is false. Leave one out.")
        if self.auto_augment and self.color_jitter:
            raise UsageError(
                "--auto_augment varies the colours itself, so timm would ignore --color_jitter. Leave one out."
            )
