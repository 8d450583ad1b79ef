"""The chat format that the model was trained with: its template, its first token and its stop tokens."""

from dataclasses import dataclass, replace
from typing import Any

from finetune.inputs.chat.records import BadRow, Message
from finetune.inputs.chat.template import TRAINED_WITHOUT_TEMPLATE, Template, choose_template, leading_ids
from finetune.modeling.loading import eos_token_ids

_SAMPLE: list[Message] = [
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": "Hello"},
    {"role": "user", "content": "Hello"},
]
_SERVER_VARIABLES = ("date_string", "datetime")
# The bundled templates list tools in a way that llama.cpp's Jinja lacks. They must keep their text, which is part of a
# streamed run's identity.
_TOOL_LINES = r'tools | map("tojson") | join("\n")'
_SET_TOOL_LINES = (
    "{% set tool_lines %}{% for tool in tools or [] %}"
    r'{{ tool | tojson }}{{ "" if loop.last else "\n" }}'
    "{% endfor %}{% endset %}\n"
)


@dataclass(frozen=True)
class ChatFormat:
    tokenizer: Any
    template: Template | None
    """None for a model that continues plain text."""
    generation: Any
    """The model's generation config."""

    @classmethod
    def of(cls, tokenizer: Any, generation: Any) -> "ChatFormat":
        is_chat = tokenizer.chat_template and not tokenizer.init_kwargs.get(TRAINED_WITHOUT_TEMPLATE)
        return cls(tokenizer, choose_template(None, tokenizer) if is_chat else None, generation)

    def prompt(self, messages: list[Message]) -> str | None:
        """Return the text that the model answers, or None if no template renders these messages."""
        try:
            return self.template.render(self.tokenizer, messages, prompt=True) if self.template else None
        except BadRow:
            return None

    @property
    def sample(self) -> str | None:
        """A prompt with every transition between a question and an answer."""
        return self.prompt(_SAMPLE)

    @property
    def adds_bos(self) -> bool:
        """Whether a server must start each input with BOS.

        llama.cpp has one switch for chats and plain text. A trained chat has a BOS only if its template writes one.
        """
        if self.tokenizer.bos_token_id not in leading_ids(self.tokenizer):
            return False
        return self.sample is None or self.sample.startswith(self.tokenizer.bos_token)

    @property
    def stop_ids(self) -> list[int]:
        """The tokens that end an answer. Those that the template writes come first."""
        ids = dict.fromkeys([self.tokenizer.eos_token_id, *eos_token_ids(self.generation)])
        written = set(self.tokenizer.encode(self.sample or "", add_special_tokens=False))
        known = [token for token in ids if token is not None and 0 <= token < len(self.tokenizer)]
        return sorted(known, key=lambda token: token not in written)

    @property
    def sampling(self) -> dict[str, float]:
        """The generation config's sampling settings, by their names in transformers."""
        names = ("temperature", "top_k", "top_p", "min_p") if self.generation.do_sample else ()
        values = {name: getattr(self.generation, name) for name in (*names, "repetition_penalty")}
        return {name: value for name, value in values.items() if value is not None}

    def jinja_templates(self) -> dict[str, str]:
        """Return the templates by name. GGUF has no place for their variables, so each sets its own."""
        if self.template is None:
            return {}
        # llama.cpp defines these itself, so Llama 3.1 would see today's date and not the one that it was trained with.
        unset = [*_SERVER_VARIABLES, *(["bos_token"] if self.tokenizer.bos_token is None else [])]
        # It also turns thinking on. A request may still switch that, unless the template's own default is another.
        thinking = replace(self, template=self.template.with_kwargs({"enable_thinking": True}, self.tokenizer))
        if thinking.sample != self.sample:
            unset.append("enable_thinking")
        values = {name: "undefined" for name in unset if self.template.reads(name)}
        # These are not mere defaults, because llama.cpp also defines `enable_thinking` in every request.
        values |= {name: repr(value) for name, value in self.template.kwargs.items() if name.isidentifier()}
        opening = "".join(f"{{% set {name} = {value} %}}\n" for name, value in values.items())
        sources = self.template.source if isinstance(self.template.source, dict) else {"default": self.template.source}
        return {name: opening + _with_plain_tool_list(source) for name, source in sources.items()}


def _with_plain_tool_list(source: str) -> str:
    return _SET_TOOL_LINES + source.replace(_TOOL_LINES, "tool_lines") if _TOOL_LINES in source else source
