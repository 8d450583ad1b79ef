"""Warnings about rows, counted over a split and logged once each."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from enum import Enum
from typing import Any, NamedTuple

from finetune.inputs.chat.spellings import is_empty
from finetune.inputs.rows import Place, counted, role_of_column

_OTHER_TEMPLATE = "--chat_template can name one that keeps them."
_MAX_NAMES_KEPT = 1_000


class Notice(Enum):
    """Each value completes "In 3 of 80 rows, ...", and then gives advice. A job may have a subclass of its own."""


class RowNotice(Notice):
    TRUNCATED = "the end is truncated at {max_length} tokens", "Raise --max_length to keep it."
    COMPLETION_TRUNCATED = (
        "the prompt alone fills the {max_length} tokens, so no target is left and the row is left out",
        "Raise --max_length to keep it.",
    )
    NO_TARGET = "there is no token to train on, so the row is left out", ""
    NOT_JOINED = "the row is not plain text, so --group_texts leaves it an example of its own", ""
    EQUAL_ANSWERS = "the chosen and the rejected answer are equal, so the pair is left out", ""
    EQUAL_WHEN_CUT = (
        "the answers differ only after the first {max_length} tokens, so the pair is left out",
        "Raise --max_length to keep it.",
    )
    TOO_LONG = (
        "the prompt and an answer have more than {max_length} tokens, so the pair is left out",
        "Raise --max_length to keep it.",
    )
    REJECTED = (
        "the completion is labelled false, as KTO's undesirable ones are, so the row is left out",
        '`finetune dpo --loss_type kto` learns from such rows too. If "label" or "kto_tag" means something else here, '
        "rename that column.",
    )
    MASKED = (
        "a completion, or a part of one, is masked, but --train_on_prompt trains every token",
        "So may false for --assistant_only_loss or --completion_only_loss. Leave the flag out to apply the masks.",
    )
    PROMPT_MARKED_TO_TRAIN = (
        "a message that is not the assistant's is marked to be trained, but only assistant turns are",
        "--train_on_prompt trains every token.",
    )
    UNREAD_COLUMN = (
        "a column that looks like a mask, a weight or a label has no effect: {names}",
        "If it marks rows that are not to be trained, remove those rows.",
    )
    UNREAD_NESTED_FIELD = (
        "a field beside a dotted path has no effect: {names}",
        "To apply it, move it and the named field to the top level of the row, or remove the rows that it masks.",
    )
    UNREAD_KEY = (
        "a message, part or tool call has an unknown key, which has no effect: {names}",
        'If it says what not to train, write "weight": 0 instead.',
    )
    UNREAD_VARIABLE = '"chat_template_kwargs" sets a variable that the chat template does not have: {names}', ""
    EMPTY_COMPLETION = "a completion is empty, and is not trained", ""
    EMPTY_PROMPT = "a prompt is empty, and its completion is trained anyway", ""
    EMPTY_ANSWER = "an answer is empty, and is kept", ""
    NO_PROMPT = (
        "the prompt is empty, or the answers share no start, and the row is kept",
        "If the prompt is in a column that is not used, name it with --prompt_column.",
    )
    UNUSED_PROMPT = "the answers are complete chats that do not contain the row's prompt, which is not used", ""
    DIFFERENT_PROMPTS = "the two chats differ in a message that is not the assistant's, and the pair is kept", ""
    OTHER_TURNS_IN_ANSWER = (
        "an answer holds a user's or a tool's message, whose tokens count as part of the answer, as in TRL",
        "To train on the assistant's tokens alone, end each answer before that message.",
    )
    UNUSED_MARK = "a mark that says what to train has no effect, because only complete answers are compared", ""
    TEMPLATED_TEXTS = (
        "the prompt and the answers are texts, which go through the model's chat template, as in `finetune clm`",
        "To join them directly, as TRL does, pass --chat_template none.",
    )
    NO_MARGIN = "the margin is missing, and counts as 0", ""
    SPREADSHEET_ERROR = "a text is only a spreadsheet's error, such as #NAME?, and is kept unchanged", ""
    CLOSER_IN_TEXT = (
        "a message holds the token that ends a turn, and it is read as that token",
        "If the text is already formatted for the model, pass --chat_template none.",
    )
    DROPPED_SYSTEM = "the chat template drops system turns", _OTHER_TEMPLATE
    DROPPED_USER = "the chat template drops user turns", _OTHER_TEMPLATE
    DROPPED_TOOLS = "the chat template drops the tool definitions", _OTHER_TEMPLATE
    DROPPED_CALLS = "the chat template drops tool calls, so those turns are not trained", _OTHER_TEMPLATE
    DROPPED_CALL_TEXT = "the chat template drops the text that comes with a tool call", _OTHER_TEMPLATE
    DROPPED_RESULTS = "the chat template drops the results of tools", _OTHER_TEMPLATE
    DROPPED_REASONING = "the chat template drops the reasoning in the last round", _OTHER_TEMPLATE


class Unread(NamedTuple):
    """A finding about a key or a column, with its name."""

    finding: RowNotice
    name: str


Findings = set[Notice | Unread]


def unread(finding: RowNotice, values: Mapping[str, Any]) -> Iterator[Unread]:
    """A finding for each key whose value is not empty."""
    return (Unread(finding, str(name)) for name, value in values.items() if not is_empty(value))


class Report:
    """`advice` replaces what some notices advise."""

    def __init__(self, max_length: int, advice: Mapping[Notice, str] | None = None) -> None:
        self.rows = 0
        self.counts: Counter[Notice] = Counter()
        self._max_length = max_length
        self._advice = advice or {}
        self._first: dict[Notice, Place | str] = {}
        self._names: defaultdict[Notice, set[str]] = defaultdict(set)

    def add(self, findings: Iterable[Notice | Unread], place: Place | str) -> None:
        """Count the findings of one row."""
        kinds = set()
        for finding in findings:
            if isinstance(finding, Notice):
                kinds.add(finding)
                continue
            kinds.add(finding.finding)
            if len(names := self._names[finding.finding]) < _MAX_NAMES_KEPT:
                names.add(finding.name)
        for kind in kinds:
            self.counts[kind] += 1
            self._first.setdefault(kind, place)

    def lines(self, ignored: Collection[Notice] = ()) -> list[str]:
        known = (finding for kind in Notice.__subclasses__() for finding in kind)
        return [self.line(finding) for finding in known if self.counts[finding] and finding not in ignored]

    def line(self, finding: Notice) -> str:
        what, advice = finding.value
        advice = self._advice.get(finding, advice)
        count = self.counts[finding]
        fraction = f"{count:,} of {counted(self.rows, 'row')} ({percentage(count, self.rows)})"
        place = f"{'It is' if count == 1 else 'The first is'} {self._first[finding]}"
        # The names that are likeliest to matter come first, since a long list is truncated.
        names = quoted(sorted(self._names[finding], key=lambda name: (role_of_column(name) is None, name)))
        return f"In {fraction}, {what.format(max_length=self._max_length, names=names)}. {place}. {advice}".rstrip()


def quoted(names: Sequence[str], limit: int = 12) -> str:
    listed = ", ".join(f'"{name[:40]}"' for name in names[:limit])
    return listed + (f" and {len(names) - limit} more" if len(names) > limit else "")


def percentage(part: int, total: int) -> str:
    percent = 100 * part / total
    return f"{percent:.0f}%" if percent >= 10 else f"{percent:.2g}%"
