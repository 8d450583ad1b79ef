"""The renderer for each chat, which depends on the template's variables that its row sets."""

import functools
import json
from typing import Any

from engines.errors import UsageError
from finetune.inputs.chat.records import BadRow, Chat
from finetune.inputs.chat.template import Template
from finetune.inputs.chat.turns import ChatRenderer

_MAX_RENDERERS = 64


class Renderers:
    def __init__(self, template: Template | None, tokenizer: Any) -> None:
        self._template = template
        self._tokenizer = tokenizer
        self._renderers: dict[str, ChatRenderer] = {}

    @functools.cached_property
    def _default_renderer(self) -> ChatRenderer:
        """Made at the first chat, so that a broken template does not stop a run on plain text."""
        if self._template is None:
            raise UsageError("--chat_template none: the data holds chats, which need a template. Leave the flag out.")
        return ChatRenderer(self._template, self._tokenizer)

    def of(self, chat: Chat) -> ChatRenderer:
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
