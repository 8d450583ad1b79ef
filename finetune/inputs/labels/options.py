"""The flags that say which of a table's columns are texts and labels, and what the labels mean."""

from dataclasses import dataclass

from engines.errors import UsageError
from engines.objectives.classification.problem_types import ProblemType
from engines.options import option
from finetune.inputs.labels.glue import TASKS, GlueTask
from finetune.inputs.options import DataOptions

_GROUP = "texts and labels"


@dataclass(frozen=True, kw_only=True)
class ClassifyDataOptions(DataOptions):
    task_name: str | None = option(None, f"A GLUE task: {', '.join(TASKS)}.", group=_GROUP)
    data_dir: str | None = option(
        None, "The folder of that task's TSV files. Default: download it from the Hub.", group=_GROUP
    )
    text_columns: tuple[str, ...] = option(
        (),
        "The column of text, or two columns for a pair. title+body joins columns into one text, as does naming three "
        "or more.",
        group=_GROUP,
        aliases=("text_column_names",),
    )
    label_column: tuple[str, ...] = option(
        (),
        "The column of labels. For multi-label data, it may also be one column of 0 and 1 for each label.",
        group=_GROUP,
        aliases=("label_column_name",),
    )
    problem_type: ProblemType | None = option(None, "What to predict. Default: inferred from the labels.", group=_GROUP)
    class_file: str | None = option(
        None,
        "A file of class names in order, one per line or as a JSON list. Default: class.txt beside the data.",
        group=_GROUP,
    )
    label_delimiter: str | None = option(
        None, "The separator between several labels in one cell, as in a|b.", group=_GROUP
    )
    decimal_comma: bool | None = option(
        None,
        "Whether a comma is the decimal mark, so that 1,250 is 1.25. Default: inferred from the labels.",
        group=_GROUP,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_task()
        if self.label_delimiter == "":
            raise UsageError("--label_delimiter cannot be empty.")
        if self.label_delimiter or len(self.label_column) > 1:
            if self.problem_type not in (None, "multi_label_classification"):
                cause = "--label_delimiter" if self.label_delimiter else "more than one --label_column"
                raise UsageError(f"{cause} means multi-label data, but --problem_type is {self.problem_type}.")
            object.__setattr__(self, "problem_type", "multi_label_classification")
        if self.class_file and (self.problem_type == "regression" or len(self.label_column) > 1):
            raise UsageError("--class_file has nothing to name in regression, or where each label has its own column.")

    @property
    def task(self) -> GlueTask | None:
        return TASKS[self.task_name] if self.task_name else None

    @property
    def names_data(self) -> bool:
        return super().names_data or self.task_name is not None

    @property
    def names_training_data(self) -> bool:
        return bool(self.train_file or self.data_dir or self.datasets) or self._reads_the_hub()

    def _check_task(self) -> None:
        if self.task_name is None:
            if self.data_dir:
                raise UsageError(
                    "--data_dir holds a GLUE task, so it needs --task_name. For other data, pass --train_file."
                )
            return
        name = self.task_name.lower().replace("-", "").replace("_", "")
        if name not in TASKS:
            raise UsageError(f"--task_name must be one of {', '.join(TASKS)}, not {self.task_name!r}.")
        object.__setattr__(self, "task_name", name)
        if self.data_dir and self.dataset_name:
            raise UsageError("--data_dir and --dataset_name both say where the task's data is. Pass one of them.")
        for flag in ("problem_type", "class_file", "label_delimiter"):
            if getattr(self, flag):
                raise UsageError(f"--task_name fixes the labels, so --{flag} cannot be used with it.")

    def _reads_the_hub(self) -> bool:
        has_files = self.data_dir or self.train_file or self.validation_file or self.test_file or self.datasets
        return super()._reads_the_hub() or (self.task_name is not None and not has_files)
