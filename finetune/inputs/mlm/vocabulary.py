"""What masking needs to know of a tokenizer: its special tokens, and which tokens make up one word."""

import unicodedata
from typing import Any, NamedTuple

import numpy as np

from engines.errors import UsageError
from engines.objectives.masked_lm.masking import Masking, WordPieces
from finetune.inputs.mlm.options import MaskingOptions
from finetune.inputs.tokenising.texts import eos_id, tokenise

# What a part of a character's bytes decodes to.
_INCOMPLETE = "\ufffd"


class Frame(NamedTuple):
    """The special tokens that a tokenizer puts around a text, and the one that stands between joined texts."""

    before: list[int]
    after: list[int]
    separator: int

    @classmethod
    def of(cls, tokenizer: Any) -> "Frame":
        encoded = tokenizer("a", return_special_tokens_mask=True)
        ids, is_special = encoded["input_ids"], encoded["special_tokens_mask"]
        before, after = ids[: is_special.index(0)], ids[len(ids) - is_special[::-1].index(0) :]
        separator = after[-1] if after else tokenizer.sep_token_id
        return cls(before, after, eos_id(tokenizer) if separator is None else separator)

    def room_in(self, max_length: int) -> int:
        """The number of a text's own tokens that fit in an example."""
        if max_length <= (size := len(self.before) + len(self.after)):
            raise UsageError(f"--max_length {max_length} leaves no room for text. It must be at least {size + 1}.")
        return max_length - size


def mask_id(tokenizer: Any) -> int:
    if tokenizer.mask_token_id is None:
        raise UsageError("the tokenizer has no mask token. Name one that has, with --tokenizer_name.")
    return tokenizer.mask_token_id


def masking_for(options: MaskingOptions, tokenizer: Any) -> Masking:
    is_ordinary = np.ones(len(tokenizer), bool)
    is_ordinary[tokenizer.all_special_ids] = False
    return Masking(
        mask_id=mask_id(tokenizer),
        is_ordinary=is_ordinary,
        probability=options.mlm_probability,
        mask_share=options.mask_replace_prob,
        random_share=options.random_replace_prob,
        word_pieces=word_pieces(tokenizer) if options.whole_word_mask else None,
    )


def word_pieces(tokenizer: Any) -> WordPieces:
    """Decode each token after another, which shows whether a space comes between, whatever the tokenizer's notation.

    Words are then found from the ids alone, so one cache serves with and without --whole_word_mask.
    """
    anchor = tokenise(tokenizer, ["a"])["input_ids"][0]
    pairs = [anchor, *([*anchor, token] for token in range(len(tokenizer)))]
    start, *decoded = tokenizer.batch_decode(pairs, clean_up_tokenization_spaces=False)
    texts = [text.removeprefix(start) for text in decoded]
    # SentencePiece starts a word with a token that is only a space, if it has no longer one.
    joins_next = [text in ("", " ") or _is_of_word(text[-1]) for text in texts]
    return WordPieces(np.array([bool(text) and _is_of_word(text[0]) for text in texts]), np.array(joins_next))


def _is_of_word(character: str) -> bool:
    """Letters, marks and numbers. As for BERT, a Han character is a word, since no space says where longer ones end."""
    if character == _INCOMPLETE:
        return True
    is_han = unicodedata.name(character, "").startswith("CJK")
    return unicodedata.category(character)[0] in "LMN" and not is_han
