"""From records to token ids and the spans of them that are trained. This is the work that runs in parallel."""

import bisect
import functools
import json
from collections.abc import Collection, Iterator, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from engines.errors import UsageError
from finetune.inputs.chat.records import (
    BadRow,
    Chat,
    Completion,
    Document,
    Formatted,
    Pretokenised,
    Record,
    Span,
    shared_length,
    size_of,
    without,
)
from finetune.inputs.chat.report import RowNotice, Unread
from finetune.inputs.chat.template import Template, leading_ids
from finetune.inputs.chat.turns import ChatRenderer
from finetune.inputs.clm.entries import Entry
from finetune.inputs.readers.reading import MAX_TOKENISED_CHARACTERS
from finetune.inputs.rows import SPREADSHEET_ERRORS, Place

MAX_CHAT_CHARACTERS = 10_000_000
"""The limit for a chat or a pair, which is rendered in full several times."""
_CHARACTERS_PER_TOKEN = 16
# Truncating a text may change its last few tokens.
_UNSURE_TOKENS = 100
_MAX_RENDERERS = 64


class Encoded(NamedTuple):
    kind: type[Record]
    ids: list[int]
    trained: list[Span]
    stop_ids: Collection[int] = ()
    """The tokens in `trained` with which the model learns to end its output."""
    findings: Collection[RowNotice | Unread] = ()
    continues: bool = False
    """Whether more of the same document follows."""


class _Text(NamedTuple):
    """A record as the one string that is tokenised, with spans in characters."""

    text: str
    spans: list[Span]
    findings: Collection[RowNotice | Unread] = ()
    masked: Sequence[Span] = ()
    """No token with a character in these is trained, even if it has another in `spans`."""
    stop_ids: frozenset[int] = frozenset()
    is_truncated: bool = False


class RecordEncoder:
    def __init__(self, tokenizer: Any, template: Template | None, max_length: int) -> None:
        self._tokenizer = tokenizer
        self._template = template
        self._max_length = max_length
        self._leading = leading_ids(tokenizer)
        self._added = {i: token.content for i, token in tokenizer.added_tokens_decoder.items()}
        self._special = frozenset(i for i, token in tokenizer.added_tokens_decoder.items() if token.special)
        self._renderers: dict[str, ChatRenderer] = {}

    def __call__(self, entries: list[Entry]) -> list[tuple[Place | str, Encoded | BadRow]]:
        texts: dict[int, _Text] = {}
        results: dict[int, Encoded | BadRow] = {}
        for index, (_, record, findings) in enumerate(entries):
            if isinstance(record, BadRow):
                results[index] = record
            elif isinstance(record, Pretokenised):
                stop_ids = self._special & {record.ids[end - 1] for _, end in record.trained}
                results[index] = Encoded(Pretokenised, record.ids, record.trained, stop_ids, findings)
            else:
                try:
                    texts[index] = _checked(self._text(record))
                except BadRow as error:
                    results[index] = error
        if texts:
            batch = self._tokenise([text.text for text in texts.values()])
            for number, (index, text) in enumerate(texts.items()):
                offsets = batch.encodings[number].offsets if batch.encodings else None
                results[index] = self._encoded(entries[index], text, batch["input_ids"][number], offsets)
        return [(entry.place, results[index]) for index, entry in enumerate(entries)]

    @functools.cached_property
    def _default_renderer(self) -> ChatRenderer:
        """Made at the first chat, so that a broken template does not stop a run on plain text."""
        if self._template is None:
            raise UsageError("--chat_template none: the data holds chats, which need a template. Leave the flag out.")
        return ChatRenderer(self._template, self._tokenizer)

    def _renderer(self, chat: Chat) -> ChatRenderer:
        """A template's variables can change how it opens and closes a turn, so each set has its own renderer."""
        if not chat.template_kwargs or self._template is None:
            return self._default_renderer
        key = json.dumps(chat.template_kwargs, default=str)
        if key not in self._renderers:
            if len(self._renderers) == _MAX_RENDERERS:
                self._renderers.clear()
            template = self._template.with_kwargs(chat.template_kwargs, self._tokenizer)
            try:
                self._renderers[key] = ChatRenderer(template, self._tokenizer)
            except UsageError as error:
                # If the template also fails without the row's variables, this raises and stops the run.
                _ = self._default_renderer
                raise BadRow(f'with its "chat_template_kwargs", {error}') from None
        return self._renderers[key]

    @functools.cached_property
    def _eos(self) -> int:
        if self._tokenizer.eos_token_id is None:
            raise UsageError("the tokenizer has no EOS token to end a text with. Name another with --tokenizer_name.")
        return self._tokenizer.eos_token_id

    def _text(self, record: Document | Completion | Formatted | Chat) -> _Text:
        if not isinstance(record, Document) and size_of(record) > MAX_CHAT_CHARACTERS:
            raise BadRow(
                f"a chat or a pair may have {MAX_CHAT_CHARACTERS:,} characters, and this has more. Split it, or give "
                'a document the column "text".'
            )
        match record:
            case Chat():
                renderer = self._renderer(record)
                rendered = renderer.render(record)
                masked, stop_ids = _stripped(rendered.text, rendered.masked), renderer.delimiters.stop_ids
                return self._truncated(_Text(rendered.text, rendered.trained, rendered.findings, masked, stop_ids))
            case Formatted(text, masked):
                trained = without([(0, len(text))], masked)
                return self._truncated(_Text(text, trained, (), _stripped(text, masked), self._special))
            case Completion(prompt, completion) if completion.strip():
                text = prompt + self._up_to_eos(completion)
                return self._truncated(_Text(text, [(len(prompt), len(text))]))
            case Document(text, before, after) if before or after or text.strip():
                text = text if after else self._up_to_eos(text)
                # A token that spans a boundary belongs to the piece after it.
                boundaries = len(before), len(before) + len(text)
                return _Text(before + text + after, [(boundary, boundary) for boundary in boundaries])
        return _Text("", [])

    def _up_to_eos(self, text: str) -> str:
        """Text that a template has formatted ends with a line break after its EOS, and would get a second EOS."""
        eos, stripped = self._tokenizer.eos_token, text.rstrip()
        return stripped if eos and stripped.endswith(eos) else text

    def _truncated(self, text: _Text) -> _Text:
        """The tokenizer's memory grows with the text, so what lies far past `max_length` is dropped first."""
        limit = tokenised_characters(self._max_length)
        if len(text.text) <= limit:
            return text
        # A span that starts later keeps a character, by which the row is known to have lost a completion.
        spans = list(dict.fromkeys((min(start, limit - 1), min(end, limit)) for start, end in text.spans))
        return text._replace(text=text.text[:limit], spans=spans, is_truncated=True)

    def _encoded(self, entry: Entry, text: _Text, ids: list[int], offsets: list[Span] | None) -> Encoded | BadRow:
        record: Any = entry.record
        if text.is_truncated and len(ids) < self._max_length + _UNSURE_TOKENS:
            return BadRow(
                f"its first {len(text.text):,} characters, which are all that is tokenised, give too few tokens to "
                "truncate it safely. Split it."
            )
        spans = self._token_spans(text.text, text.spans, ids, offsets)
        findings = {*entry.findings, *text.findings, *_lost_text_notices(record)}
        if isinstance(record, Chat | Formatted):
            if text.masked:
                spans = without(spans, self._token_spans(text.text, text.masked, ids, offsets))
            stop_ids = text.stop_ids & {ids[end - 1] for start, end in spans if start < end}
            return Encoded(type(record), ids, spans, stop_ids, findings)
        if not spans:
            return Encoded(type(record), [], [], findings=entry.findings)
        opens, closes, start = True, True, spans[0][0]
        if isinstance(record, Document):
            opens, closes = not record.before, not record.after
            ids, start = ids[0 if opens else spans[0][0] : None if closes else spans[1][0]], 0
        # Text that spells out its own BOS or EOS does not get a second.
        leading = self._leading if opens and ids[: len(self._leading)] != self._leading else []
        trailing = [self._eos] if closes and ids[-1:] != [self._eos] else []
        ids = leading + ids + trailing
        return Encoded(type(record), ids, [(len(leading) + start, len(ids))], (self._eos,), findings, not closes)

    def _token_spans(self, text: str, spans: Sequence[Span], ids: list[int], offsets: list[Span] | None) -> list[Span]:
        """A token is in a span if any of its characters is."""
        if offsets is None:
            return list(self._counted_spans(text, spans, ids))
        found = []
        for start, end in spans:
            first = bisect.bisect_right(offsets, start, key=itemgetter(1))
            # A header's special token may swallow the space that a completion starts with.
            if start < end and first < len(ids) and offsets[first][0] < start and ids[first] in self._special:
                first += 1
            found.append((first, bisect.bisect_left(offsets, end, key=itemgetter(0))))
        return found

    def _counted_spans(self, text: str, spans: Sequence[Span], ids: list[int]) -> Iterator[Span]:
        """For a tokenizer that gives no offsets: by how many of the text's tokens lie wholly before each end."""
        character, token = 0, 0
        for start, end in spans:
            beginnings = self._tokenise([text[character:start], text[character:end]])["input_ids"]
            first, last = (token + shared_length(own, ids[token : token + len(own)]) for own in beginnings)
            yield first, last
            # No token reaches across an added one, so the next count can start at the one that closed this span.
            closer = self._added.get(ids[last - 1]) if len(beginnings[1]) == last - token > 0 else None
            if closer and text.endswith(closer, 0, end) and self._tokenise([closer])["input_ids"] == [[ids[last - 1]]]:
                character, token = end - len(closer), last - 1

    def _tokenise(self, texts: list[str]) -> Any:
        return self._tokenizer(
            texts, add_special_tokens=False, return_attention_mask=False, return_token_type_ids=False, verbose=False
        )


def tokenised_characters(tokens: int) -> int:
    """The most characters that the tokenizer is given at once, where this many tokens are wanted."""
    return max(MAX_TOKENISED_CHARACTERS, _CHARACTERS_PER_TOKEN * tokens)


def _stripped(text: str, spans: Sequence[Span]) -> list[Span]:
    """Without the white space at their ends, which tokenizers join to a word that may well be trained."""
    pieces = ((start, end, text[start:end]) for start, end in spans)
    return [(end - len(words.lstrip()), start + len(words.rstrip())) for start, end, words in pieces if words.strip()]


def _lost_text_notices(record: Record | BadRow) -> Iterator[RowNotice]:
    """Signs that a cell's text was lost before the file was saved. Either can be meant, so neither is a bad row."""
    match record:
        case Chat(messages):
            texts = [(message["role"], message["content"]) for message in messages]
        case Completion(prompt, completion):
            texts = [("user", prompt), ("assistant", completion)]
        case Document(text):
            texts = [("assistant", text)]
        case _:
            return
    for role, text in texts:
        if role == "user" and not text.strip():
            yield RowNotice.EMPTY_PROMPT
        elif role != "tool" and text in SPREADSHEET_ERRORS:
            yield RowNotice.SPREADSHEET_ERROR


def _checked(text: _Text) -> _Text:
    try:
        text.text.encode()
    except UnicodeEncodeError as error:
        raise BadRow(f"the text holds {text.text[error.start]!a}, which is half of a character.") from None
    return text
