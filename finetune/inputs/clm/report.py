"""What happened to rows that the user should know about, counted and said once."""

from collections import Counter
from enum import Enum

from finetune.inputs.rows import Place, counted

_OTHER_TEMPLATE = "--chat_template can name one that keeps them."


class Finding(Enum):
    """Each value completes "In 3 of 80 rows, ...", and then gives the way out."""

    TRUNCATED = "the end is truncated at {max_length} tokens", "Raise --max_length to keep it."
    ANSWER_CUT_OFF = (
        "the prompt alone fills the {max_length} tokens, so no target is left and the row is left out",
        "Raise --max_length to keep it.",
    )
    NO_TARGET = "there is no token to train on, so the row is left out", ""
    EMPTY_ANSWER = "an answer is empty, and is not trained", ""
    EMPTY_PROMPT = "a prompt is empty, and its answer is trained all the same", ""
    SPREADSHEET_ERROR = "a text is only a spreadsheet's error, such as #NAME?, and is kept as it stands", ""
    CLOSER_IN_TEXT = (
        "a message holds the token that ends a turn, and it is read as that token",
        "If the text is already formatted for the model, pass --chat_template none.",
    )
    DROPPED_SYSTEM = "the chat template drops system turns", _OTHER_TEMPLATE
    DROPPED_USER = "the chat template drops user turns", _OTHER_TEMPLATE
    DROPPED_TOOLS = "the chat template drops the tool definitions", _OTHER_TEMPLATE
    DROPPED_CALLS = "the chat template drops tool calls, so those turns are not trained", _OTHER_TEMPLATE
    DROPPED_REMARK = "the chat template drops the words that come with a tool call", _OTHER_TEMPLATE
    DROPPED_RESULTS = "the chat template drops the results of tools", _OTHER_TEMPLATE
    DROPPED_REASONING = "the chat template drops the last answer's thoughts", _OTHER_TEMPLATE


class Report:
    def __init__(self, max_length: int) -> None:
        self.rows = 0
        self.counts: Counter[Finding] = Counter()
        self._max_length = max_length
        self._first: dict[Finding, Place | str] = {}

    def add(self, finding: Finding, place: Place | str) -> None:
        self.counts[finding] += 1
        self._first.setdefault(finding, place)

    def lines(self) -> list[str]:
        return [self._line(finding) for finding in Finding if self.counts[finding]]

    def _line(self, finding: Finding) -> str:
        what, advice = finding.value
        count = self.counts[finding]
        share = f"{count:,} of {counted(self.rows, 'row')} ({percentage(count, self.rows)})"
        place = f"{'It is' if count == 1 else 'The first is'} {self._first[finding]}"
        return f"In {share}, {what.format(max_length=self._max_length)}. {place}. {advice}".rstrip()


def percentage(part: int, whole: int) -> str:
    share = 100 * part / whole
    return f"{share:.0f}%" if share >= 10 else f"{share:.2g}%"
