"""Giving texts to a tokenizer: how they end, and how long they may be."""

from typing import Any

from engines.errors import UsageError
from finetune.inputs.chat.records import BadRow
from finetune.inputs.readers.reading import MAX_TOKENISED_CHARACTERS

MAX_CHAT_CHARACTERS = 10_000_000
"""The limit for a chat or a pair, which is rendered in full several times."""
# Enough rows to be worth sending to a worker, and few enough long ones that memory stays small.
BATCH_ROWS = 256
BATCH_CHARACTERS = 400_000

_CHARACTERS_PER_TOKEN = 16
# Truncating a text may change its last few tokens.
_UNSURE_TOKENS = 100


def tokenise(tokenizer: Any, texts: list[str]) -> Any:
    """The tokenizer's output for the texts alone, with no token added."""
    return tokenizer(
        texts, add_special_tokens=False, return_attention_mask=False, return_token_type_ids=False, verbose=False
    )


def eos_id(tokenizer: Any) -> int:
    if tokenizer.eos_token_id is None:
        raise UsageError("the tokenizer has no EOS token to end a text with. Name another with --tokenizer_name.")
    return tokenizer.eos_token_id


def up_to_eos(text: str, tokenizer: Any) -> str:
    """Text that a template has formatted ends with a line break after its EOS, and would get a second EOS."""
    eos, stripped = tokenizer.eos_token, text.rstrip()
    return stripped if eos and stripped.endswith(eos) else text


def tokenised_characters(tokens: int) -> int:
    """The most characters that the tokenizer is given at once, where this many tokens are wanted."""
    return max(MAX_TOKENISED_CHARACTERS, _CHARACTERS_PER_TOKEN * tokens)


def unsafe_truncation(start: str, ids: list[int], max_length: int) -> BadRow | None:
    """The error for a text whose `start`, which alone was tokenised, may not give its first `max_length` tokens."""
    if len(ids) >= max_length + _UNSURE_TOKENS:
        return None
    return BadRow(
        f"its first {len(start):,} characters, which are all that is tokenised, give too few tokens to truncate it "
        "safely. Split it."
    )


def check_characters(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadRow(f"the text holds {text[error.start]!a}, which is half of a character.") from None
