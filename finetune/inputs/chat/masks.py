"""Loss masks: reading them from a message, and locating the masked text in the rendered chat."""

import itertools
from typing import Any

from finetune.inputs.chat.records import BadRow, Span, without
from finetune.inputs.chat.report import Findings, RowNotice, unread
from finetune.inputs.chat.spellings import meaning_of, translate
from finetune.inputs.chat.values import as_boolean, read_list, shown


def pop_mask(keys: dict[str, Any]) -> bool | None:
    """Take out the keys that say whether to train. False if any says no, and None if there is none."""
    switches = []
    for key, value in list(keys.items()):
        meaning = meaning_of("mask", key)
        if meaning is None:
            continue
        switch = as_switch(value)
        if switch is None and meaning == "weight":
            raise BadRow(f'has "{key}" {shown(value)}, which must be 0 or 1: a token is either trained or not.')
        # Another value, such as a "loss" that was measured, is left to be reported like any unknown key.
        if switch is not None:
            del keys[key]
            switches.append(not switch if meaning == "inverted_switch" else switch)
    return all(switches) if switches else None


def split_by_offsets(text: str, ranges: Any, findings: Findings) -> list[tuple[str, bool]]:
    """Pieces of the text, and whether each is trained. As in Axolotl, a range includes its end; gaps are context."""
    trained = []
    for item in read_list(ranges, "has offsets that"):
        known, rest = translate("offsets", item) if isinstance(item, dict) else ({}, {})
        first, last, is_trained = known.get("first"), known.get("last"), pop_mask(rest)
        if not isinstance(first, int) or not isinstance(last, int) or is_trained is None:
            raise BadRow(f'has a range without "begin_offset", "end_offset" and "train": {shown(item)}.')
        if not 0 <= first <= min(last, len(text)):
            raise BadRow(f"has a range from {first} to {last}, which does not lie in its {len(text):,} characters.")
        findings.update(unread(RowNotice.UNREAD_KEY, rest))
        if is_trained:
            trained.append((first, min(last + 1, len(text))))
    gaps = without([(0, len(text))], sorted(trained))
    bounds = [0, *itertools.chain.from_iterable(gaps), len(text)]
    return [(text[start:end], number % 2 == 0) for number, (start, end) in enumerate(itertools.pairwise(bounds))]


def find_masked(source: str, masked: list[Span], text: str, within: Span) -> list[Span] | None:
    """Where the `masked` spans of a message's `source` stand in `text`, where the message ends at the end of `within`.

    Templates trim a text, reformat its reasoning or drop it, so the two are compared from their ends, and white
    space may differ. None if what was rewritten is masked in part only.
    """
    start, end = within
    body = source.rstrip()
    places = [end] * (len(source) + 1)
    if text.startswith(source[len(body) :], end):
        places[len(body) :] = range(end, end + len(source) - len(body) + 1)

    matched, at = len(body), end
    while matched:
        character, before = body[matched - 1], at
        while not character.isspace() and before > start and text[before - 1].isspace():
            before -= 1
        if before > start and text[before - 1] == character:
            at = before - 1
        elif not character.isspace():
            break
        matched -= 1
        places[matched] = at

    spans = [(places[max(first, matched)], places[last]) for first, last in masked if last > matched]
    is_rewritten = matched > 0 and text[start:at].strip()
    if not is_rewritten or masked[0][0] >= matched:
        return spans
    if any(source[first:last].strip() for first, last in without([(0, matched)], masked)):
        return None
    return [(start, at), *spans]


def as_switch(value: Any) -> bool | None:
    """True or false, also as 1 or 0. None for anything else."""
    if value in (0, 1, "0", "1"):
        return value in (1, "1")
    return as_boolean(value)
