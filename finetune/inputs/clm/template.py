"""Choosing the chat template, and rendering with it."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from engines.errors import UsageError
from finetune.inputs.clm.records import BadRow, Message

_BUNDLED = {path.stem: path for path in sorted(Path(__file__).with_name("templates").glob("*.jinja"))}
_DEFAULT = "plain"

TRAINED_WITHOUT_TEMPLATE = "trained_without_chat_template"
"""A key of tokenizer_config.json: the model keeps its template, but was last trained with `--chat_template none`."""


@dataclass(frozen=True)
class Template:
    source: str | dict[str, str]
    """As `tokenizer.chat_template` holds it: Jinja, or several templates by name."""
    name: str
    """What messages call it."""
    is_fallback: bool = False

    def render(
        self, tokenizer: Any, messages: list[Message], tools: list[Any] | None = None, *, prompt: bool = False
    ) -> str:
        """A chat as text, by the tokenizer's own method and so in Jinja's sandbox."""
        source = self.source
        if isinstance(source, dict):
            source = source["tool_use" if tools and "tool_use" in source else "default"]
        try:
            return tokenizer.apply_chat_template(
                messages, tools=tools, chat_template=source, add_generation_prompt=prompt, tokenize=False
            )
        except TemplateSyntaxError as error:
            raise UsageError(
                f"{self.name} is not valid Jinja, at line {error.lineno}: {error.message} Pass another with "
                "--chat_template."
            ) from error
        except Exception as error:
            # A template is a program, and may raise anything.
            raise BadRow(f"{self.name} cannot render it: {str(error).rstrip('.') or type(error).__name__}.") from error


def choose_template(choice: str | None, tokenizer: Any) -> Template | None:
    """The template that `--chat_template` names; by default the model's own, and `plain` if it has none."""
    if choice == "none":
        return None
    own = tokenizer.chat_template
    if isinstance(own, dict) and choice in own:
        return Template(own[choice], f"the model's chat template {choice!r}")
    if choice is None and not own:
        return _bundled(_DEFAULT, tokenizer, is_fallback=True)
    if choice is None or choice == "model":
        if not own:
            raise UsageError(f"--chat_template model: the tokenizer has none. Pass a file, or {' or '.join(_BUNDLED)}.")
        if isinstance(own, dict) and "default" not in own:
            raise UsageError(f"the model has the chat templates {', '.join(own)}. Pick one with --chat_template.")
        return Template(own, "the model's chat template")
    if choice in _BUNDLED:
        return _bundled(choice, tokenizer)
    if "{{" in choice or "{%" in choice:
        return Template(choice, "the template in --chat_template")
    return Template(_read(Path(choice).expanduser()), f"the chat template {choice}")


def leading_ids(tokenizer: Any) -> list[int]:
    """What the tokenizer puts before any text: a BOS token, or nothing."""
    whole, bare = (tokenizer("a", add_special_tokens=added)["input_ids"] for added in (True, False))
    return whole[: whole.index(bare[0])] if bare else []


def _bundled(name: str, tokenizer: Any, *, is_fallback: bool = False) -> Template:
    # A rendered chat is tokenised as it stands, so the template has to write the BOS that the model expects.
    opening = "{{- bos_token -}}\n" if tokenizer.bos_token_id in leading_ids(tokenizer) else ""
    return Template(opening + _BUNDLED[name].read_text("utf-8"), f"the bundled chat template {name!r}", is_fallback)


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
