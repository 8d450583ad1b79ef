"""A job's images with their classes: found, divided into sets and checked. No model is needed for this."""

import functools
import itertools
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, get_args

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
from finetune.inputs.labels.shared_classes import shared_label_spaces
from finetune.inputs.options import SplitName
from finetune.inputs.readers import FileSplit
from finetune.inputs.readers.paths import resolve
from finetune.inputs.rows import Notices, RowErrors, counted
from finetune.inputs.sources import Source, all_sources, refuse_shared_files

logger = logging.getLogger(__name__)


class _LabelledImage(NamedTuple):
    image: ListedImage
    target: int
    entry: str


# Paths and images come with their entry: the file, folder or glob by which the user named them.
_Paths = list[tuple[Path, str]]
_Listed = list[tuple[ListedImage, str]]
_Labelled = list[_LabelledImage]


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

    @classmethod
    def joined(cls, sets: Sequence["ImageSet"]) -> "ImageSet":
        arrays = (np.concatenate([getattr(each, name) for each in sets]) for name in ("targets", "sizes", "contents"))
        return sets[0] if len(sets) == 1 else cls([path for each in sets for path in each.paths], *arrays)

    def class_counts(self, names: Sequence[str]) -> dict[str, int]:
        return dict(zip(names, np.bincount(self.targets, minlength=len(names)).tolist(), strict=True))


class SourceImages(NamedTuple):
    """One source's images in a set. `sizes` has how many come from each folder or list that the user named."""

    source: Source[ImageDataOptions]
    images: ImageSet
    sizes: dict[str, int]


@dataclass(frozen=True)
class ImageCorpus:
    class_names: tuple[str, ...]
    first_class_number: int | None
    by_source: dict[SplitName, list[SourceImages]]

    @functools.cached_property
    def sets(self) -> dict[SplitName, ImageSet]:
        """Each set's images, with its sources end to end."""
        return {split: ImageSet.joined([each.images for each in own]) for split, own in self.by_source.items()}

    def counts(self, split: SplitName) -> dict[str, int]:
        """Each class's images in a set."""
        return self.sets[split].class_counts(self.class_names)


class _Listing(NamedTuple):
    """A source's images before their labels are read. `first_paths` has each set's first folder or list."""

    source: Source[ImageDataOptions]
    images: dict[SplitName, _Listed]
    first_paths: dict[SplitName, Path]


def load_corpus(
    options: ImageDataOptions, *, trains: bool, of_model: ClassNames | None = None, cache_dir: str | None, seed: int
) -> ImageCorpus:
    """Any number of ranks may call this at once. If nothing is trained on, the classes are those `of_model`."""
    notices, searches_data_dir = Notices(), not (options.train_file or options.datasets)
    paths = [(source, _paths(source, trains, searches_data_dir)) for source in all_sources(options)]
    refuse_shared_files((source, [path for path, _ in own.get("train", ())]) for source, own in paths)
    errors = {source.name: RowErrors(source.options.skip_bad_rows, notices) for source, _ in paths}
    listings = [each for source, own in paths if (each := _listing(source, own, errors[source.name])).images]
    if not listings:
        raise UsageError("no labelled images are named. Pass --data_dir, --train_file or --validation_file.")
    trains = trains and any("train" in listing.images for listing in listings)
    given = of_model if of_model and of_model.names and not trains and not options.class_file else None
    spaces = _label_spaces(listings, given, notices)
    by_source: dict[SplitName, list[SourceImages]] = {split: [] for split in get_args(SplitName)}
    for (source, listed, _), space in zip(listings, spaces, strict=True):
        errors[source.name].finish()
        for split, labelled in _labelled(source.options, listed, space, notices, seed).items():
            if trains or split != "train":
                by_source[split].append(_checked(split, labelled, source, Cache(cache_dir)))
    by_source["train"] = [_without_held_out(each, by_source["validation"]) for each in by_source["train"]]
    corpus = ImageCorpus(
        spaces[0].names, spaces[0].first_number, {split: own for split, own in by_source.items() if own}
    )
    if trains:
        _warn_of_missing_classes_and_leaks(corpus)
    return corpus


def _paths(source: Source[ImageDataOptions], trains: bool, searches_data_dir: bool) -> dict[SplitName, _Paths]:
    """Each set's folders and list files. Without `--train_file`, `--data_dir` supplies those that no flag names."""
    options = source.options
    needs_train = trains or options.validation_split_percentage is not None
    found: dict[SplitName, Path] = {}
    if options.data_dir is not None:
        folder = Path(options.data_dir).expanduser()
        if not folder.is_dir():
            raise UsageError(f"--data_dir {options.data_dir}: no such folder.")
        if searches_data_dir:
            found = splits_in(folder) or {"train" if needs_train or options.test_file else "validation": folder}
    if options.validation_split_percentage and "validation" in found:
        logger.warning("%s is not used, since --validation_split_percentage is set.", found.pop("validation"))
    paths = {split: [(path, str(path))] for split, path in found.items()}
    for split in source.splits:
        if patterns := getattr(options, f"{split}_file"):
            paths[split] = [(path, pattern) for pattern in patterns for path in _expand(pattern, f"--{split}_file")]
    return {split: own for split, own in paths.items() if needs_train or split != "train"}


def _expand(pattern: str, flag: str) -> Sequence[Path]:
    path = Path(pattern).expanduser()
    return [path] if pattern and path.is_dir() else resolve([pattern], flag=flag)


def _listing(source: Source[ImageDataOptions], paths: dict[SplitName, _Paths], errors: RowErrors) -> _Listing:
    images = {
        split: [(image, entry) for path, entry in own for image in _listed(split, path, source.options, errors)]
        for split, own in paths.items()
    }
    first_paths = {split: own[0][0] for split, own in paths.items()}
    return _Listing(source, {split: own for split, own in images.items() if own}, first_paths)


def _listed(split: SplitName, path: Path, options: ImageDataOptions, errors: RowErrors) -> list[ListedImage]:
    if path.is_dir():
        found, problem = in_class_folders(path, errors.notices), "no class folders with images in them"
    else:
        root = str(Path(options.data_dir).expanduser()) if options.data_dir else None
        columns = {"image_column": options.image_column, "label_column": options.label_column}
        file = ListFile(path, options, errors, root=root, **columns)
        found, problem = list(file.labelled()) if file.has_labels() else [], "no labels"
    if not found and split == "test":
        logger.warning("%s has %s, so it is not scored. `finetune predict` labels images.", path, problem)
    elif not found:
        errors.finish()
        raise UsageError(f"{path} has {problem}. Give each class a folder, or list `path label` lines in a file.")
    return found


def _label_spaces(listings: Sequence[_Listing], given: ClassNames | None, notices: Notices) -> list[LabelSpace]:
    """One for each listing. A mixture's sources decide the classes, and its own validation and test sets follow."""
    if not (sources := [listing for listing in listings if listing.source.name]):
        scan, has_unexpected = _label_scan(listings[0], given, notices)
        if scan.given is None and len(scan.tally.values) == 1:
            only = next(iter(scan.tally.values))
            raise UsageError(f'{scan.where} has only the class "{only}", so there is nothing to learn.')
        space = scan.label_space()
        return [replace(space, origin="a list of numbers (--class_file can make it one)") if has_unexpected else space]
    scans = [_label_scan(listing, given, notices)[0] for listing in sources]
    common, spaces = shared_label_spaces(scans, given.names if given else ())
    return [common] * (len(listings) - len(sources)) + spaces


def _label_scan(listing: _Listing, given: ClassNames | None, notices: Notices) -> tuple[LabelScan, bool]:
    """The labels that decide a source's classes, and whether some unexpected ones are left out of them."""
    first: SplitName = "train" if "train" in listing.images else next(iter(listing.images))
    options, path = listing.source.options, listing.first_paths[first]
    tables, labels = options.for_tables(), [image.label for image, _ in listing.images[first]]
    split = FileSplit((path,), tables)
    if given is not None and path.is_file():
        check_same_numbering(split, tables, labels, given.names, notices)
    if given is None and (options.class_file or path.is_file()):
        given = given_class_names(split, options.label_column or "label", tables, (), notices)
    # Among a list's numbered classes, an unexpected "n/a" is a bad row. A folder's name is always a class.
    numbers = [label for label in labels if as_integer(label) is not None]
    has_unexpected = given is None and path.is_file() and 0.9 * len(labels) <= len(numbers) < len(labels)
    tally = LabelTally()
    for label in numbers if has_unexpected else labels:
        tally.add(label)
    return LabelScan(tally, tables, given, str(path), notices, are_folders=path.is_dir()), has_unexpected


def _labelled(
    options: ImageDataOptions, listed: dict[SplitName, _Listed], space: LabelSpace, notices: Notices, seed: int
) -> dict[SplitName, _Labelled]:
    """A source's sets, each within its `max_*_samples`."""
    errors = RowErrors(options.skip_bad_rows, notices, advice="Check --label_column and --class_file.")
    labelled = {split: _with_targets(images, space, errors) for split, images in listed.items()}
    errors.finish()
    if options.validation_split_percentage:
        labelled |= _hold_out(labelled.get("train", []), options.validation_split_percentage, seed)
    return {
        split: labelled[split][: options.max_train_samples if split == "train" else options.max_eval_samples]
        for split in get_args(SplitName)
        if split in labelled
    }


def _with_targets(listed: _Listed, space: LabelSpace, errors: RowErrors) -> _Labelled:
    labelled = []
    for image, entry in listed:
        try:
            target = space.target(image.label, ("label",))
        except BadCell as error:
            errors.add(image.place or image.path, f"its label {error.cause}", is_blank=error.is_blank)
        else:
            errors.add_good(image.place or image.path)
            assert isinstance(target, int)
            labelled.append(_LabelledImage(image, target, entry))
    return labelled


def _hold_out(train: _Labelled, percentage: float, seed: int) -> dict[SplitName, _Labelled]:
    if not train:
        raise UsageError("--validation_split_percentage needs training data to hold images out of.")
    is_held = np.zeros(len(train), bool)
    is_held[held_out_rows((each.target for each in train), percentage, seed)] = True
    logger.info("Holding out %s of %s for validation.", f"{is_held.sum():,}", counted(len(train), "image"))
    held_out = [each._replace(entry="validation") for each in itertools.compress(train, is_held)]
    return {"train": list(itertools.compress(train, ~is_held)), "validation": held_out}


def _checked(split: SplitName, labelled: _Labelled, source: Source[ImageDataOptions], cache: Cache) -> SourceImages:
    listed, options = [each.image for each in labelled], source.options
    table = check_images(listed, cache, skip_bad_rows=options.skip_bad_rows, workers=options.preprocessing_num_workers)
    if not len(table):
        raise UsageError(f"none of the {f'{source.name} {split}'.lstrip()} images can be used.")
    sizes = dict.fromkeys(getattr(options, f"{split}_file"), 0)
    sizes |= Counter(labelled[position].entry for position in table.values("position"))
    return SourceImages(source, ImageSet.of(table, listed, [each.target for each in labelled]), sizes)


def _without_held_out(train: SourceImages, validation: Sequence[SourceImages]) -> SourceImages:
    """A source's training images, without those that another source of the mixture also has and holds out."""
    images, is_kept = train.images, np.ones(len(train.images.paths), bool)
    for source, held_out, _ in validation:
        if source is not train.source and source.options.validation_split_percentage:
            is_kept &= ~np.isin(images.contents, held_out.contents)
    if is_kept.all():
        return train
    dropped = counted(int((~is_kept).sum()), "image")
    logger.info("%s: not training on %s that another source holds out.", train.source.name, dropped)
    paths = list(itertools.compress(images.paths, is_kept))
    return train._replace(
        images=ImageSet(paths, images.targets[is_kept], images.sizes[is_kept], images.contents[is_kept])
    )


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
