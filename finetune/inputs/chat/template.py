"""Choosing the chat template, and rendering with it."""

import functools
import inspect
import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from jinja2 import Environment, TemplateSyntaxError

from engines.errors import UsageError
from finetune.inputs.chat.records import BadRow, Message

logger = logging.getLogger(__name__)

_BUNDLED = {path.stem: path for path in sorted(Path(__file__).with_name("templates").glob("*.jinja"))}
_DEFAULT = "plain"

INPUT_SEPARATOR = "input_separator"
"""A variable that is read before rendering. Being one, it is cached by, saved with and restored with the template."""
BLANK_LINE = "\n\n"
_BUNDLED_KWARGS = {"alpaca": {INPUT_SEPARATOR: "\n\n### Input:\n"}}

TRAINED_WITHOUT_TEMPLATE = "trained_without_chat_template"
"""A key of tokenizer_config.json: the model keeps its template, but was last trained with `--chat_template none`."""
TRAINED_WITH_KWARGS = "trained_with_chat_template_kwargs"
"""A key of tokenizer_config.json: the `--chat_template_kwargs` that the model was last trained with."""


@dataclass(frozen=True)
class Template:
    source: str | dict[str, str]
    """As `tokenizer.chat_template` holds it: Jinja, or several templates by name."""
    name: str
    """Its name in log and error messages."""
    is_fallback: bool = False
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    """Variables such as `enable_thinking`."""

    def with_kwargs(self, kwargs: Mapping[str, Any], tokenizer: Any) -> "Template":
        """A copy with these variables overriding its own. Arguments of `apply_chat_template` itself are dropped."""
        arguments = _arguments(type(tokenizer).apply_chat_template)
        variables = {name: value for name, value in kwargs.items() if name not in arguments}
        return replace(self, kwargs={**self.kwargs, **variables})

    def reads(self, name: str) -> bool:
        """Whether the template's code has this name, as a variable or a key."""
        sources = self.source.values() if isinstance(self.source, dict) else [self.source]
        return any(name in _names_in(source) for source in sources)

    def render(
        self, tokenizer: Any, messages: list[Message], tools: list[Any] | None = None, *, prompt: bool = False
    ) -> str:
        """A chat as text, by the tokenizer's own method and so in Jinja's sandbox."""
        source = self.source
        if isinstance(source, dict):
            source = source["tool_use" if tools and "tool_use" in source else "default"]
        try:
            return tokenizer.apply_chat_template(
                messages, tools=tools, chat_template=source, add_generation_prompt=prompt, tokenize=False, **self.kwargs
            )
        except TemplateSyntaxError as error:
            raise UsageError(
                f"{self.name} is not valid Jinja, at line {error.lineno}: {error.message} Pass another with "
                "--chat_template."
            ) from error
        except Exception as error:
            # A template is a program, and may raise anything.
            raise BadRow(f"{self.name} cannot render it: {str(error).rstrip('.') or type(error).__name__}.") from error


def choose_template(choice: str | None, tokenizer: Any, kwargs: Mapping[str, Any] | None = None) -> Template | None:
    """The template that `--chat_template` names; by default the model's own, and `plain` if it has none.

    Unless `kwargs` are given, the model's own template keeps those that it was trained with.
    """
    if choice == "none":
        if kwargs:
            raise UsageError("--chat_template_kwargs needs a chat template, and none is in use. Leave the flag out.")
        return None
    template = _named(choice, tokenizer)
    if kwargs is None:
        saved = tokenizer.init_kwargs.get(TRAINED_WITH_KWARGS)
        is_own = template.source == tokenizer.chat_template
        return template.with_kwargs(saved, tokenizer) if is_own and isinstance(saved, dict) else template
    template = template.with_kwargs(kwargs, tokenizer)
    for name in kwargs:
        if name not in template.kwargs:
            raise UsageError(f'--chat_template_kwargs: "{name}" is an argument of apply_chat_template. Leave it out.')
        if name == INPUT_SEPARATOR and not isinstance(kwargs[name], str):
            raise UsageError(f'--chat_template_kwargs: "{name}" must be a text, such as "\\n".')
        if name != INPUT_SEPARATOR and not template.reads(name):
            logger.warning('--chat_template_kwargs: %s has no variable "%s", so it has no effect.', template.name, name)
    return template


def input_separator(template: Template | None) -> str:
    """What stands between a row's instruction and its input, which make one message."""
    return BLANK_LINE if template is None else template.kwargs.get(INPUT_SEPARATOR, BLANK_LINE)


def keep_template(template: Template | None, tokenizer: Any, *, is_used: bool, kwargs_flag: str | None) -> None:
    """Leave the template that training uses in the tokenizer, with its variables, to be saved with the model."""
    if template is None:
        tokenizer.init_kwargs[TRAINED_WITHOUT_TEMPLATE] = True
        return
    if not is_used:
        if kwargs_flag:
            logger.warning("--chat_template_kwargs has no effect, because no row goes through the chat template.")
        return
    if template.is_fallback:
        logger.info("The model has no chat template, so %s is used, and saved with it.", template.name)
    if "strftime_now" in str(template.source):
        logger.warning(
            "%s can write today's date into each chat. Tokenised again on another day, the data would differ, and a "
            "run could not resume on it. Keep the cache, or fix the date in a copy passed as --chat_template.",
            template.name,
        )
    tokenizer.chat_template = template.source
    tokenizer.init_kwargs.pop(TRAINED_WITHOUT_TEMPLATE, None)
    tokenizer.init_kwargs.pop(TRAINED_WITH_KWARGS, None)
    if template.kwargs:
        tokenizer.init_kwargs[TRAINED_WITH_KWARGS] = dict(template.kwargs)


def leading_ids(tokenizer: Any) -> list[int]:
    """What the tokenizer puts before any text: a BOS token, or nothing."""
    with_special, bare = (tokenizer("a", add_special_tokens=added)["input_ids"] for added in (True, False))
    return with_special[: with_special.index(bare[0])] if bare else []


def _named(choice: str | None, tokenizer: Any) -> Template:
    own = tokenizer.chat_template
    if isinstance(own, dict) and choice in own:
        return Template(own[choice], f"the model's chat template {choice!r}")
    if choice is None and not own:
        return _bundled(_DEFAULT, tokenizer, is_fallback=True)
    if choice is None or choice == "model":
        if not own:
            raise UsageError("--chat_template model: the tokenizer has none. Pass a file, or chatml or plain.")
        if isinstance(own, dict) and "default" not in own:
            raise UsageError(f"the model has the chat templates {', '.join(own)}. Pick one with --chat_template.")
        return Template(own, "the model's chat template")
    if choice in _BUNDLED:
        return _bundled(choice, tokenizer)
    if "{{" in choice or "{%" in choice:
        return Template(choice, "the template in --chat_template")
    return Template(_read(Path(choice).expanduser()), f"the chat template {choice}")


@functools.cache
def _arguments(apply_chat_template: Any) -> frozenset[str]:
    """The names that cannot be a template's variables. `documents` is an argument that is passed on as one."""
    names = inspect.signature(apply_chat_template).parameters.keys()
    return frozenset({*names, "messages", "conversations"} - {"documents"})


@functools.cache
def _names_in(source: str) -> frozenset[str]:
    try:
        return frozenset(text.strip("'\"") for _, kind, text in Environment().lex(source) if kind in ("name", "string"))
    except TemplateSyntaxError:
        # Rendering reports this, with advice.
        return frozenset()


def _bundled(name: str, tokenizer: Any, *, is_fallback: bool = False) -> Template:
    # The tokenizer adds nothing to a rendered chat, so the template has to write the BOS that the model expects.
    opening = "{{- bos_token -}}\n" if tokenizer.bos_token_id in leading_ids(tokenizer) else ""
    source = opening + _BUNDLED[name].read_text("utf-8")
    return Template(source, f"the bundled chat template {name!r}", is_fallback, _BUNDLED_KWARGS.get(name, {}))


def _read(path: Path) -> str:
    try:
        text = path.read_text("utf-8-sig")
        source = json.loads(text)["chat_template"] if path.suffix == ".json" else text
    except OSError as error:
        raise UsageError(
            f"--chat_template {path}: {error.strerror}. Pass a file, Jinja text, or one of: model, none, "
            f"{', '.join(_BUNDLED)}."
        ) from error
    except (ValueError, KeyError, TypeError):
        source = None
    if not isinstance(source, str) or not source.strip():
        raise UsageError(f'--chat_template {path}: it must be Jinja in UTF-8, or JSON with a "chat_template" string.')
    return source
