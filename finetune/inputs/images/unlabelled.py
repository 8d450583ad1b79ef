"""The images that `finetune predict` is to label."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from engines.errors import UsageError
from finetune.inputs.cache.store import Cache
from finetune.inputs.images.checking import check_images
from finetune.inputs.images.corpus import ImageSet
from finetune.inputs.images.dataset import ImageDataset, Preprocessing
from finetune.inputs.images.decoding import has_image_suffix
from finetune.inputs.images.folders import ListedImage, images_under
from finetune.inputs.images.lists import ListFile
from finetune.inputs.options import DataOptions
from finetune.inputs.readers.paths import resolve
from finetune.inputs.rows import Place, Row, RowErrors


def images_to_label(
    patterns: Sequence[str],
    options: DataOptions,
    preprocessing: Preprocessing,
    *,
    cache_dir: str | None = None,
    data_dir: str | None = None,
    image_column: str | None = None,
) -> tuple[list[Row], ImageDataset]:
    """A row for each image of some folders, globs or list files, and the images themselves, all of class 0."""
    errors = RowErrors(options.skip_bad_rows)
    found = [entry for pattern in patterns for entry in _found(pattern, options, errors, data_dir, image_column)]
    errors.finish()
    listed = [image for _, image in found]
    table = check_images(
        listed,
        Cache(cache_dir),
        skip_bad_rows=options.skip_bad_rows,
        workers=options.preprocessing_num_workers,
    )
    if not len(table):
        raise UsageError(f"{', '.join(patterns)}: there are no images to label.")
    rows = [found[position][0] for position in table.values("position")]
    return rows, ImageDataset(ImageSet.of(table, listed, [0] * len(listed)), (), preprocessing)


def _found(
    pattern: str, options: DataOptions, errors: RowErrors, root: str | None, column: str | None
) -> Iterator[tuple[Row, ListedImage]]:
    folder = Path(pattern).expanduser()
    paths = images_under(folder, errors.notices) if folder.is_dir() else map(str, resolve([pattern], flag="FILE"))
    for number, path in enumerate(paths, start=1):
        if has_image_suffix(path):
            yield Row({"path": path}, Place(pattern, number, "image")), ListedImage(path, "")
        else:
            for row, listed in ListFile(Path(path), options, errors, root=root, image_column=column).located():
                errors.add_good(row.place)
                yield row, ListedImage(listed, "", row.place)
