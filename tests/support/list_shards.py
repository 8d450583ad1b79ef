"""Streams whose shards are JSON files, and that note which of them are opened."""

import json

from engines.data.stream import Shard, Stream
from engines.errors import DamagedData


class ListShard(Shard):
    """A row that is null is a bad row that is skipped, and a row that is a text is one that is not."""

    def __init__(self, path):
        self.path, self.name, self.version = path, path.name, str(path.stat().st_size)

    def read(self, start, verify):
        self.path.with_suffix(".opened").touch()
        for number, row in list(enumerate(json.loads(self.path.read_text())))[start:]:
            if isinstance(row, str):
                raise DamagedData(f"{self.name}, row {number}: {row}")
            yield row, number


def write_shards(folder, shards):
    folder.mkdir(exist_ok=True)
    for number, rows in enumerate(shards):
        (folder / f"{number:02}.json").write_text(json.dumps(rows))
    return folder


def stream_of(folder, window=64):
    return Stream([ListShard(path) for path in sorted(folder.glob("*.json"))], identity="lists", window=window)


def take_opened(folder):
    """The numbers of the shards that were opened since the last call."""
    marks = list(folder.glob("*.opened"))
    for mark in marks:
        mark.unlink()
    return {int(mark.stem) for mark in marks}
