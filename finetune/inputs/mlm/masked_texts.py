"""The texts whose masks `finetune predict` is to fill."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from finetune.inputs.chat.records import BadRow
from finetune.inputs.classify.unlabelled import Texts
from finetune.inputs.mlm.vocabulary import Frame, mask_id
from finetune.inputs.readers.reading import MAX_TOKENISED_CHARACTERS
from finetune.inputs.rows import Row, RowErrors
from finetune.inputs.tokenising.texts import check_characters, tokenise
from finetune.inputs.tokenising.windows import overlapping_windows

_USUAL_MASKS = ("[MASK]", "<mask>")


@dataclass(frozen=True)
class MaskedText:
    parts: list[str]
    """The text around the masks: one more than there are masks."""
    windows: list[dict[str, np.ndarray]]
    """Its examples. Each has the `input_ids` of a window, and says which of the masks in it are its `own` to fill."""


@dataclass(frozen=True)
class MaskedTexts:
    texts: Texts
    tokenizer: Any
    max_length: int
    advice: str

    def __iter__(self) -> Iterator[tuple[Row, MaskedText | None]]:
        """Each row with its text. One with no mask is a bad row; if those are skipped, it comes with None."""
        errors = RowErrors(self.texts.skip_bad_rows, self.texts.notices, advice=self.advice)
        frame = Frame.of(self.tokenizer)
        spellings = re.compile("|".join(map(re.escape, (self.tokenizer.mask_token, *_USUAL_MASKS))))
        for row, cells in self.texts:
            text = None
            try:
                if cells is not None:
                    text = self._encoded(spellings.split(cells[0]), frame)
                    errors.add_good(row.place)
            except BadRow as error:
                errors.add(row.place, str(error))
            yield row, text
        errors.finish()

    def _encoded(self, parts: list[str], frame: Frame) -> MaskedText:
        mask, text = mask_id(self.tokenizer), self.tokenizer.mask_token.join(parts)
        if len(parts) == 1:
            raise BadRow(f"the text has no {self.tokenizer.mask_token} to fill")
        if len(text) > MAX_TOKENISED_CHARACTERS:
            raise BadRow(f"a text may have {MAX_TOKENISED_CHARACTERS:,} characters, and this has more. Split it.")
        check_characters(text)
        ids, room = np.array(tokenise(self.tokenizer, [text])["input_ids"][0]), frame.room_in(self.max_length)
        if (found := np.count_nonzero(ids == mask)) != len(parts) - 1:
            raise BadRow(f"the text has {len(parts) - 1} masks, but the tokenizer finds {found}")
        windows = []
        for start, stop, (first, last) in overlapping_windows(len(ids), room, room // 2):
            masks = start + np.flatnonzero(ids[start:stop] == mask)
            if (own := (first <= masks) & (masks < last)).any():
                windows.append({"input_ids": np.array([*frame.before, *ids[start:stop], *frame.after]), "own": own})
        return MaskedText(parts, windows)
