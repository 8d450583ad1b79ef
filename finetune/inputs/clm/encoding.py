"""From records to token ids and the spans of them that are trained. This is the work that runs in parallel."""

import bisect
import functools
from collections.abc import Collection, Iterator
from operator import itemgetter
from typing import Any, NamedTuple

from engines.errors import UsageError
from finetune.inputs.clm.entries import Entry
from finetune.inputs.clm.records import BadRow, Chat, Completion, Document, Record, Span, Tokens, shared_length
from finetune.inputs.clm.report import Finding
from finetune.inputs.clm.template import Template, leading_ids
from finetune.inputs.clm.turns import ChatRenderer
from finetune.inputs.rows import SPREADSHEET_ERRORS, Place


class Encoded(NamedTuple):
    kind: type[Record]
    ids: list[int]
    trained: list[Span]
    stop_ids: Collection[int] = ()
    """The tokens in `trained` with which the model learns to end its output."""
    findings: Collection[Finding] = ()
    continues: bool = False
    """Whether more of the same document follows."""


class _Text(NamedTuple):
    """A record as the one string that is tokenised, with spans in characters."""

    text: str
    spans: list[Span]
    findings: Collection[Finding] = ()


class Encoder:
    def __init__(self, tokenizer: Any, template: Template | None) -> None:
        self._tokenizer = tokenizer
        self._template = template
        self._leading = leading_ids(tokenizer)
        self._special = frozenset(i for i, token in tokenizer.added_tokens_decoder.items() if token.special)

    def __call__(self, entries: list[Entry]) -> list[tuple[Place | str, Encoded | BadRow]]:
        texts: dict[int, _Text] = {}
        results: dict[int, Encoded | BadRow] = {}
        for index, (_, record) in enumerate(entries):
            if isinstance(record, BadRow):
                results[index] = record
            elif isinstance(record, Tokens):
                stop_ids = {record.ids[end - 1] for _, end in record.trained} & self._special
                results[index] = Encoded(Tokens, record.ids, record.trained, stop_ids)
            else:
                try:
                    texts[index] = _checked(self._text(record))
                except BadRow as fault:
                    results[index] = fault
        if texts:
            batch = self._tokenise([text.text for text in texts.values()])
            for number, (index, text) in enumerate(texts.items()):
                ids = batch["input_ids"][number]
                spans = self._token_spans(text, ids, batch.encodings[number].offsets if batch.encodings else None)
                record = entries[index].record
                results[index] = self._encoded(record, ids, spans, {*text.findings, *_lost_cells(record)})
        return [(entry.place, results[index]) for index, entry in enumerate(entries)]

    @functools.cached_property
    def _renderer(self) -> ChatRenderer:
        """Made at the first chat, so that a template's flaws do not stop a run on plain text."""
        if self._template is None:
            raise UsageError("--chat_template none: the data holds chats, which need a template. Leave the flag out.")
        return ChatRenderer(self._template, self._tokenizer)

    @functools.cached_property
    def _eos(self) -> int:
        if self._tokenizer.eos_token_id is None:
            raise UsageError("the tokenizer has no EOS token to end a text with. Name another with --tokenizer_name.")
        return self._tokenizer.eos_token_id

    def _text(self, record: Document | Completion | Chat) -> _Text:
        match record:
            case Chat():
                rendered = self._renderer.render(record)
                return _Text(rendered.text, rendered.trained, rendered.findings)
            case Completion(prompt, completion) if completion.strip():
                return _Text(prompt + completion, [(len(prompt), len(prompt) + len(completion))])
            case Document(text, before, after) if before or after or text.strip():
                # The tokens that a cut splits belong to the piece after it.
                cuts = len(before), len(before) + len(text)
                return _Text(before + text + after, [(cut, cut) for cut in cuts])
        return _Text("", [])

    def _encoded(self, record: Any, ids: list[int], spans: list[Span], findings: Collection[Finding]) -> Encoded:
        if isinstance(record, Chat):
            stop_ids = {ids[end - 1] for _, end in spans} & self._renderer.delimiters.stop_ids
            return Encoded(Chat, ids, spans, stop_ids, findings)
        if not spans:
            return Encoded(type(record), [], [])
        opens, closes, start = True, True, spans[0][0]
        if isinstance(record, Document):
            opens, closes = not record.before, not record.after
            ids, start = ids[0 if opens else spans[0][0] : None if closes else spans[1][0]], 0
        # Text that spells out its own BOS or EOS does not get a second.
        leading = self._leading if opens and ids[: len(self._leading)] != self._leading else []
        trailing = [self._eos] if closes and ids[-1:] != [self._eos] else []
        ids = leading + ids + trailing
        return Encoded(type(record), ids, [(len(leading) + start, len(ids))], (self._eos,), findings, not closes)

    def _token_spans(self, text: _Text, ids: list[int], offsets: list[Span] | None) -> list[Span]:
        """A token is in a span if any of its characters is."""
        if offsets is None:
            return [
                (self._shared(text.text[:start], ids), self._shared(text.text[:end], ids)) for start, end in text.spans
            ]
        spans = []
        for start, end in text.spans:
            first = bisect.bisect_right(offsets, start, key=itemgetter(1))
            # A header's special token may swallow the space that an answer starts with.
            if start < end and first < len(ids) and offsets[first][0] < start and ids[first] in self._special:
                first += 1
            spans.append((first, bisect.bisect_left(offsets, end, key=itemgetter(0))))
        return spans

    def _shared(self, beginning: str, ids: list[int]) -> int:
        """For a tokenizer that gives no offsets: how many of a text's tokens lie wholly in its beginning."""
        return shared_length(self._tokenise([beginning])["input_ids"][0], ids)

    def _tokenise(self, texts: list[str]) -> Any:
        return self._tokenizer(
            texts, add_special_tokens=False, return_attention_mask=False, return_token_type_ids=False, verbose=False
        )


def _lost_cells(record: Record | BadRow) -> Iterator[Finding]:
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
            yield Finding.EMPTY_PROMPT
        elif role != "tool" and text in SPREADSHEET_ERRORS:
            yield Finding.SPREADSHEET_ERROR


def _checked(text: _Text) -> _Text:
    try:
        text.text.encode()
    except UnicodeEncodeError as error:
        raise BadRow(f"the text holds {text.text[error.start]!a}, which is half of a character.") from None
    return text
