"""A job's images with their classes: found, divided into sets and checked. No model is needed for this."""

import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

import numpy as np
import numpy.typing as npt

from engines.errors import UsageError
from finetune.inputs.cache.store import Cache
from finetune.inputs.cache.table import Table
from finetune.inputs.images.checking import check_images
from finetune.inputs.images.folders import ListedImage, in_class_folders, splits_in
from finetune.inputs.images.lists import ListFile
from finetune.inputs.images.options import ImageDataOptions
from finetune.inputs.labels.cells import BadCell
from finetune.inputs.labels.class_names import ClassNames, check_same_numbering, given_class_names
from finetune.inputs.labels.holdout import held_out_rows
from finetune.inputs.labels.label_scan import LabelScan, LabelTally
from finetune.inputs.labels.label_space import LabelSpace, as_integer
from finetune.inputs.options import SplitName
from finetune.inputs.readers import FileSplit
from finetune.inputs.readers.paths import resolve
from finetune.inputs.rows import Notices, RowErrors, counted

logger = logging.getLogger(__name__)

_Labelled = list[tuple[ListedImage, int]]


@dataclass(frozen=True)
class ImageSet:
    """Images that are known to open. `sizes` has each one's width and height, and `contents` a hash of its file."""

    paths: list[str]
    targets: np.ndarray
    sizes: np.ndarray
    contents: np.ndarray

    @classmethod
    def of(cls, checked: Table, listed: Sequence[ListedImage], targets: npt.ArrayLike) -> "ImageSet":
        """Those of `listed` that passed the check."""
        valid = checked.values("position")
        paths, sizes = [listed[position].path for position in valid], checked.values("size").reshape(-1, 2)
        return cls(paths, np.asarray(targets, np.int64)[valid], sizes, checked.values("content"))


@dataclass(frozen=True)
class ImageCorpus:
    class_names: tuple[str, ...]
    first_class_number: int | None
    sets: dict[SplitName, ImageSet]

    def counts(self, split: SplitName) -> dict[str, int]:
        """Each class's images in a set."""
        counts = np.bincount(self.sets[split].targets, minlength=len(self.class_names))
        return dict(zip(self.class_names, counts.tolist(), strict=True))


def load_corpus(
    options: ImageDataOptions, *, trains: bool, of_model: ClassNames | None = None, cache_dir: str | None, seed: int
) -> ImageCorpus:
    """Any number of ranks may call this at once. If nothing is trained on, the classes are those `of_model`."""
    sources, errors = _sources(options, trains), RowErrors(options.skip_bad_rows)
    listed = {split: found for split in sources if (found := _listed(split, sources[split], options, errors))}
    if not listed:
        raise UsageError("no labelled images are named. Pass --data_dir, --train_file or --validation_file.")
    trains = trains and "train" in listed
    first: SplitName = "train" if "train" in listed else next(iter(listed))
    given = of_model if of_model and of_model.names and not trains and not options.class_file else None
    space = _label_space(listed[first], sources[first][0], options, given, errors.notices)
    errors.finish()
    errors = RowErrors(options.skip_bad_rows, errors.notices, advice="Check --label_column and --class_file.")
    labelled = {split: _with_targets(images, space, errors) for split, images in listed.items()}
    errors.finish()
    if options.validation_split_percentage:
        labelled |= _hold_out(labelled.get("train", []), options.validation_split_percentage, seed)

    sets: dict[SplitName, ImageSet] = {}
    for split in ("train", "validation", "test"):
        if split in labelled and (trains or split != "train"):
            limit = options.max_train_samples if split == "train" else options.max_eval_samples
            sets[split] = _checked(split, labelled[split][:limit], options, Cache(cache_dir))
    corpus = ImageCorpus(space.names, next(iter(space.numbers), None), sets)
    if trains:
        _warn_of_missing_classes_and_leaks(corpus)
    return corpus


def _sources(options: ImageDataOptions, trains: bool) -> dict[SplitName, list[Path]]:
    """Each set's folders and list files. Without `--train_file`, `--data_dir` supplies those that no flag names."""
    needs_train = trains or options.validation_split_percentage is not None
    sources: dict[SplitName, list[Path]] = {}
    if options.data_dir is not None:
        folder = Path(options.data_dir).expanduser()
        if not folder.is_dir():
            raise UsageError(f"--data_dir {options.data_dir}: no such folder.")
        if not options.train_file:
            sources = {split: [path] for split, path in splits_in(folder).items()}
        if not sources and not options.train_file:
            sources = {"train" if needs_train or options.test_file else "validation": [folder]}
    if options.validation_split_percentage and "validation" in sources:
        logger.warning("%s is not used, since --validation_split_percentage is set.", sources.pop("validation")[0])
    for split in get_args(SplitName):
        if patterns := getattr(options, f"{split}_file"):
            sources[split] = [path for pattern in patterns for path in _expand(pattern, f"--{split}_file")]
    return {split: paths for split, paths in sources.items() if needs_train or split != "train"}


def _expand(pattern: str, flag: str) -> Sequence[Path]:
    path = Path(pattern).expanduser()
    return [path] if pattern and path.is_dir() else resolve([pattern], flag=flag)


def _listed(split: SplitName, sources: list[Path], options: ImageDataOptions, errors: RowErrors) -> list[ListedImage]:
    listed: list[ListedImage] = []
    for source in sources:
        if source.is_dir():
            found, problem = in_class_folders(source, errors.notices), "no class folders with images in them"
        else:
            root = str(Path(options.data_dir).expanduser()) if options.data_dir else None
            columns = {"image_column": options.image_column, "label_column": options.label_column}
            file = ListFile(source, options, errors, root=root, **columns)
            found, problem = list(file.labelled()) if file.has_labels() else [], "no labels"
        if not found and split == "test":
            logger.warning("%s has %s, so it is not scored. `finetune predict` labels images.", source, problem)
        elif not found:
            errors.finish()
            raise UsageError(f"{source} has {problem}. Give each class a folder, or list `path label` lines in a file.")
        listed += found
    return listed


def _label_space(
    listed: list[ListedImage], source: Path, options: ImageDataOptions, given: ClassNames | None, notices: Notices
) -> LabelSpace:
    tables, labels = options.for_tables(), [image.label for image in listed]
    split = FileSplit((source,), tables)
    if given is not None and source.is_file():
        check_same_numbering(split, tables, labels, given.names, notices)
    if given is None and (options.class_file or source.is_file()):
        given = given_class_names(split, options.label_column or "label", tables, (), notices)
    # Among a list's numbered classes, an unexpected "n/a" is a bad row. A folder's name is always a class.
    numbers = [label for label in labels if as_integer(label) is not None]
    has_unexpected = given is None and source.is_file() and 0.9 * len(labels) <= len(numbers) < len(labels)
    if has_unexpected:
        labels = numbers
    tally = LabelTally()
    for label in labels:
        tally.add(label)
    if given is None and len(tally.values) == 1:
        raise UsageError(f'{source} has only the class "{next(iter(tally.values))}", so there is nothing to learn.')
    space = LabelScan(tally, tables, given, str(source), notices, are_folders=source.is_dir()).label_space()
    return replace(space, origin="a list of numbers (--class_file can make it one)") if has_unexpected else space


def _with_targets(listed: list[ListedImage], space: LabelSpace, errors: RowErrors) -> _Labelled:
    labelled = []
    for image in listed:
        try:
            target = space.target(image.label, ("label",))
        except BadCell as error:
            errors.add(image.place or image.path, f"its label {error.cause}", is_blank=error.is_blank)
        else:
            errors.add_good(image.place or image.path)
            assert isinstance(target, int)
            labelled.append((image, target))
    return labelled


def _hold_out(train: _Labelled, percentage: float, seed: int) -> dict[SplitName, _Labelled]:
    if not train:
        raise UsageError("--validation_split_percentage needs training data to hold images out of.")
    is_held = np.zeros(len(train), bool)
    is_held[held_out_rows((target for _, target in train), percentage, seed)] = True
    logger.info("Holding out %s of %s for validation.", f"{is_held.sum():,}", counted(len(train), "image"))
    return {"train": list(itertools.compress(train, ~is_held)), "validation": list(itertools.compress(train, is_held))}


def _checked(split: SplitName, labelled: _Labelled, options: ImageDataOptions, cache: Cache) -> ImageSet:
    listed = [image for image, _ in labelled]
    table = check_images(listed, cache, skip_bad_rows=options.skip_bad_rows, workers=options.preprocessing_num_workers)
    if not len(table):
        raise UsageError(f"none of the {split} images can be used.")
    return ImageSet.of(table, listed, [target for _, target in labelled])


def _warn_of_missing_classes_and_leaks(corpus: ImageCorpus) -> None:
    train = corpus.sets["train"]
    if absent := [name for name, count in corpus.counts("train").items() if not count]:
        message = 'No training image is in %d of the %d classes, such as "%s".'
        logger.warning(message, len(absent), len(corpus.class_names), absent[0])
    for split, images in corpus.sets.items():
        if split != "train" and (shared := np.flatnonzero(np.isin(images.contents, train.contents))).size:
            logger.warning(
                "The training set also has %s of the %s set, such as %s, so its scores will look better than they are.",
                counted(shared.size, "image"),
                split,
                images.paths[shared[0]],
            )
