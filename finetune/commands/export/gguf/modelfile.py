"""Ollama's Modelfile.

Ollama takes a Go template, not Jinja. So the trained template is rendered with placeholders for the messages, and the
text between them becomes the Go template. That is then checked against the original on chats of other lengths.
"""

import itertools
import logging
import re
from dataclasses import dataclass

from finetune.commands.export.gguf.chat import ChatFormat
from finetune.inputs.chat.records import Message

logger = logging.getLogger(__name__)

_PLACEHOLDER = re.compile(r"@((?:system|user|assistant)\d)@")
_PARAMETER_NAMES = {"repetition_penalty": "repeat_penalty"}
_MOST_QUESTIONS = 3


@dataclass(frozen=True)
class _Markup:
    """The text that a template writes around the messages."""

    opening: str
    """Before the first question."""
    before_answer: str
    """Between a question and an earlier answer."""
    before_question: str
    """Between an answer and the next question."""
    closing: str
    """After the last question."""
    before_system: str
    """In place of `opening` or `before_question`, for the question that the system prompt precedes."""
    after_system: str
    is_system_last: bool = False
    """Whether that is the last question, as in Mistral's template, and not the first."""
    before_late_system: str = ""

    def render(self, questions: int, has_system: bool) -> str:
        """Return what `go_template` gives for `_chat` with the same arguments."""
        text = ""
        for turn in range(questions):
            if has_system and turn == (questions - 1 if self.is_system_last else 0):
                text += f"{self.before_late_system if turn else self.before_system}@system0@{self.after_system}"
            else:
                text += self.before_question if turn else self.opening
            text += f"@user{turn}@" + (f"{self.before_answer}@assistant{turn}@" if turn < questions - 1 else "")
        return text + self.closing

    def go_template(self, bos: str) -> str:
        """`bos` is the text of a first token that Ollama adds by itself."""

        def before(plain: str, with_system: str, condition: str | None) -> str:
            if condition is None:
                return _go_text(plain)
            system = f"{_go_text(with_system)}{{{{ $.System }}}}{_go_text(self.after_system)}"
            return f"{{{{- if {condition} }}}}{system}{{{{ else }}}}{_go_text(plain)}{{{{ end }}}}"

        # The last question may be followed by the start of an answer, for the model to continue.
        is_last = "and $.System (le (len (slice $.Messages $i)) 2)" if self.is_system_last else None
        first = before(self.opening.removeprefix(bos), self.before_system.removeprefix(bos), is_last or "$.System")
        later = before(self.before_question, self.before_late_system, is_last)
        lines = [
            '{{- $previous := "" }}',
            "{{- range $i, $_ := .Messages }}",
            '  {{- if ne .Role "system" }}',
            "    {{- if not $previous }}",
            f"      {first}",
            "    {{- end }}",
            '    {{- if eq .Role "assistant" }}',
            f"      {_go_text(self.before_answer)}",
            '    {{- else if eq $previous "assistant" }}',
            f"      {later}",
            "    {{- else if $previous }}",
            '      {{- "\\n\\n" }}',
            "    {{- end }}",
            "    {{- .Content }}{{ $previous = .Role }}",
            "  {{- end }}",
            "{{- end }}",
            f'{{{{- if ne $previous "assistant" }}}}{_go_text(self.closing)}{{{{ end }}}}',
        ]
        return "\n".join(lines)


def modelfile(chat: ChatFormat, gguf_name: str, *, adds_bos: bool) -> str | None:
    """Return None for a template that has no Go form. `adds_bos` is what the GGUF file says."""
    if chat.template is None:
        template = "{{ .Prompt }}"
    elif markup := _markup_of(chat):
        _check(markup, chat)
        template = markup.go_template(chat.tokenizer.bos_token or "" if adds_bos else "")
    else:
        logger.warning("The chat template does not write a chat's messages in order, so no Modelfile is written.")
        return None
    stops = chat.tokenizer.convert_ids_to_tokens(chat.stop_ids)
    # Ollama penalises repeats by default, and transformers does not.
    sampling = {"repetition_penalty": 1.0} | chat.sampling
    lines = [
        f"FROM ./{gguf_name}",
        f'TEMPLATE """{template}"""',
        # A parameter has no escapes. The other stop tokens are known by their numbers, from the GGUF file.
        *(f'PARAMETER stop "{stop}"' for stop in stops if stop.isprintable() and '"' not in stop),
        *(f"PARAMETER {_PARAMETER_NAMES.get(name, name)} {value}" for name, value in sampling.items()),
    ]
    return "\n".join(lines) + "\n"


def _chat(questions: int, has_system: bool) -> list[Message]:
    turns = [(role, turn) for turn in range(questions) for role in ("user", "assistant")][:-1]
    if has_system:
        turns.insert(0, ("system", 0))
    return [{"role": role, "content": f"@{role}{turn}@"} for role, turn in turns]


def _parts(chat: ChatFormat, questions: int, has_system: bool) -> tuple[list[str], list[str]]:
    """Return the placeholders in the order that the template writes them, and the texts around them."""
    parts = _PLACEHOLDER.split(chat.prompt(_chat(questions, has_system)) or "")
    return parts[1::2], parts[::2]


def _markup_of(chat: ChatFormat) -> _Markup | None:
    order, plain = _parts(chat, 2, has_system=False)
    if order != ["user0", "assistant0", "user1"]:
        return None
    opening, before_answer, before_question, closing = plain
    around = (opening, before_answer, before_question, closing)
    order, first = _parts(chat, 1, has_system=True)
    if order != ["system0", "user0"]:
        # The template has no system role. Ollama cannot refuse one, so it joins the first question.
        return _Markup(*around, before_system=opening, after_system="\n\n")
    order, later = _parts(chat, 2, has_system=True)
    if order == ["user0", "assistant0", "system0", "user1"]:
        return _Markup(*around, first[0], first[1], is_system_last=True, before_late_system=later[2])
    return _Markup(*around, first[0], first[1])


def _check(markup: _Markup, chat: ChatFormat) -> None:
    for questions, has_system in itertools.product(range(1, _MOST_QUESTIONS + 1), (False, True)):
        trained = chat.prompt(_chat(questions, has_system))
        if trained is not None and trained != markup.render(questions, has_system):
            logger.warning(
                "The Modelfile's template differs from the trained one for a chat of %d questions%s. Correct it by "
                "hand, or serve the model with llama.cpp, which runs the trained template itself.",
                *(questions, " and a system prompt" if has_system else ""),
            )
            return


def _go_text(text: str) -> str:
    """Return an action that writes `text`. As a quoted string on one line, it can end neither that nor the TEMPLATE."""
    escapes = {"\\": "\\\\", '"': '\\"', "\n": "\\n"}
    quoted = "".join(escapes.get(c) or (c if c.isprintable() else f"\\U{ord(c):08x}") for c in text)
    return f'{{{{- "{quoted}" }}}}'
