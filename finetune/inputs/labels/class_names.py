"""Names for the classes that come from outside the rows: a task, a class file, a dataset's schema or a model."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from engines.errors import UsageError
from engines.system.nesting import load_json
from finetune.inputs.labels.cells import normalise_label
from finetune.inputs.labels.options import ClassifyDataOptions
from finetune.inputs.options import DataOptions
from finetune.inputs.readers import FileSplit, Split
from finetune.inputs.rows import Notices, RowErrors

MODEL = "the model"
_USUAL_FILES = ("class.txt", "classes.txt")


class ClassNames(NamedTuple):
    """`first_number` is the number of the first class, if known. A file that was merely found is not binding."""

    names: tuple[str, ...]
    origin: str
    first_number: int | None = 0
    is_binding: bool = True


def class_file_of(split: Split, options: ClassifyDataOptions) -> Path | None:
    if options.class_file:
        path = Path(options.class_file).expanduser()
        if not path.is_file():
            raise UsageError(f"--class_file {options.class_file}: no such file.")
        return path
    beside = (file.parent / name for file in split.files[:1] for name in _USUAL_FILES)
    return None if options.task else next((path for path in beside if path.is_file()), None)


def given_class_names(
    split: Split, column: str, options: ClassifyDataOptions, model_labels: Sequence[str], notices: Notices
) -> ClassNames | None:
    if options.task is not None:
        return ClassNames(options.task.classes, options.task.folder)
    path = class_file_of(split, options)
    if not options.class_file and (recorded := split.class_names().get(column)):
        return ClassNames(tuple(recorded), split.name)
    if not options.class_file and len(model_labels) > 1:
        return ClassNames(tuple(model_labels), MODEL)
    if path is None:
        return None
    return ClassNames(read_class_file(path, notices), str(path), first_number=None, is_binding=bool(options.class_file))


def check_same_numbering(
    split: Split, options: ClassifyDataOptions, labels: Iterable[str], model_labels: Sequence[str], notices: Notices
) -> None:
    """Raise if a class file beside the data orders the classes unlike the model: labels would be scored wrongly."""
    path = class_file_of(split, options)
    if path is None or set(labels) <= set(model_labels):
        return
    names = read_class_file(path, notices)
    if names != tuple(model_labels[: len(names)]) and not set(names).isdisjoint(model_labels):
        raise UsageError(
            f"{path} numbers the classes as {', '.join(names):.200}, but {MODEL} as {', '.join(model_labels):.200}. "
            "Write the labels as names, or number them the same way."
        )


def read_class_file(path: Path, notices: Notices) -> tuple[str, ...]:
    errors = RowErrors(notices=notices)
    text = "".join(row.fields["text"] for row in FileSplit((path,), DataOptions(file_format="text")).rows(errors))
    errors.finish()
    if path.suffix.lower() != ".json":
        names = text.strip().split("\n")
    else:
        try:
            names = load_json(text)
        except ValueError as error:
            raise UsageError(f"{path} is not valid JSON: {error}.") from error
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise UsageError(f'{path} must hold a list of names, as in ["negative", "positive"].')
    names = [normalise_label(name) for name in names]
    if "" in names:
        raise UsageError(f"{path}: name {names.index('') + 1} is empty, which would shift those after it. Remove it.")
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise UsageError(f'{path} names "{repeated[0]}" twice. Each class needs its own name.')
    return tuple(names)
