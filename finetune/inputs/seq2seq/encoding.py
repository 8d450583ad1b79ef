"""Turning a source or a target into token ids, between the special tokens of its model and language."""

import difflib
from collections.abc import Sequence
from typing import Any, NamedTuple

from engines.errors import UsageError
from finetune.inputs.tokenising.texts import check_characters, tokenised_characters, unsafe_truncation


class Encoded(NamedTuple):
    ids: list[int]
    is_truncated: bool
    is_empty: bool


class Side:
    """Tokenises sources, or targets. It keeps the special tokens that the tokenizer adds at the time it is made."""

    def __init__(self, tokenizer: Any, max_length: int, *, is_target: bool, prefix: str = "") -> None:
        self.max_length, self.prefix = max_length, prefix
        self._tokenizer, self._argument = tokenizer, "text_target" if is_target else "text"
        framed, bare = self._tokenise("a", add_special_tokens=True), self._tokenise("a")
        start = next(index for index in range(len(framed)) if framed[index : index + len(bare)] == bare)
        self.before, self.after = framed[:start], framed[start + len(bare) :]
        # T5Gemma's tokenizer is a decoder's, which adds no end token. Without one, generation would never stop.
        if is_target and tokenizer.eos_token_id not in (None, *self.after):
            self.after.append(tokenizer.eos_token_id)
        self._room = max_length - len(self.before) - len(self.after)
        if self._room <= len(self._tokenise(prefix)):
            flag = "--max_target_length" if is_target else "--max_source_length"
            others = "the prefix and the special tokens" if prefix else "the special tokens"
            raise UsageError(f"{flag} {max_length} leaves no room for a text beside {others}. Raise it.")

    @property
    def key(self) -> list[Any]:
        """As JSON, all that the ids depend on besides the tokenizer."""
        return [self.max_length, self.prefix, self.before, self.after]

    def encode(self, text: str) -> Encoded:
        """May raise BadRow. A truncated text keeps its special tokens."""
        check_characters(text)
        start = text[: tokenised_characters(self.max_length)]
        ids = self._tokenise(self.prefix + start)
        if len(start) < len(text) and (error := unsafe_truncation(start, ids, self.max_length)):
            raise error
        return Encoded([*self.before, *ids[: self._room], *self.after], len(ids) > self._room, not text.strip())

    def _tokenise(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        options = {"add_special_tokens": add_special_tokens, "return_attention_mask": False, "verbose": False}
        return self._tokenizer(**{self._argument: text}, **options)["input_ids"]


def is_multilingual(tokenizer: Any) -> bool:
    """Whether it marks each text with a token for its language, as those of mBART, M2M100 and NLLB do."""
    return hasattr(tokenizer, "src_lang")


def set_languages(tokenizer: Any, source_lang: str | None, target_lang: str | None) -> None:
    """Make a multilingual tokenizer add these languages' tokens. Any other tokenizer needs none."""
    if not is_multilingual(tokenizer):
        return
    # A tokenizer that was saved for one pair names its target language. The source's has a default in any case.
    if (source_lang is None or target_lang is None) and tokenizer.init_kwargs.get("tgt_lang") is None:
        raise UsageError(
            "the model is multilingual, and must be told its languages. Pass --source_lang and --target_lang, as "
            f"codes such as {', '.join(_language_codes(tokenizer)[-3:])}."
        )
    saved = tokenizer.init_kwargs
    tokenizer.tgt_lang = _code_of(target_lang or saved["tgt_lang"], tokenizer, "--target_lang")
    tokenizer.src_lang = _code_of(
        source_lang or saved.get("src_lang") or tokenizer.src_lang, tokenizer, "--source_lang"
    )


def _code_of(language: str, tokenizer: Any, flag: str) -> str:
    """The tokenizer's code for a language. It would make any other name its unknown token, with no error."""
    codes, wanted = _language_codes(tokenizer), language.casefold().replace("-", "_")
    exact = [code for code in codes if code.casefold() == wanted]
    if len(found := exact or [code for code in codes if code.strip("_").split("_")[0].casefold() == wanted]) == 1:
        return found[0]
    similar: Sequence[str] = found or [code for code in codes if code.casefold().startswith(wanted[:2])]
    similar = similar or difflib.get_close_matches(language, codes, cutoff=0)
    raise UsageError(f"{flag} {language} is not one of the model's language codes, such as {', '.join(similar[:8])}.")


def _language_codes(tokenizer: Any) -> list[str]:
    if hasattr(tokenizer, "lang_code_to_id"):
        return list(tokenizer.lang_code_to_id)
    named = tokenizer.special_tokens_map.values()
    return [token for token in tokenizer.get_added_vocab() if token not in named]
