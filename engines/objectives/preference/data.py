"""A preference dataset as the loop reads it: with its reference log-probabilities, and for KTO its partners."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from engines.data.dataset import Data, digest
from engines.errors import UsageError
from engines.system.seeds import derive

PARTNER = "KL_completion_ids"
REFERENCE = "reference_logps"

_TRL_REFERENCE_COLUMNS = ("ref_chosen_logps", "ref_rejected_logps", "ref_logps", "ref_KL_logps")
_EXAMPLES_READ_TWICE = 4


@dataclass(frozen=True, kw_only=True)
class PreferenceData(Data):
    name: str
    """The argument that it was passed as."""
    is_unpaired: bool
    reference_logps: np.ndarray | None
    """Two for each example, NaN until the reference pass fills them in. None if the loss needs no reference."""

    @classmethod
    def of(cls, data: Data, name: str, *, is_unpaired: bool, needs_reference: bool) -> "PreferenceData":
        table = np.full((len(data), 2), np.nan) if needs_reference else None
        return cls(**vars(data), name=name, is_unpaired=is_unpaired, reference_logps=table)

    def read(self, index: int, seed: int, epoch: int) -> dict[str, Any]:
        example = self._own(index, seed, epoch)
        if self.is_unpaired and PARTNER not in example:
            partner = self._own(partner_of(index, len(self), seed), seed, epoch)
            example[PARTNER] = partner["completion_ids"][: self._room_after(example["prompt_ids"])]
        if self.reference_logps is not None:
            example[REFERENCE] = self.reference_logps[index]
        return example

    def fingerprint(self) -> str:
        """Never None: the reference log-probabilities of other tokens must not be taken for these examples'."""
        return self._fingerprint

    @cached_property
    def _fingerprint(self) -> str:
        for index in range(min(len(self), _EXAMPLES_READ_TWICE)):
            first, second = (digest([self._own(index, 0, epoch)]) for epoch in (0, 1))
            if first != second and self.reference_logps is not None:
                raise UsageError(
                    f"{self.name} gives other tokens each time example {index} is read, but its reference "
                    "log-probabilities are computed only once. Make the examples ahead of training."
                )
        examples = super().fingerprint() or digest(self._own(index, 0, 0) for index in range(len(self)))
        # Another `max_length` may leave every example as it was, and still cut the partners elsewhere.
        return digest([examples, str(self._max_length)]) if self.is_unpaired else examples

    @property
    def _max_length(self) -> int | None:
        return getattr(self.dataset, "max_length", None)

    def _own(self, index: int, seed: int, epoch: int) -> dict[str, Any]:
        example, place = super().read(index, seed, epoch), f"{self.name}, example {index}"
        keys = ["prompt_ids", *(["completion_ids", "label"] if self.is_unpaired else ["chosen_ids", "rejected_ids"])]
        if not isinstance(example, Mapping) or any(example.get(key) is None for key in keys):
            found = f"one with {', '.join(map(str, example))}" if isinstance(example, Mapping) else repr(example)
            raise UsageError(f"{place} must be a dict with {', '.join(keys)}, not {found:.200}.")
        if given := [key for key in _TRL_REFERENCE_COLUMNS if key in example]:
            raise UsageError(
                f"{place} has `{given[0]}`, but a run computes its own reference log-probabilities. Remove that "
                "column, and pass ref_model if the reference is not the model that training starts from."
            )
        return dict(example)

    def _room_after(self, prompt: Any) -> int | None:
        return None if self._max_length is None else max(self._max_length - len(prompt), 1)


def partner_of(index: int, size: int, seed: int) -> int:
    """Return the other example whose answer KTO puts after this one's prompt, to estimate its KL term."""
    return (index + 1 + derive(seed, "partner", index) % max(size - 1, 1)) % size
