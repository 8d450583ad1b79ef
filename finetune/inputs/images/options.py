"""The flags that name the pictures, and say how they are varied in training."""

import dataclasses
from dataclasses import dataclass

from engines.errors import UsageError
from engines.options import check_options, option, options_of
from finetune.inputs.labels.options import ClassifyDataOptions
from finetune.inputs.options import ReadingOptions

_DATA = "data"
_AUGMENTATION = "augmentation"
_TABLE_FLAGS = {field.name for field in options_of(ClassifyDataOptions)}


@dataclass(frozen=True, kw_only=True)
class ImageDataOptions(ReadingOptions):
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
        (), "The same, to evaluate on during training.", group=_DATA, aliases=("validation_dir",)
    )
    test_file: tuple[str, ...] = option((), "The same, to score once, at the end.", group=_DATA, aliases=("test_dir",))
    validation_split_percentage: float | None = option(
        None, "Hold out this percentage of each class for validation.", group=_DATA, above=0, below=100
    )
    max_train_samples: int | None = option(
        None, "Train on the first N pictures only; class folders give one each in turn.", group=_DATA, at_least=1
    )
    max_eval_samples: int | None = option(None, "Evaluate on the first N pictures only.", group=_DATA, at_least=1)
    skip_bad_rows: bool = option(False, "Leave out and count the pictures that cannot be used.", group=_DATA)
    preprocessing_num_workers: int | None = option(
        None, "The processes that check the pictures. Default: one for each core, up to 16.", group=_DATA, at_least=1
    )
    image_column: str | None = option(
        None, "The column of a table that holds the pictures' paths.", group=_DATA, aliases=("image_column_name",)
    )
    label_column: str | None = option(
        None, "The column of a table that holds the labels.", group=_DATA, aliases=("label_column_name",)
    )
    class_file: str | None = option(
        None, "The classes' names in order, one a line or a JSON list. Default: class.txt by a list file.", group=_DATA
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.for_tables()

    def for_tables(self) -> ClassifyDataOptions:
        """A list file is a table of labels, and is read by the rules of the text classifier's."""
        shared = {name: value for name, value in dataclasses.asdict(self).items() if name in _TABLE_FLAGS}
        shared.update(data_dir=None, label_column=self.label_column or ())
        return ClassifyDataOptions(**shared, problem_type="single_label_classification")


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    augment: bool = option(
        True,
        "Vary the training pictures at random. If false, they are prepared as for evaluation.",
        group=_AUGMENTATION,
    )
    min_crop_area: float = option(
        0.5, "The least share of a picture's area that its random crop covers.", group=_AUGMENTATION, above=0
    )
    flip_probability: float = option(0.5, "The chance of mirroring left to right.", group=_AUGMENTATION, at_least=0)
    color_jitter: float = option(
        0.0, "How far brightness, contrast and saturation vary; 0.4 is usual.", group=_AUGMENTATION, at_least=0
    )
    auto_augment: str | None = option(
        None, "A policy in timm's notation, such as rand-m9-mstd0.5-inc1.", group=_AUGMENTATION
    )
    erase_probability: float = option(
        0.0, "The chance of covering a random rectangle with noise.", group=_AUGMENTATION, at_least=0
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
