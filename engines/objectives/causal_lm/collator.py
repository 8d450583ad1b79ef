"""Collates token sequences into micro-batches: packed into one row, or padded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from engines.data import DOCUMENT_LENGTHS, IGNORE_INDEX
from engines.data.batch import EXAMPLE_LENGTHS, Batch, Collator
from engines.errors import UsageError
from engines.kernels.attention.packed import Documents
from engines.objectives.base import refuse_unknown_tokens


@dataclass(frozen=True)
class TokenCollator(Collator):
    """An example is one document, unless it has `document_lengths`. No document attends to another."""

    packed: bool = False
    vocabulary: int | None = None
    longest_shared: int | None = None

    @property
    def separates_documents(self) -> bool:
        """Padding a block's many short documents to its one long one would multiply its tokens."""
        return not self.packed or self.longest_shared is not None

    def documents(self, example: Any, number: int) -> list[Any]:
        ids, labels = self._tokens(example, number)
        if example.get(DOCUMENT_LENGTHS) is None:
            return [{"input_ids": ids, "labels": labels}]
        lengths = _checked_lengths(example[DOCUMENT_LENGTHS], len(ids), number)
        pairs = zip(ids.split(lengths), labels.split(lengths), strict=True)
        return [{"input_ids": own_ids, "labels": own_labels} for own_ids, own_labels in pairs]

    def length(self, example: Any) -> int:
        if not isinstance(example, Mapping) or "input_ids" not in example:
            return 1
        mask = example.get("attention_mask")
        return len(example["input_ids"]) if mask is None else int(torch.as_tensor(mask).count_nonzero())

    def collate(self, examples: Sequence[Any], numbers: Sequence[int]) -> Batch:
        by_example = list(map(self.documents, examples, numbers))
        documents = [document for own in by_example for document in own]
        batch = self._of_documents([each["input_ids"] for each in documents], [each["labels"] for each in documents])
        if len(documents) == len(examples):
            return batch
        lengths = [list(map(self.length, own)) for own in by_example]
        for own, number in zip(lengths, numbers, strict=True):
            self._check_may_share(own, number)
        return replace(batch, extras={**batch.extras, EXAMPLE_LENGTHS: list(map(sum, lengths))})

    def from_collated(self, collated: Any, numbers: Sequence[int]) -> Batch:
        if not isinstance(collated, Mapping) or not isinstance(collated.get("input_ids"), Tensor):
            raise UsageError("the collator must return a dict with an `input_ids` tensor.")
        inputs = dict(collated)
        ids, mask = inputs["input_ids"], inputs.get("attention_mask")
        is_real = (
            mask.bool() if mask is not None and mask.shape == ids.shape else torch.ones_like(ids, dtype=torch.bool)
        )
        labels = inputs.pop("labels", ids).masked_fill(~is_real, IGNORE_INDEX)
        # After left padding, the first real token has nothing to be predicted from.
        labels[:, 1:].masked_fill_(~is_real[:, :-1], IGNORE_INDEX)
        return _batch(inputs, labels, int(is_real.sum()))

    def _check_may_share(self, lengths: Sequence[int], number: int) -> None:
        if self.longest_shared is not None and len(lengths) > 1 and max(lengths) > self.longest_shared:
            raise UsageError(
                f"example {number} has a document of {max(lengths):,} tokens, which this model must run apart from "
                "the example's other documents. That needs `document_lengths` in every example, and does not combine "
                "with --activation_compression delta."
            )

    def _of_documents(self, ids: list[Tensor], labels: list[Tensor]) -> Batch:
        lengths = [len(row) for row in ids]
        if not self.packed:
            padded_labels = pad_sequence(labels, batch_first=True, padding_value=IGNORE_INDEX)
            return _batch(padded_inputs(ids), padded_labels, sum(lengths))
        joined = torch.cat(labels)
        # A document's first token must not be predicted from its neighbour's last.
        joined[list(accumulate(lengths[:-1], initial=0))] = IGNORE_INDEX
        inputs = {"input_ids": torch.cat(ids)[None], **Documents.model_inputs(lengths)}
        return _batch(inputs, joined[None], sum(lengths))

    def _tokens(self, example: Any, number: int) -> tuple[Tensor, Tensor]:
        """Return an example's ids and labels, without any padding that it came with."""
        if not isinstance(example, Mapping) or "input_ids" not in example:
            raise UsageError(f"example {number} must be a dict with `input_ids`, not {str(example)[:60]}.")
        ids = torch.as_tensor(example["input_ids"]).long()
        columns = {"labels": ids, "attention_mask": torch.ones_like(ids)}
        for name in columns:
            if example.get(name) is not None:
                columns[name] = torch.as_tensor(example[name]).long()
            if ids.ndim != 1 or columns[name].shape != ids.shape:
                raise UsageError(
                    f"example {number}: `input_ids` has shape {tuple(ids.shape)} and `{name}` "
                    f"{tuple(columns[name].shape)}. Both must be flat and equally long; labels are not shifted."
                )
        is_real = columns["attention_mask"].bool()
        ids, labels = ids[is_real], columns["labels"][is_real]
        if not len(ids):
            raise UsageError(f"example {number} has no tokens.")
        used = torch.cat([ids, labels[labels != IGNORE_INDEX]])
        refuse_unknown_tokens(used, self.vocabulary, number)
        return ids, labels


def _checked_lengths(given: Any, tokens: int, number: int) -> list[int]:
    lengths = given.tolist() if hasattr(given, "tolist") else given
    is_valid = isinstance(lengths, list | tuple) and all(isinstance(each, int) and each > 0 for each in lengths)
    if not is_valid or sum(lengths) != tokens:
        raise UsageError(
            f"example {number}: `{DOCUMENT_LENGTHS}` must be positive integers that add up to its {tokens:,} tokens, "
            f"not {lengths!r:.60}."
        )
    return list(lengths)


def padded_inputs(texts: Sequence[Tensor]) -> dict[str, Any]:
    """Return the model's inputs with a row for each text, padded on the right."""
    lengths = [len(ids) for ids in texts]
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    return {"input_ids": pad_sequence(list(texts), batch_first=True), "attention_mask": mask.long()}


def shifted(labels: Tensor) -> Tensor:
    """Return the label that each position predicts: the next one."""
    return torch.nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORE_INDEX)


def _batch(inputs: dict[str, Any], labels: Tensor, tokens: int) -> Batch:
    following = shifted(labels).flatten()
    positions = (following != IGNORE_INDEX).nonzero().squeeze(1)
    return Batch(inputs, labels, len(positions), tokens, {"positions": positions, "next_tokens": following[positions]})
