"""Inferring the problem type and the classes from all the labels of the training data."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from engines.errors import UsageError
from engines.objectives.classification.problem_types import ProblemType
from finetune.inputs.labels.cells import RawLabel, normalise_label
from finetune.inputs.labels.class_names import MODEL, ClassNames
from finetune.inputs.labels.label_space import NO_LABEL, LabelSpace, as_flag, as_integer, boolean_word
from finetune.inputs.labels.numbers import is_number, uses_decimal_comma
from finetune.inputs.labels.options import ClassifyDataOptions
from finetune.inputs.rows import Notices

MAX_CLASSES = 100_000
# Up to this many different integers are classes or ratings, however few the rows.
_FEW_CLASSES = 20
# A column with this fraction of numbers is numeric, and its other values are mistakes.
_MAJORITY = 0.75
_NUMBER_LIKE = re.compile(r"\W*\d[\d\W]*")
_ID = "(?:0|[1-9][0-9]{0,8})"


class LabelTally:
    """How often each value occurs, in bounded memory."""

    def __init__(self) -> None:
        self.rows = 0
        self.values: Counter[str] = Counter()
        self.list_lengths: set[int] = set()
        self.has_too_many = False

    def add(self, label: RawLabel) -> None:
        self.rows += 1
        if isinstance(label, tuple):
            self.list_lengths.add(len(label))
        else:
            label = (label,)
        for value in label:
            if value in self.values or len(self.values) < MAX_CLASSES:
                self.values[value] += 1
            else:
                self.has_too_many = True

    def update(self, other: "LabelTally") -> None:
        self.rows += other.rows
        self.values.update(other.values)
        self.list_lengths |= other.list_lengths
        self.has_too_many |= other.has_too_many or len(self.values) > MAX_CLASSES


@dataclass(frozen=True)
class LabelScan:
    """`where` names the label column and its file. `given` holds class names from outside the rows.

    Where the labels `are_folders`, each is a class, whatever its name.
    """

    tally: LabelTally
    options: ClassifyDataOptions
    given: ClassNames | None
    where: str
    notices: Notices
    are_folders: bool = False

    def label_space(self) -> LabelSpace:
        if len(self.options.label_column) > 1:
            return LabelSpace(
                problem_type="multi_label_classification", names=self.options.label_column, is_multi_hot=True
            )
        counts: Counter[str] = Counter()
        for value, count in self.tally.values.items():
            counts[normalise_label(value)] += count
        problem_type = self.options.problem_type or self._problem_type(counts)
        if problem_type == "regression":
            self._warn_of_unlabelled_values(counts)
            return LabelSpace(problem_type=problem_type, decimal_comma=self._decimal_comma(counts))
        if self.tally.has_too_many:
            raise UsageError(f"{self.where} has over {MAX_CLASSES:,} different values. Check --label_column.")
        self._warn_of_near_duplicates()
        if problem_type == "multi_label_classification" and (width := self._multi_hot_width(counts)):
            return self._multi_hot(width)
        space = self._given_classes(problem_type, counts) or self._own_classes(problem_type, counts)
        if len(space.names) < (2 if problem_type == "single_label_classification" else 1):
            found = f'only the class "{space.names[0]}"' if space.names else "no label in any row"
            raise UsageError(f"{self.where} has {found}, so there is nothing to learn. Check --label_column.")
        return space

    def _problem_type(self, counts: Counter[str]) -> ProblemType:
        if self.options.task is not None:
            return "single_label_classification" if self.options.task.classes else "regression"
        if self.tally.list_lengths:
            self.notices.info(f"{self.where} has lists, so a row may be in several classes (--problem_type).")
            return "multi_label_classification"
        self._refuse_label_lists(counts)
        if self.given is not None and self.given.is_binding:
            return "single_label_classification"
        numbers = {value for value in counts if is_number(value)}
        # "(1.5)" and "1.5%" are not read as numbers, but they do not make a column one of names either.
        numeric_rows = sum(
            count for value, count in counts.items() if value in numbers or _NUMBER_LIKE.fullmatch(value)
        )
        if numeric_rows < _MAJORITY * counts.total():
            return "single_label_classification"
        if self.tally.has_too_many or any(as_integer(value) is None and not value.isdecimal() for value in numbers):
            self.notices.info(f"{self.where} has fractions, so this is regression (--problem_type).")
            return "regression"
        if self.given is None and len(numbers) > max(_FEW_CLASSES, self.tally.rows / 3):
            raise UsageError(
                f"{self.where} has {len(numbers):,} different integers in {self.tally.rows:,} rows, which could "
                "be classes or values. Pass --problem_type regression or --problem_type single_label_classification."
            )
        return "single_label_classification"

    def _refuse_label_lists(self, counts: Counter[str]) -> None:
        found = _find_label_list(counts, set(self.given.names if self.given else ()))
        if found is None or self.options.decimal_comma is not None:
            return
        value, delimiter = found
        could_be_decimals = any(delimiter in other and is_number(other) for other in counts)
        # Skipping would leave out such a row, unless it is read as a decimal.
        if self.options.skip_bad_rows and not could_be_decimals:
            return
        otherwise = "--problem_type regression" if could_be_decimals else "--problem_type single_label_classification"
        raise UsageError(
            f'{self.where} has values like "{value:.60}", which seem to list several labels. If they do, pass '
            f"--label_delimiter '{delimiter}'. If not, pass {otherwise}."
        )

    def _decimal_comma(self, counts: Counter[str]) -> bool:
        if self.options.decimal_comma is not None:
            return self.options.decimal_comma
        decimal_comma = uses_decimal_comma(counts)
        if decimal_comma is None:
            example = next(value for value in counts if "," in value and is_number(value))
            raise UsageError(
                f'{self.where} has values like "{example}", where the comma could mark decimals or thousands. '
                "Pass --decimal_comma true or --decimal_comma false; or, if it lists labels, --label_delimiter ','."
            )
        if decimal_comma:
            self.notices.info(f"{self.where}: reading commas as decimal marks (--decimal_comma).")
            self._warn_of_possible_lists(counts)
        return decimal_comma

    def _warn_of_possible_lists(self, counts: Counter[str]) -> None:
        """Multi-label data often has one id in most rows, and then 1,4 among them need not be a decimal."""
        single = sum(count for value, count in counts.items() if re.fullmatch(_ID, value))
        if self.options.problem_type or self.options.task or 2 * single < counts.total():
            return
        with_comma = [value for value in counts if "," in value]
        if with_comma and all(re.fullmatch(rf"({_ID}),(?!\1$){_ID}", value) for value in with_comma):
            self.notices.warning(
                f'{self.where} is read as regression, but "{with_comma[0]}" could also list two classes. If it does, '
                "pass --label_delimiter ','. If not, pass --problem_type regression."
            )

    def _multi_hot_width(self, counts: Counter[str]) -> int:
        width = max(self.tally.list_lengths, default=0)
        is_binary = all(as_flag(value) is not None for value in counts)
        # As lists of class numbers, rows of 0 and 1 could have two items at most.
        return width if is_binary and (width > 2 or self.tally.list_lengths == {2}) else 0

    def _multi_hot(self, width: int) -> LabelSpace:
        names = tuple(map(str, range(width))) if self.given is None else self.given.names
        if self.given is not None and len(names) != width:
            raise UsageError(f"{self.given.origin} names {len(names)} classes, but {self.where} has {width} per row.")
        self.notices.info(f"{self.where}: reading each list as a 0 or a 1 for each of {width} classes.")
        return LabelSpace(problem_type="multi_label_classification", names=names, is_multi_hot=True)

    def _given_classes(self, problem_type: ProblemType, counts: Counter[str]) -> LabelSpace | None:
        given = self.given
        if given is None:
            return None
        names = set(given.names)
        numbers = {number for value in counts if (number := as_integer(value)) is not None}
        if not given.is_binding:
            if not numbers and not names.issuperset(counts):
                self.notices.warning(f"{given.origin} is not used: it does not list the labels in {self.where}.")
                return None
            self.notices.info(f"Naming the classes from {given.origin} (--class_file).")
        by_name = LabelSpace(problem_type=problem_type, names=given.names, origin=given.origin)
        # Where the names are themselves numbers, the labels must be all names or all positions.
        has_numerals = any(as_integer(name) is not None for name in names)
        if has_numerals and (given.origin == MODEL or (given.first_number is None and names.issuperset(counts))):
            return by_name
        first = given.first_number
        if first is None:
            first = int(len(names) in numbers and 0 not in numbers)
            if first:
                self.notices.info(f"{self.where} counts from 1, so 1 is the first name in {given.origin}.")
            elif numbers and 0 not in numbers:
                self.notices.warning(
                    f"{self.where} has neither 0 nor {len(names)}, so it could count from 0 or from 1. Taking 0 as "
                    f'"{given.names[0]}"; if that is wrong, delete the unused last names from {given.origin}.'
                )
        return replace(by_name, numbers=tuple(range(first, first + len(names))))

    def _own_classes(self, problem_type: ProblemType, counts: Counter[str]) -> LabelSpace:
        numbers = {value: number for value in counts if (number := as_integer(value)) is not None}
        numeric_rows = sum(counts[value] for value in numbers)
        has_other_numbers = any(value not in numbers and is_number(value) for value in counts)
        # Among numbered classes an unexpected "n/a" is a bad row, unless the user has said that these are all classes.
        is_numbered = numeric_rows >= (1 if self.options.problem_type else 0.9) * counts.total()
        if is_numbered and not has_other_numbers:
            space = LabelSpace(problem_type=problem_type, names=self._numbered_classes(numbers, counts))
            if len(numbers) == len(counts):
                return space
            return replace(space, origin=f"a column of numbers (--problem_type {problem_type} makes it one)")
        if all(map(boolean_word, counts)):
            return LabelSpace(problem_type=problem_type, names=tuple(sorted({value.lower() for value in counts})))
        if problem_type == "single_label_classification":
            self._warn_of_unlikely_classes(sorted(counts))
        # SNLI and MNLI have a dash where the annotators did not agree.
        for name in (*NO_LABEL, "-"):
            if name in counts and all(other == name or other[0].isalpha() for other in counts):
                self._warn_of_unlabelled_class(name)
        return LabelSpace(problem_type=problem_type, names=tuple(sorted(counts)))

    def _numbered_classes(self, numbers: dict[str, int], counts: Counter[str]) -> tuple[str, ...]:
        """In order. Below classes that count up from 0 or 1, -100 or a rare -1 is no class: its rows are bad rows."""
        rows: Counter[int] = Counter()
        for value, number in numbers.items():
            rows[number] += counts[value]
        names = tuple(map(str, sorted(rows)))
        if self.are_folders or len(names) < 3 or names[0] not in NO_LABEL or names[1].startswith("-"):
            return names
        # A scale may start at -1, as negative, neutral and positive do. It is then about as frequent as a class.
        is_frequent = 2 * rows[-1] >= min(count for number, count in rows.items() if number >= 0)
        if names[0] == "-1" and (is_frequent or names == ("-1", "0", "1")):
            self._warn_of_unlabelled_class("-1")
            return names
        return names[1:]

    def _warn_of_unlabelled_class(self, name: str) -> None:
        self.notices.warning(
            f'{self.where} has "{name}", which counts as a class. If it stands for no label, remove those rows.'
        )

    def _warn_of_unlabelled_values(self, counts: Counter[str]) -> None:
        negative = {str(as_integer(value)) for value in counts if value.startswith("-")}
        if len(negative) == 1 and (value := negative.pop()) in NO_LABEL:
            self.notices.warning(
                f"{self.where} has {value} and no other negative value. If it stands for no label, remove those rows."
            )

    def _warn_of_near_duplicates(self) -> None:
        groups = defaultdict(list)
        for value in self.tally.values:
            if not is_number(value.strip()) and not boolean_word(value.strip()):
                key = re.sub(r"[\s_-]+|\.$", "", unicodedata.normalize("NFKC", value).strip().casefold())
                groups[key or value].append(value)
        for spellings in [group for group in groups.values() if len(group) > 1][:_FEW_CLASSES]:
            listed = " and ".join(f'"{value}" ({self.tally.values[value]:,})' for value in spellings)
            is_merged = len(set(map(normalise_label, spellings))) == 1
            outcome = "one class" if is_merged else "different classes; if they are not, make them the same"
            self.notices.warning(
                f"{self.where} has {listed}, which differ only in case or spaces. They count as {outcome}."
            )

    def _warn_of_unlikely_classes(self, names: Sequence[str]) -> None:
        if len(names) > max(_FEW_CLASSES, 0.9 * self.tally.rows):
            self.notices.warning(f"{self.where} is different in nearly every row. Check --label_column.")
        known = set(names)
        for delimiter in ",;|":
            for name in names:
                if delimiter in name and any(part.strip() in known for part in name.split(delimiter)):
                    self.notices.warning(
                        f'{self.where} has "{name}", which counts as one class. '
                        f"If it lists several labels, pass --label_delimiter '{delimiter}'."
                    )
                    return


def _find_label_list(counts: Counter[str], class_names: Collection[str]) -> tuple[str, str] | None:
    """A value that seems to list several labels, and its delimiter. 4,27 may be two classes, or a decimal."""
    unknown = [value for value in counts if value not in class_names]
    for delimiter in ",;| ":
        joined = [value for value in unknown if delimiter in value]
        for value in joined:
            if all(part.strip() in class_names for part in value.split(delimiter)):
                return value, delimiter
        if joined and (ids := _list_of_ids(counts, joined, delimiter)):
            return ids, delimiter
    return None


def _list_of_ids(counts: Counter[str], joined: list[str], delimiter: str) -> str | None:
    form = re.compile(rf"{_ID}(?:{re.escape(delimiter)} ?{_ID})*")
    ids = {value: re.findall("[0-9]+", value) for value in counts if form.fullmatch(value)}
    if sum(counts[value] for value in ids) < _MAJORITY * counts.total():
        return None
    numbers = [value for value in joined if is_number(value)]
    # No list has 0,05 or 7,7.
    if any(value not in ids or len(set(ids[value])) < len(ids[value]) for value in numbers):
        return None
    if certain := next((value for value in joined if value in ids and not is_number(value)), None):
        return certain
    # An id that comes second in one row comes first in others. Decimal places do not, but for the 5 of halves.
    firsts, seconds = {parts[0] for parts in ids.values()}, {ids[value][1] for value in numbers}
    if seconds - {"5"} and 2 * len(seconds & firsts) >= len(seconds):
        return numbers[0]
    return None
