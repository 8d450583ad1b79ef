"""List files: `path label` lines, or a table in any format with a column of paths."""

import itertools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from engines.errors import UsageError
from finetune.inputs.images.decoding import SUFFIXES, has_image_suffix
from finetune.inputs.images.folders import ListedImage
from finetune.inputs.labels.columns import warning_of_unused
from finetune.inputs.options import ReadingOptions
from finetune.inputs.readers import FileSplit
from finetune.inputs.readers.formats import format_of
from finetune.inputs.rows import Row, RowErrors, column_key
from finetune.inputs.which_job import other_job_advice

_PATH_COLUMNS = (
    "path",
    "image",
    "image_path",
    "img",
    "img_path",
    "file",
    "file_name",
    "filename",
    "file_path",
    "filepath",
)
_LABEL_COLUMNS = ("label", "labels", "class", "class_name", "category", "target")
_ID_COLUMNS = ("id", "idx", "index", "image_id", "img_id")
_ROWS_SAMPLED = 50
_NUMBERS = re.compile(r"-?[\d.]+( +-?[\d.]+)+")
# A path may hold spaces and so may a label, so a line is split after the path's suffix wherever it has one.
_LINE_FORMS = (
    re.compile(r'"(?P<path>[^"]+)"[\s,;]*(?P<label>.*)'),
    re.compile(r"(?P<path>[^\t]+?) *\t\s*(?P<label>.*)"),
    re.compile(rf"(?P<path>.*?(?:{'|'.join(map(re.escape, SUFFIXES))}))(?:[\s,;]+|$)(?P<label>.*)", re.I),
    re.compile(r"(?P<path>\S+)\s*(?P<label>.*)"),
)


class ListFile:
    """`root` is what its paths are relative to. By default that is its own folder, or else the working one."""

    def __init__(
        self,
        path: Path,
        options: ReadingOptions,
        errors: RowErrors,
        *,
        root: str | None,
        image_column: str | None = None,
        label_column: str | None = None,
    ) -> None:
        self._path, self._errors, self._named_label = path, errors, label_column
        named = [name for name in (image_column, label_column) if name]
        split = FileSplit((path,), options)
        describes_a_table = options.delimiter or options.header_row or options.column_names or named
        if (options.file_format or format_of(path, options.encoding)) == "text" and not describes_a_table:
            rows = self._lines(split.rows(errors))
        else:
            rows = split.rows(errors, known_columns=[*_PATH_COLUMNS, *_LABEL_COLUMNS, *named], plain_text=False)
        self._sample = list(itertools.islice(rows, _ROWS_SAMPLED))
        self._rows: Iterator[Row] = itertools.chain(self._sample, rows)
        self._columns = list(dict.fromkeys(name for row in self._sample for name in row.fields))
        if not self._sample:
            errors.finish()
            raise UsageError(f"{path} lists no images.")
        self._image_column = self._column("image_column", image_column, _PATH_COLUMNS, self._columns_of_images())
        self._root = self._find_root([root] if root else [str(path.parent), ""])

    def located(self) -> Iterator[tuple[Row, str]]:
        """Each row, with its image's path. Iterate once."""
        for row in self._rows:
            if written := self._cell(row, self._image_column):
                yield row, _joined(self._root, written)

    def has_labels(self) -> bool:
        filled = {name for row in self._sample for name, value in row.fields.items() if value not in (None, "")}
        return not filled.isdisjoint(self._possible_labels())

    def labelled(self) -> Iterator[ListedImage]:
        column = self._column("label_column", self._named_label, _LABEL_COLUMNS, self._possible_labels())
        self._rows = warning_of_unused(self._rows, (self._image_column, column), self._errors.notices)
        for row, path in self.located():
            if label := self._cell(row, column):
                self._errors.add_good(row.place)
                yield ListedImage(path, label, row.place)

    def _possible_labels(self) -> list[str]:
        unfit = (self._image_column, *(() if self._named_label else _ID_COLUMNS))
        return [name for name in self._columns if name not in unfit]

    def _lines(self, lines: Iterator[Row]) -> Iterator[Row]:
        header = None
        for number, line in enumerate(line for line in lines if line.fields["text"].strip()):
            text = line.fields["text"].strip()
            words = [column_key(word.strip('"')) for word in re.split(r"[\s,;]+", text)]
            if text == header or (number == 0 and words[0] in _PATH_COLUMNS):
                header = text
                self._errors.notices.info(f"{self._path}: ignoring the header, {text!r:.60}.")
                continue
            found = next(found for form in _LINE_FORMS if (found := form.fullmatch(text)))
            label = found["label"].removeprefix('"').removesuffix('"')
            if "\t" in label:
                self._errors.add(
                    line.place, "the line has more than a path and a label. For a table, pass --delimiter tab"
                )
            elif _NUMBERS.fullmatch(label):
                self._errors.add(line.place, "the line has several numbers. For a table, pass --delimiter ' '")
            else:
                yield Row({"path": found["path"], **({"label": label} if label else {})}, line.place)

    def _columns_of_images(self) -> list[str]:
        cells = ((name, str(value).strip()) for row in self._sample for name, value in row.fields.items())
        return list({name for name, cell in cells if has_image_suffix(cell)}) or self._columns

    def _column(self, flag: str, named: str | None, usual: Sequence[str], possible: list[str]) -> str:
        listed = ", ".join(f'"{name:.40}"' for name in self._columns[:12])
        if named is not None:
            if found := {column_key(named), f"column_{named}"}.intersection(self._columns):
                return min(found)
            raise UsageError(f'--{flag}: {self._path} has no column "{named}". Its columns are {listed}.')
        fitting = [name for name in possible if name in usual] or possible
        if len(fitting) != 1:
            other_job = other_job_advice(self._sample, ["vision"])
            raise UsageError(f"{self._path} has the columns {listed}. Pass --{flag} to say which is meant.{other_job}")
        return fitting[0]

    def _find_root(self, roots: list[str]) -> str:
        written = [cell.strip() for row in self._sample if isinstance(cell := row.fields.get(self._image_column), str)]
        for root in roots:
            if any(Path(_joined(root, path)).is_file() for path in written):
                return root
        example = f', such as "{written[0]:.200}",' if written else ""
        raise UsageError(
            f"{self._path}: its first images{example} are not in {roots[0]}. "
            "Pass --data_dir with the folder that their paths start from."
        )

    def _cell(self, row: Row, column: str) -> str | None:
        value: Any = row.fields.get(column)
        if isinstance(value, list | dict | bytes):
            self._errors.add(row.place, f"must be one value, not {value!r:.60}", field=column)
        # pandas writes NaN for a missing value of any type.
        elif value is None or value != value or not str(value).strip():
            self._errors.add(row.place, "is missing", field=column, is_blank=True)
        else:
            return str(value).strip()
        return None


def _joined(root: str, written: str) -> str:
    # A list that was made on Windows has backslashes. pathlib would take seconds for a million lines.
    return os.path.join(root, written.replace("\\", "/"))  # noqa: PTH118
