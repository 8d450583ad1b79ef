"""One set of classes for all the sources of a mixture, each of which may number them in its own way."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from engines.errors import UsageError
from finetune.inputs.labels.cells import normalise_label
from finetune.inputs.labels.label_scan import LabelScan, LabelTally
from finetune.inputs.labels.label_space import LabelSpace, as_integer, boolean_word
from finetune.inputs.labels.numbers import is_number
from finetune.inputs.rows import Notices

_NO_COMMON_NUMBERS = "the mixture, whose sources number their classes differently, so write the labels as names"


def shared_label_spaces(
    scans: Sequence[LabelScan], model_labels: Sequence[str] = ()
) -> tuple[LabelSpace, list[LabelSpace]]:
    """The space for files that have no class names of their own, and each source's. All have the same names.

    Sources that come with the same class names, or with none, are scanned as if they were one file, so a source may
    have a single class. Otherwise classes are matched by name, and the numbers of a source stand for its own names.
    """
    _check_label_columns(scans)
    groups: dict[tuple[str, ...] | None, list[LabelScan]] = {}
    for scan in scans:
        groups.setdefault(_given_names(scan), []).append(scan)
    named = {names: _pooled(group).label_space() for names, group in groups.items() if names is not None}
    if len(groups) > 1 and all(space.names and not space.is_multi_hot for space in named.values()):
        common, spaces = _united(named, groups.get(None, []), model_labels)
        _warn_of_other_case(common.names, scans[0].notices)
        return common, [spaces.get(_given_names(scan), common) for scan in scans]
    if len({space.names for space in named.values()}) > 1:
        first, second, *_ = (groups[names][0].where for names in named)
        raise UsageError(f"{first} and {second} have different classes. Name the same ones with --class_file.")
    pooled = _pooled(scans)
    common = pooled.label_space()
    if common.problem_type == "regression":
        # Each source has its own decimal mark.
        own = (replace(scan, options=replace(scan.options, problem_type="regression")) for scan in scans)
        return common, [scan.label_space() for scan in own]
    if not common.numbers:
        _refuse_numbers_among_names(scans)
    return common, [common] * len(scans)


def _given_names(scan: LabelScan) -> tuple[str, ...] | None:
    return None if scan.given is None else scan.given.names


def _pooled(scans: Sequence[LabelScan]) -> LabelScan:
    tally = LabelTally()
    for scan in scans:
        tally.update(scan.tally)
    stated: dict[str, Any] = {
        flag: next((value for scan in scans if (value := getattr(scan.options, flag)) is not None), None)
        for flag in ("problem_type", "decimal_comma")
    }
    return replace(
        scans[0],
        tally=tally,
        options=replace(scans[0].options, **stated),
        given=next((scan.given for scan in scans if scan.given is not None), None),
        where=" with ".join(scan.where for scan in scans),
        are_folders=all(scan.are_folders for scan in scans),
    )


def _united(
    named: dict[tuple[str, ...], LabelSpace], unnamed: Sequence[LabelScan], model_labels: Sequence[str]
) -> tuple[LabelSpace, dict[tuple[str, ...] | None, LabelSpace]]:
    """The named classes in the order of their sources, and then the other sources' new ones."""
    first, *others = named.values()
    known = dict.fromkeys(name for space in named.values() for name in space.names)
    new = {label for scan in unnamed for label in _new_classes(scan, known, are_numbered=bool(first.numbers))}
    names = (*known, *sorted(new))
    if set(model_labels).issuperset(names):
        names = tuple(model_labels)
    is_multi_label = any(space.problem_type == "multi_label_classification" for space in named.values())
    is_multi_label |= any(scan.tally.list_lengths and not scan.options.problem_type for scan in unnamed)
    is_multi_label |= any(scan.options.problem_type == "multi_label_classification" for scan in unnamed)
    united = LabelSpace(
        problem_type="multi_label_classification" if is_multi_label else first.problem_type, names=names
    )

    def with_numbers_of(space: LabelSpace) -> LabelSpace:
        numbers = dict(zip(space.names, space.numbers, strict=False))
        return replace(united, numbers=tuple(map(numbers.get, names)) if numbers else (), origin=space.origin)

    agree = all((space.names, space.numbers) == (first.names, first.numbers) for space in others)
    common = with_numbers_of(first) if agree else replace(united, origin=_NO_COMMON_NUMBERS)
    return common, {given: with_numbers_of(space) for given, space in named.items()}


def _new_classes(scan: LabelScan, known: dict[str, None], *, are_numbered: bool) -> set[str]:
    new = set()
    for label in map(normalise_label, scan.tally.values):
        if label in known or (are_numbered and as_integer(label) is not None):
            continue
        if (is_number(label) and as_integer(label) is None and not label.isdecimal()) or scan.tally.has_too_many:
            raise UsageError(f'{scan.where} has values like "{label:.60}", but another source has classes.')
        new.add(boolean_word(label) or label)
    return new - known.keys()


def _warn_of_other_case(names: Sequence[str], notices: Notices) -> None:
    first_spelling: dict[str, str] = {}
    for name in names:
        if (other := first_spelling.setdefault(name.casefold(), name)) != name:
            notices.warning(
                f'The sources have "{other}" and "{name}", which count as different classes. If they are not, make '
                "them the same."
            )


def _check_label_columns(scans: Sequence[LabelScan]) -> None:
    """Where each class has a column, the columns' names are the classes."""
    columns = {scan.options.label_column for scan in scans}
    if len(columns) > 1 and any(len(names) > 1 for names in columns):
        raise UsageError("with a column for each label, all sources need the same label_column, in the same order.")


def _refuse_numbers_among_names(scans: Sequence[LabelScan]) -> None:
    """0 and 1 in one source and "no" and "yes" in another are two classes, not four."""
    kinds = {}
    for scan in scans:
        is_integer = {as_integer(normalise_label(value)) is not None for value in scan.tally.values}
        if len(is_integer) == 1 and not scan.are_folders and len(scan.options.label_column) < 2:
            kinds[is_integer.pop()] = scan.where
    if len(kinds) == 2 and scans[0].given is None:
        raise UsageError(
            f"{kinds[True]} numbers its classes, but {kinds[False]} names them. List the names in the order of their "
            "numbers, in a --class_file."
        )
