"""Shorthand for the tests of the readers."""

from finetune.inputs.options import DataOptions
from finetune.inputs.readers import open_split
from finetune.inputs.rows import RowErrors

KNOWN = ("text", "label", "question", "title")


def write(folder, name, content):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def read_rows(source, *, known=KNOWN, plain_text=True, **flags):
    options = DataOptions(train_file=source, **flags)
    faults = RowErrors(options.skip_bad_rows)
    split = open_split(options, "train")
    rows = list(faults.counting_as_good(split.rows(faults, known_columns=known, plain_text=plain_text)))
    faults.finish()
    return rows


def read(source, **keywords):
    return [dict(row.fields) for row in read_rows(source, **keywords)]
