"""A small table in the data cache, and a way to damage it."""

import os

from finetune.inputs.cache.store import Cache
from finetune.inputs.cache.table import Chunk

COLUMNS = {"ids": "<u2", "trained": "<u1"}
ROWS = [{"ids": [1, 2, 3], "trained": [1, 3]}, {"ids": [65535, 4], "trained": []}]


def table_of(folder, rows=ROWS):
    def build(writer):
        writer.append(Chunk.of(rows, COLUMNS))
        return {"answer": 42}

    return Cache(str(folder)).table({}, COLUMNS, build)


def flip(path, position, bit=0):
    with path.open("r+b") as file:
        byte = os.pread(file.fileno(), 1, position)[0]
        os.pwrite(file.fileno(), bytes([byte ^ 1 << bit]), position)
