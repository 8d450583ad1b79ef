"""The splits that the classify flags name: the user's own, or a GLUE task's."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

from engines.errors import UsageError
from finetune.inputs.labels.glue import HUB_NAME, GlueTask
from finetune.inputs.labels.options import ClassifyDataOptions
from finetune.inputs.options import SplitName
from finetune.inputs.readers import FileSplit, Split, open_split


@dataclass(frozen=True)
class Sources:
    """A lone validation set is called "validation"; MNLI's are "matched" and "mismatched"."""

    train: Split | None
    validation: dict[str, Split]
    test: Split | None

    @property
    def defining(self) -> Split:
        """The split that decides the columns and classes: the training data, unless the run only evaluates."""
        for split in (self.train, *self.validation.values(), self.test):
            if split is not None:
                return split
        raise UsageError("no data is named. Pass --train_file, --dataset_name or --task_name.")


def open_sources(
    options: ClassifyDataOptions, cache_dir: str | None, splits: Collection[SplitName] = get_args(SplitName)
) -> Sources:
    task = options.task
    if task is not None and options.data_dir:
        return _glue_folder(task, options, Path(options.data_dir).expanduser(), splits)
    if task is not None and (
        options.dataset_name or not (options.train_file or options.validation_file or options.test_file)
    ):
        options = replace(
            options,
            dataset_name=options.dataset_name or (HUB_NAME,),
            dataset_config_name=options.dataset_config_name or options.task_name,
        )
    wanted = {"validation": options}
    if task is not None and task.validation_sets and options.dataset_name and not _chooses_validation(options):
        wanted = {
            name: replace(options, dataset_validation_split=f"validation_{name}") for name in task.validation_sets
        }

    def opened(flags: ClassifyDataOptions, name: SplitName) -> Split | None:
        return open_split(flags, name, cache_dir=cache_dir) if name in splits else None

    validation = {name: opened(each, "validation") for name, each in wanted.items()}
    return Sources(
        opened(options, "train"),
        {name: split for name, split in validation.items() if split is not None},
        opened(options, "test"),
    )


def _glue_folder(task: GlueTask, options: ClassifyDataOptions, folder: Path, splits: Collection[SplitName]) -> Sources:
    """test.tsv is left alone: its labels are not public."""
    if (folder / task.folder).is_dir():
        folder /= task.folder
    as_published = replace(options, quoted_cells=bool(options.quoted_cells))

    def published(name: str) -> Split:
        if not (folder / name).is_file():
            raise UsageError(f"--data_dir {options.data_dir}: there is no {folder / name}, which {task.folder} needs.")
        return FileSplit((folder / name,), as_published)

    if "validation" not in splits:
        validation = {}
    elif own := open_split(options, "validation"):
        validation = {"validation": own}
    elif _chooses_validation(options):
        validation = {}
    else:
        files = {name: f"dev_{name}.tsv" for name in task.validation_sets} or {"validation": "dev.tsv"}
        validation = {name: published(file) for name, file in files.items()}
    train = (open_split(options, "train") or published("train.tsv")) if "train" in splits else None
    return Sources(train, validation, open_split(options, "test") if "test" in splits else None)


def _chooses_validation(options: ClassifyDataOptions) -> bool:
    return bool(options.validation_file or options.dataset_validation_split or options.validation_split_percentage)
