"""From records to token ids and the spans of them that are trained. This is the work that runs in parallel."""

import bisect
import functools
from collections.abc import Collection, Iterator, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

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
from finetune.inputs.chat.renderers import Renderers
from finetune.inputs.chat.report import Notice, RowNotice, Unread
from finetune.inputs.chat.template import Template, leading_ids
from finetune.inputs.rows import SPREADSHEET_ERRORS, Place
from finetune.inputs.tokenising.entries import Entry
from finetune.inputs.tokenising.texts import (
    MAX_CHAT_CHARACTERS,
    check_characters,
    eos_id,
    tokenise,
    tokenised_characters,
    unsafe_truncation,
    up_to_eos,
)


class Encoded(NamedTuple):
    kind: type[Record]
    ids: list[int]
    trained: list[Span]
    stop_ids: Collection[int] = ()
    """The tokens in `trained` with which the model learns to end its output."""
    findings: Collection[Notice | Unread] = ()
    continues: bool = False
    """Whether more of the same document follows."""
    is_pair: bool = False
    """Whether the row gave a prompt and its completion."""


class _Text(NamedTuple):
    """A record as the one string that is tokenised, with spans in characters."""

    text: str
    spans: list[Span]
    findings: Collection[Notice | Unread] = ()
    masked: Sequence[Span] = ()
    """No token with a character in these is trained, even if it has another in `spans`."""
    stop_ids: frozenset[int] = frozenset()
    is_truncated: bool = False


class RecordEncoder:
    def __init__(self, tokenizer: Any, template: Template | None, max_length: int) -> None:
        self._tokenizer = tokenizer
        self._max_length = max_length
        self._leading = leading_ids(tokenizer)
        self._added = {i: token.content for i, token in tokenizer.added_tokens_decoder.items()}
        self._special = frozenset(i for i, token in tokenizer.added_tokens_decoder.items() if token.special)
        self._renderers = Renderers(template, tokenizer)

    def __call__(self, entries: list[Entry[Record]]) -> list[tuple[Place | str, Encoded | BadRow]]:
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
                    text = self._text(record)
                    check_characters(text.text)
                    texts[index] = text
                except BadRow as error:
                    results[index] = error
        if texts:
            batch = tokenise(self._tokenizer, [text.text for text in texts.values()])
            for number, (index, text) in enumerate(texts.items()):
                offsets = batch.encodings[number].offsets if batch.encodings else None
                results[index] = self._encoded(entries[index], text, batch["input_ids"][number], offsets)
        return [(entry.place, results[index]) for index, entry in enumerate(entries)]

    @functools.cached_property
    def _eos(self) -> int:
        return eos_id(self._tokenizer)

    def _text(self, record: Document | Completion | Formatted | Chat) -> _Text:
        if not isinstance(record, Document) and size_of(record) > MAX_CHAT_CHARACTERS:
            raise BadRow(
                f"a chat or a pair may have {MAX_CHAT_CHARACTERS:,} characters, and this has more. Split it, or give "
                'a document the column "text".'
            )
        match record:
            case Chat():
                renderer = self._renderers.of(record)
                rendered = renderer.render(record)
                masked, stop_ids = _stripped(rendered.text, rendered.masked), renderer.delimiters.stop_ids
                return self._truncated(_Text(rendered.text, rendered.trained, rendered.findings, masked, stop_ids))
            case Formatted(text, masked):
                trained = without([(0, len(text))], masked)
                return self._truncated(_Text(text, trained, (), _stripped(text, masked), self._special))
            case Completion(prompt, completion) if completion.strip():
                text = prompt + up_to_eos(completion, self._tokenizer)
                return self._truncated(_Text(text, [(len(prompt), len(text))]))
            case Document(text, before, after) if before or after or text.strip():
                text = text if after else up_to_eos(text, self._tokenizer)
                # A token that spans a boundary belongs to the piece after it.
                boundaries = len(before), len(before) + len(text)
                return _Text(before + text + after, [(boundary, boundary) for boundary in boundaries])
        return _Text("", [])

    def _truncated(self, text: _Text) -> _Text:
        """The tokenizer's memory grows with the text, so what lies far past `max_length` is dropped first."""
        limit = tokenised_characters(self._max_length)
        if len(text.text) <= limit:
            return text
        # A span that starts later keeps a character, by which the row is known to have lost a completion.
        spans = list(dict.fromkeys((min(start, limit - 1), min(end, limit)) for start, end in text.spans))
        return text._replace(text=text.text[:limit], spans=spans, is_truncated=True)

    def _encoded(
        self, entry: Entry[Record], text: _Text, ids: list[int], offsets: list[Span] | None
    ) -> Encoded | BadRow:
        record: Any = entry.record
        if text.is_truncated and (error := unsafe_truncation(text.text, ids, self._max_length)):
            return error
        spans = self._token_spans(text.text, text.spans, ids, offsets)
        findings = {*entry.findings, *text.findings, *_lost_text_notices(record)}
        is_pair = isinstance(record, Completion) or (isinstance(record, Chat) and record.is_pair)
        if isinstance(record, Chat | Formatted):
            if text.masked:
                spans = without(spans, self._token_spans(text.text, text.masked, ids, offsets))
            stop_ids = text.stop_ids & {ids[end - 1] for start, end in spans if start < end}
            return Encoded(type(record), ids, spans, stop_ids, findings, is_pair=is_pair)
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
        return Encoded(
            type(record), ids, [(len(leading) + start, len(ids))], (self._eos,), findings, not closes, is_pair
        )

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
            beginnings = tokenise(self._tokenizer, [text[character:start], text[character:end]])["input_ids"]
            first, last = (token + shared_length(own, ids[token : token + len(own)]) for own in beginnings)
            yield first, last
            # No token reaches across an added one, so the next count can start at the one that closed this span.
            closer = self._added.get(ids[last - 1]) if len(beginnings[1]) == last - token > 0 else None
            if (
                closer
                and text.endswith(closer, 0, end)
                and tokenise(self._tokenizer, [closer])["input_ids"] == [[ids[last - 1]]]
            ):
                character, token = end - len(closer), last - 1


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
