"""What a label means: a class's number, a set of them, or a value."""

import difflib
import functools
from dataclasses import dataclass

from engines.objectives.classification.problem_types import ProblemType
from finetune.inputs.labels.cells import BadCell, RawLabel, normalise_label
from finetune.inputs.labels.numbers import parse_number

Target = int | float | tuple[int, ...]

NO_LABEL = ("-1", "-100")
"""What `datasets` and PyTorch write for an example that has no class."""

_BOOLEANS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


@dataclass(frozen=True, kw_only=True)
class LabelSpace:
    """The classes' `names`, in the model's order, and how the files spell them. Regression has no names.

    Where the files number the classes, `numbers` has each class's number, or None for a class that only another source
    has. With `is_multi_hot`, a label is a 0 or a 1 for each class. `origin` says where the names came from, for a
    message about a label that is not among them.
    """

    problem_type: ProblemType
    names: tuple[str, ...] = ()
    numbers: tuple[int | None, ...] = ()
    is_multi_hot: bool = False
    decimal_comma: bool = False
    origin: str = "the training data"

    def target(self, label: RawLabel, columns: tuple[str, ...]) -> Target:
        """Raises BadCell for a label that is not valid here."""
        column = columns[0]
        if self.is_multi_hot:
            return self._hot_positions(label, columns)
        if self.problem_type == "multi_label_classification":
            items = label if isinstance(label, tuple) else (label,)
            return tuple(sorted({self._class(item, column) for item in items}))
        if isinstance(label, tuple):
            if len(label) != 1:
                raise BadCell(column, f"must be one label, not a list of {len(label)}")
            (label,) = label
        return self._value(label, column) if self.problem_type == "regression" else self._class(label, column)

    def shown(self, target: Target) -> str | float | list[str]:
        """A class's name, a list of them, or a value."""
        if isinstance(target, tuple):
            return [self.names[index] for index in target]
        return target if isinstance(target, float) else self.names[target]

    @property
    def first_number(self) -> int | None:
        return next(iter(self.numbers), None)

    @property
    def names_by_number(self) -> tuple[str, ...]:
        """The classes in the order in which the files number them."""
        numbered = sorted(pair for pair in zip(self.numbers, self.names, strict=False) if pair[0] is not None)
        return tuple(name for _, name in numbered) or self.names

    @functools.cached_property
    def _by_spelling(self) -> dict[str, int]:
        spellings = (pair for each in (self.names, self.numbers) for pair in enumerate(each))
        return {str(spelling): index for index, spelling in spellings if spelling is not None}

    def _class(self, label: str, column: str) -> int:
        label = normalise_label(label)
        for respell in (str, as_integer, boolean_word):
            if (spelling := respell(label)) is not None and str(spelling) in self._by_spelling:
                return self._by_spelling[str(spelling)]
        if str(as_integer(label)) in NO_LABEL:
            cause = f"is {label}, which stands for no label (if it is a class, list the classes in a --class_file)"
            raise BadCell(column, cause, is_blank=True)
        close = difflib.get_close_matches(label.casefold(), {name.casefold() for name in self.names}, n=1, cutoff=0.8)
        advice = next((f' (it has "{name}")' for name in self.names if name.casefold() in close), "")
        raise BadCell(column, f'is "{label:.60}", which is not a class in {self.origin}{advice}')

    def _value(self, label: str, column: str) -> float:
        value = parse_number(label.strip(), self.decimal_comma)
        if value is None:
            mark = "comma" if self.decimal_comma else "point"
            raise BadCell(column, f'is "{label:.60}", and regression needs a number with a decimal {mark}')
        return value

    def _hot_positions(self, label: RawLabel, columns: tuple[str, ...]) -> tuple[int, ...]:
        if not isinstance(label, tuple) or len(label) != len(self.names):
            raise BadCell(columns[0], f"must be a list of {len(self.names)} zeros and ones")
        flags = [as_flag(item) for item in label]
        if None in flags:
            index = flags.index(None)
            raise BadCell(columns[index if len(columns) > 1 else 0], f'has "{label[index]:.60}" where 0 or 1 belongs')
        return tuple(index for index, flag in enumerate(flags) if flag)


def as_integer(label: str) -> int | None:
    """3 for "3" and for "3.0", as pandas writes it. "007" is a name, and "1,000" could be anything."""
    digits = label.lstrip("+-")
    if (digits[:1] == "0" and digits[1:2].isdecimal()) or len(label) > 24:
        return None
    if digits.isascii() and digits.isdecimal() and len(label) - len(digits) <= 1:
        return int(label)
    value = parse_number(label)
    if "," in label:
        readings = {value, parse_number(label, decimal_comma=True)} - {None}
        value = readings.pop() if len(readings) == 1 else None
    return int(value) if value is not None and value.is_integer() else None


def boolean_word(label: str) -> str | None:
    """The label in lower case if it is true or false, which JSON, Python and Excel each capitalise differently."""
    return label.lower() if label.lower() in ("true", "false") else None


def as_flag(label: str) -> bool | None:
    number = as_integer(label.strip())
    return _BOOLEANS.get(label.strip().lower() if number is None else str(number))
