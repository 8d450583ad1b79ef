"""A tokenizer in GGUF's terms.

A GGUF file holds no rule for splitting text, only the name of one that llama.cpp has built in. A wrong name gives other
tokens and no error, so a name is used only if the tokenizer's own steps are exactly that rule's.
"""

import json
import logging
import re
from dataclasses import dataclass
from typing import Any

from gguf import GGUFWriter, TokenType

from finetune.commands.export.gguf.chat import ChatFormat
from finetune.commands.export.gguf.llama_cpp import NeedsConverter

logger = logging.getLogger(__name__)

_SPACE = "▁"
_BYTE_TOKENS = {f"<0x{byte:02X}>" for byte in range(256)}

# The parts of the regular expressions in these models' tokenizer.json.
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3 = _WORDS + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _BLANKS
_QWEN2 = _WORDS + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _BLANKS
_TEKKEN = _CASED_WORDS + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _BLANKS

Step = tuple[Any, ...]
_STEP_FIELDS = {
    "ByteLevel": ("add_prefix_space", "use_regex"),
    "Digits": ("individual_digits",),
    "Metaspace": ("replacement", "prepend_scheme", "split"),
    "Prepend": ("prepend",),
    "Replace": ("pattern", "content"),
    "Split": ("pattern", "behavior", "invert"),
}
_GPT2_WORDS, _BYTES = ("ByteLevel", False, True), ("ByteLevel", False, False)
_MARK_SPACES = ("Replace", ("String", " "), _SPACE)


def _split_by(regex: str) -> tuple[Step, ...]:
    return ("Split", ("Regex", regex), "Isolated", False), _BYTES


# By the steps, and by whether a word that is in the vocabulary skips the merges.
_PRE_TOKENIZERS: dict[tuple[tuple[Step, ...], bool], str] = {
    ((_GPT2_WORDS,), False): "gpt-2",
    ((("Digits", True), _GPT2_WORDS), False): "smollm",
    (_split_by(_LLAMA3), True): "llama-bpe",
    (_split_by(_LLAMA3), False): "smaug-bpe",
    (_split_by(_QWEN2), False): "qwen2",
    (_split_by(_TEKKEN), True): "tekken",
}
# SentencePiece's BPE as transformers spells it, and whether a text starts with an added space.
_STARTS_WITH_SPACE: dict[tuple[Step, ...], bool] = {
    (_MARK_SPACES,): False,
    (_MARK_SPACES, ("Split", ("String", " "), "MergedWithPrevious", False)): False,
    (("Prepend", _SPACE), _MARK_SPACES): True,
    **{(("Metaspace", _SPACE, scheme, False),): scheme != "never" for scheme in ("never", "first", "always")},
}


@dataclass(frozen=True)
class Vocabulary:
    chat: ChatFormat
    pieces: dict[str, int]
    """The tokens of the BPE model, without the added ones."""
    merges: list[list[str]]
    pre_tokenizer: str | None
    """llama.cpp's name for a byte-level BPE's rule. None for SentencePiece."""
    starts_with_space: bool = False

    @classmethod
    def recognise(cls, chat: ChatFormat) -> "Vocabulary":
        backend = getattr(chat.tokenizer, "backend_tokenizer", None)
        spec = json.loads(backend.to_str()) if backend else {}
        model = spec.get("model", {})
        if model.get("type") != "BPE" or model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
            raise NeedsConverter("the tokenizer is neither a byte-level BPE nor SentencePiece's")
        # llama.cpp does not compose accents, but nearly all text comes composed.
        steps = tuple(
            step for step in (*_steps(spec["normalizer"]), *_steps(spec["pre_tokenizer"])) if step != ("NFC",)
        )
        if name := _PRE_TOKENIZERS.get((steps, model["ignore_merges"])):
            return cls(chat, model["vocab"], model["merges"], name)
        if steps in _STARTS_WITH_SPACE and model["byte_fallback"] and not model["ignore_merges"]:
            return cls(chat, model["vocab"], model["merges"], None, _STARTS_WITH_SPACE[steps])
        kinds = ", ".join(step[0] for step in steps) or "no steps"
        raise NeedsConverter(f"the tokenizer's rule for splitting text ({kinds}) is not one that is known here")

    def add_to(self, writer: GGUFWriter, size: int) -> None:
        """`size` is the number of the model's embeddings."""
        tokens, types = self._tokens(size)
        writer.add_tokenizer_model("gpt2" if self.pre_tokenizer else "llama")
        writer.add_tokenizer_pre(self.pre_tokenizer or "default")
        writer.add_token_list(tokens)
        writer.add_token_types(types)
        if self.pre_tokenizer:
            # llama.cpp needs at least one merge. No text has this pair, since these are not characters of bytes.
            writer.add_token_merges([" ".join(pair) for pair in self.merges] or [f"{_SPACE} {_SPACE}"])
        else:
            writer.add_token_scores(self._scores(tokens))
            writer.add_add_space_prefix(self._adds_space())
        self._add_special_tokens(writer)
        if templates := self.chat.jinja_templates():
            writer.add_chat_template([{"name": name, "template": source} for name, source in templates.items()])

    def _tokens(self, size: int) -> tuple[list[str], list[TokenType]]:
        tokenizer, stops = self.chat.tokenizer, self.chat.stop_ids
        known = {number: (piece, TokenType.NORMAL) for piece, number in self.pieces.items()}
        if self.pre_tokenizer is None:
            known |= {self.pieces[piece]: (piece, TokenType.BYTE) for piece in _BYTE_TOKENS & self.pieces.keys()}
        merged_blanks = self._merged_blanks()
        for number, token in tokenizer.added_tokens_decoder.items():
            if token.special or number in stops:
                known[number] = token.content, TokenType.CONTROL
            elif token.content not in merged_blanks:
                known[number] = token.content, TokenType.USER_DEFINED
        if beyond := [text for number, (text, _) in sorted(known.items()) if number >= size]:
            logger.warning("%d tokens have no embedding, such as %r, and are left out.", len(beyond), beyond[0])
        if stripping := [t.content for t in tokenizer.added_tokens_decoder.values() if t.lstrip or t.rstrip]:
            logger.warning("The tokenizer drops the spaces around %r, and llama.cpp keeps them.", stripping[0])
        # Many models have more embeddings than tokens.
        entries = [known.get(number, (f"[PAD{number}]", TokenType.UNUSED)) for number in range(size)]
        return [text for text, _ in entries], [kind for _, kind in entries]

    def _merged_blanks(self) -> set[str]:
        """Return the runs of blanks that are best left to the merges, although Gemma lists them as added tokens.

        Text has plain spaces, so it never matches a run of marked ones. And Ollama takes the first added token that
        matches, not the longest, so it would split every run of line breaks. Merges give the same runs, unless they
        also join that blank to something else.
        """
        joined = {letter for piece in self.pieces if len(set(piece)) > 1 for letter in piece}
        runs = (piece for piece in self.pieces if len(set(piece)) == 1)
        return {run for run in runs if run[0] == _SPACE or (run.isspace() and run[0] not in joined)}

    def _scores(self, tokens: list[str]) -> list[float]:
        """SentencePiece joins the pair whose result scores highest, so the order of the merges gives the scores."""
        first_merge = {left + right: rank for rank, (left, right) in reversed(list(enumerate(self.merges)))}
        return [-float(first_merge.get(token, len(self.merges))) for token in tokens]

    def _adds_space(self) -> bool:
        """llama.cpp adds a space at the start and after every added token, or nowhere. Take what fits the chats.

        Mistral's tokenizer adds one only at the very start, where its chats have a BOS and so get none.
        """
        if not self.starts_with_space or (sample := self.chat.sample) is None:
            return self.starts_with_space
        trained = self.chat.tokenizer.encode(sample, add_special_tokens=False)
        for adds_space in (True, False):
            if self._as_in_llama_cpp(sample, adds_space) == trained:
                return adds_space
        logger.warning(
            "llama.cpp cannot add spaces to a chat just where this tokenizer does, so some tokens will differ."
        )
        return True

    def _as_in_llama_cpp(self, text: str, adds_space: bool) -> list[int]:
        tokenizer, ids = self.chat.tokenizer, []
        added = {token: number for token, number in tokenizer.get_added_vocab().items() if token in text}
        markers = "|".join(map(re.escape, sorted(added, key=len, reverse=True)))
        for part in filter(None, re.split(f"({markers})", text) if added else [text]):
            if part in added:
                ids.append(added[part])
            else:
                marked = (f" {part}" if adds_space else part).replace(" ", _SPACE)
                ids += [token.id for token in tokenizer.backend_tokenizer.model.tokenize(marked)]
        return ids

    def _add_special_tokens(self, writer: GGUFWriter) -> None:
        tokenizer, stops = self.chat.tokenizer, self.chat.stop_ids
        for add, number in (
            (writer.add_bos_token_id, tokenizer.bos_token_id),
            # This is also the template's `eos_token`, so the token that ends a turn cannot take its place.
            (writer.add_eos_token_id, tokenizer.eos_token_id),
            (writer.add_unk_token_id, tokenizer.unk_token_id),
            (writer.add_pad_token_id, tokenizer.pad_token_id),
        ):
            if number is not None:
                add(number)
        writer.add_add_bos_token(self.chat.adds_bos)
        writer.add_add_eos_token(False)
        others = [number for number in stops if number != tokenizer.eos_token_id]
        for add, number in zip((writer.add_eot_token_id, writer.add_eom_token_id), others, strict=False):
            add(number)
        if left_over := tokenizer.convert_ids_to_tokens(others[2:]):
            logger.warning("llama.cpp reads three stop tokens from a file, so it may not stop at %s.", left_over)
        # Ollama reads this list.
        writer.add_array("tokenizer.ggml.eos_token_ids", stops)


def _steps(stage: dict[str, Any] | None) -> list[Step]:
    """Flatten a normalizer or pre-tokenizer of tokenizer.json to the types and settings that decide the tokens."""
    if stage is None:
        return []
    if stage["type"] == "Sequence":
        return [step for part in stage.get("normalizers", stage.get("pretokenizers", ())) for step in _steps(part)]
    values = (stage[field] for field in _STEP_FIELDS.get(stage["type"], ()))
    return [(stage["type"], *(next(iter(value.items())) if isinstance(value, dict) else value for value in values))]
