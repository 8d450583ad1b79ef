"""The prompts that a causal LM completes, for its report and for its metrics."""

from collections.abc import Mapping

import numpy as np

from engines.data import DOCUMENT_LENGTHS, IGNORE_INDEX

_PROMPT_TOKENS_OF_PLAIN_TEXT = 32


def prompt_and_completion(example: Mapping[str, np.ndarray]) -> tuple[list[int], list[int]]:
    """Split an example at its first trained token. If all tokens are trained, the start of the text is the prompt."""
    document = _longest_document(example)
    ids, is_trained = example["input_ids"][document].tolist(), example["labels"][document] != IGNORE_INDEX
    start = int(is_trained.argmax())
    start = start if start > 1 else max(min(len(ids) // 2, _PROMPT_TOKENS_OF_PLAIN_TEXT), 1)
    length = int(np.append(is_trained[start:], False).argmin())
    return ids[:start], ids[start : start + length]


def prompt_and_last_answer(example: Mapping[str, np.ndarray]) -> tuple[list[int], list[int]] | None:
    """A chat's prompt has all of its earlier turns. None if all tokens are trained, so that there is no prompt."""
    document = _longest_document(example)
    ids, is_trained = example["input_ids"][document].tolist(), example["labels"][document] != IGNORE_INDEX
    edges = np.flatnonzero(np.diff(is_trained, prepend=False, append=False))
    if not len(edges) or edges[-2] <= 1:
        return None
    return ids[: edges[-2]], ids[edges[-2] : edges[-1]]


def _longest_document(example: Mapping[str, np.ndarray]) -> slice:
    if (lengths := example.get(DOCUMENT_LENGTHS)) is None:
        return slice(None)
    start = lengths[: lengths.argmax()].sum()
    return slice(start, start + lengths.max())
