"""Opening every image before training does, once for all ranks and for later runs."""

import itertools
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import xxhash

from finetune.inputs.cache.store import Cache
from finetune.inputs.cache.table import Chunk, Table, TableWriter
from finetune.inputs.cache.workers import batched, map_in_order, progress_bar
from finetune.inputs.images.decoding import BadImage, open_image
from finetune.inputs.images.folders import ListedImage
from finetune.inputs.rows import RowErrors

_COLUMNS = {"position": "<i8", "size": "<i8", "content": "<i8"}
_BATCH_IMAGES = 64


def check_images(listed: Sequence[ListedImage], cache: Cache, *, skip_bad_rows: bool, workers: int | None) -> Table:
    """A row for each valid image: its `position` in `listed`, its `size` and a hash of its file's `content`.

    The table is reused until a file is touched, so a requeued job opens none of them again.
    """

    def build(writer: TableWriter) -> dict[str, object]:
        errors = RowErrors(skip_bad_rows, advice="Check its column of paths, and --data_dir, from which they start.")
        results = map_in_order(_examine, batched((image.path for image in listed), _BATCH_IMAGES), workers)
        with closing(results), progress_bar("Checking images") as bar:
            for batch in batched(enumerate(itertools.chain.from_iterable(results)), _BATCH_IMAGES):
                rows = []
                for position, result in batch:
                    path, _, place = listed[position]
                    if isinstance(result, str):
                        errors.add(place or path, f"{path if place else 'the file'} {result}")
                    else:
                        errors.add_good(place or path)
                        rows.append({"position": [position], **result})
                writer.append(Chunk.of(rows, _COLUMNS))
                bar.update(len(batch))
        errors.finish()
        return {}

    states = xxhash.xxh3_128()
    for image in listed:
        states.update(_state(image.path).encode(errors="surrogateescape"))
    return cache.table({"job": "vision", "files": states.hexdigest(), "skip_bad_rows": skip_bad_rows}, _COLUMNS, build)


def _state(path: str) -> str:
    try:
        status = Path(path).stat()
    except (OSError, ValueError):
        return f"{path}\n"
    return f"{path} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}\n"


def _examine(paths: list[str]) -> list[dict[str, list[int]] | str]:
    """Each image's cells, or what is wrong with it."""
    results: list[dict[str, list[int]] | str] = []
    for path in paths:
        try:
            size = open_image(path).size
        except BadImage as error:
            results.append(str(error))
        else:
            # The file's bytes, not its pixels, which another release of a decoder may round differently.
            results.append({"size": list(size), "content": [xxhash.xxh3_64_intdigest(Path(path).read_bytes()) >> 1]})
    return results
