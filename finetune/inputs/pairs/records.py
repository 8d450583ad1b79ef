"""A row of preference data, independent of its column names and its file's format."""

from dataclasses import dataclass

from finetune.inputs.chat.records import BadRow, Chat, Completion, size_of

Side = Completion | Chat
"""A prompt with one answer. A chat's `trained` turns are the assistant's turns of that answer."""


@dataclass(frozen=True)
class Answers:
    """The chosen and the rejected side of a pair, or one side and its label."""

    sides: tuple[Side, ...]
    label: bool | None = None
    margin: float | None = None


def characters_in(record: Answers | BadRow) -> int:
    return sum(map(size_of, record.sides)) if isinstance(record, Answers) else 0
