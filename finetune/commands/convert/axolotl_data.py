"""Axolotl's lists of data sets, and the chat template that their `type`s imply."""

import re

from finetune.commands.convert import data, templates
from finetune.commands.convert.conversion import Conversion, Source
from finetune.commands.convert.keys import Keys, as_number
from finetune.commands.convert.trainer import report_rest
from finetune.inputs.chat.spellings import REASONING_KEYS, meaning_of

_NO_EFFECT = ("ds_type", "trust_remote_code", "preprocess_shards", "template_thinking_key")
_NEUTRAL = {"train_on_eos": "turn", "train_on_eot": "turn", "field_tools": "tools", "field_system": "system"}
_NAMED_TEMPLATES = {"chatml": "chatml", "llama3": templates.LLAMA3}
_TEXT_TYPES = {"completion": "field", "pretrain": "text_column"}
_PAIR_COLUMNS = {
    "field_messages": "prompt_column",
    "field_chosen": "chosen_column",
    "field_rejected": "rejected_column",
}
# The second half of a type such as chatml.intel names the layout of a public data set. These are all detected here.
_PAIR_LAYOUTS = ("default", "argilla", "argilla_chat", "icr", "intel", "prompt_pairs", "ultra")
_PLACEHOLDER = re.compile(r"\{\w+\}")
_OWN = "tokenizer_default"
_FALLBACK = "tokenizer_default_fallback_"
_ALPACA = "type: alpaca"
_JOINED = "no template"


def convert_data(conversion: Conversion, keys: Keys) -> None:
    jinja, name = keys.text("chat_template_jinja", None), keys.text("chat_template", _OWN)
    reader = _EntryReader(conversion, jinja or name)
    if is_pretraining := "pretraining_dataset" in keys:
        conversion.set("streaming", True, key="pretraining_dataset")
        conversion.ignore(keys, "datasets")
    else:
        conversion.copy(keys, {"streaming": "streaming"} if conversion.job == "clm" else {})
    entries = keys.entries("pretraining_dataset" if is_pretraining else "datasets") or keys.refuse("datasets", "given")
    conversion.sources += [reader.source(entry, "pretrain" if is_pretraining else None) for entry in entries]
    for entry in keys.entries("test_datasets"):
        data.evaluate_on(conversion, entry.path, reader.source(entry))
    data.hold_out(conversion, keys, "val_set_size")
    if reader.formats:
        _set_template(conversion, reader.formats, is_named=jinja is not None or name != _OWN)
    elif jinja or name != _OWN:
        conversion.unused.append("chat_template_jinja" if jinja else "chat_template")

    is_text = all("text_column" in source for source in conversion.sources)
    packs, isolates = keys.switch("sample_packing"), keys.switch("pretrain_multipack_attn", True)
    if is_text and (packs or keys.switch("pretraining_sample_concatenation")):
        conversion.set("group_texts", True, "a block is a packed row, so the batch keeps its size")
        if not packs or (is_pretraining and not isolates):
            conversion.set("attend_across_documents", True)
    else:
        conversion.packs = packs
    if keys.text("excess_length_strategy", "drop") != "truncate" and not is_text and conversion.job != "reward":
        conversion.differences["sequence_len"] = "Axolotl leaves out a longer example. Here it is truncated."


class _EntryReader:
    """Collects in `formats` how each source's rows become text: a template's name or Jinja, `_ALPACA` or `_JOINED`."""

    def __init__(self, conversion: Conversion, template: str) -> None:
        self._conversion, self._template = conversion, template
        self.formats: dict[str, str] = {}

    def source(self, entry: Keys, default_type: str | None = None) -> Source:
        conversion = self._conversion
        source = data.located(conversion, entry)
        # Axolotl's weight only ever leaves rows out, and does nothing to pairs or to a stream.
        if conversion.job == "dpo" or conversion.flags.get("streaming") or (as_number(entry.peek("weight")) or 0) >= 1:
            conversion.ignore(entry, "weight")
        data.take_sample(conversion, entry.name("weight"), source, entry.number("weight", 1))
        data.take_sample(conversion, entry.name("shards"), source, 1 / entry.count("shards", 1))
        if isinstance(entry.peek("type"), dict):
            source |= self._user_defined(entry.mapping("type"))
        elif conversion.job == "clm":
            source |= self._supervised(entry, entry.text("type", default_type))
        else:
            source |= self._preference(entry, entry.text("type", None))
        self._check_messages(entry)
        report_rest(conversion, entry, _NO_EFFECT, _NEUTRAL)
        return source

    def _supervised(self, entry: Keys, kind: str | None) -> Source:
        if kind in _TEXT_TYPES:
            self._conversion.ignore(entry, *(key for key in _TEXT_TYPES.values() if key != _TEXT_TYPES[kind]))
            return {"text_column": entry.text(_TEXT_TYPES[kind], "text")}
        if kind == "chat_template":
            self._use_template(entry)
            return {"messages_column": entry.text("field_messages", "messages")}
        if kind == "alpaca":
            self.formats.setdefault(_ALPACA, entry.name("type"))
        elif kind not in (None, "input_output"):
            self._refuse_type(entry, kind)
        return {}

    def _preference(self, entry: Keys, kind: str | None) -> Source:
        family, _, layout = (kind or "passthrough").removeprefix("bradley_terry.").partition(".")
        if family == "passthrough":
            self.formats.setdefault(_JOINED, entry.name("type"))
        elif family not in ("chat_template", *_NAMED_TEMPLATES) or (layout or "default") not in _PAIR_LAYOUTS:
            self._refuse_type(entry, kind)
        elif family == "chat_template":
            self._use_template(entry)
        else:
            self.formats.setdefault(family, entry.name("type"))
        return {flag: entry.text(key, None) for key, flag in _PAIR_COLUMNS.items() if key in entry}

    def _user_defined(self, fields: Keys) -> Source:
        """Columns, and format strings that wrap them. Without those, Axolotl joins the texts."""
        columns = {
            **dict.fromkeys(("field_instruction", "field_prompt"), "prompt_column"),
            **dict.fromkeys(("field_output", "field_completion"), "completion_column"),
            "field_chosen": "chosen_column",
            "field_rejected": "rejected_column",
            "field_label": "label_column",
        }
        source = {flag: fields.text(key, None) for key, flag in columns.items() if key in fields}
        formats = [key for key in fields if key.endswith("format") or key == "system_prompt"]
        wrappers = [key for key in formats if not _PLACEHOLDER.fullmatch(fields.text(key, ""))]
        if wrappers:
            self._conversion.todo[fields.path] = (
                f"{', '.join(wrappers):.200}: format strings are not read. Write the format as Jinja in chat_template."
            )
        else:
            self.formats.setdefault(_JOINED, fields.path)
        report_rest(self._conversion, fields, neutral={"field_input": "input", **_NEUTRAL})
        return source

    def _use_template(self, entry: Keys) -> None:
        jinja, name = entry.text("chat_template_jinja", None), entry.text("chat_template", None)
        self.formats.setdefault(jinja or name or self._template, "chat_template")

    def _refuse_type(self, entry: Keys, kind: str | None) -> None:
        self._conversion.todo[entry.name("type")] = (
            f"The prompt strategy {kind!s:.100} is not implemented. Name the columns, and write its format as Jinja in "
            "chat_template."
        )

    def _check_messages(self, entry: Keys) -> None:
        """Messages are recognised by their keys and roles, so a mapping is not needed if they are usual ones."""
        properties, roles = entry.mapping("message_property_mappings"), entry.mapping("roles")
        is_usual = {
            properties.path: all(meaning_of("message", properties.take(name)) == name for name in properties),
            roles.path: all(meaning_of("role", word) == role for role in roles for word in roles.texts(role)),
        }
        for key, name in (("message_field_role", "role"), ("message_field_content", "content")):
            is_usual[entry.name(key)] = meaning_of("message", entry.text(key, name)) == name
        is_usual[entry.name("field_thinking")] = entry.text("field_thinking", "thinking") in REASONING_KEYS
        is_usual[entry.name("message_field_training")] = (
            meaning_of("mask", entry.text("message_field_training", "train")) == "switch"
        )
        for key, usual in is_usual.items():
            if not usual:
                self._conversion.todo[key] = "These names are not recognised. Rename them in the data."
        if any(meaning_of("role", role) != "assistant" for role in entry.texts("roles_to_train")):
            self._conversion.todo[entry.name("roles_to_train")] = (
                "The assistant's turns are trained, or with train_on_prompt all tokens."
            )


def _set_template(conversion: Conversion, formats: dict[str, str], *, is_named: bool) -> None:
    # Chats need a template, and prompts can use any.
    chosen = next((name for name in formats if name not in (_ALPACA, _JOINED)), next(iter(formats)))
    for name, key in formats.items():
        if name != chosen:
            conversion.todo[key] = "All sources share one chat_template, which is not the format that this one had."
    key = formats[chosen]
    if is_named and "chat_template" not in formats.values():
        conversion.unused.append("chat_template")
    if chosen == _ALPACA:
        conversion.set("chat_template", "alpaca")
    elif chosen == _JOINED:
        conversion.set("chat_template", "none", "the texts are joined as they are")
    elif chosen == _OWN or chosen.startswith(_FALLBACK):
        conversion.set(
            "chat_template", "model", "" if chosen == _OWN else f"if it has none: {chosen[len(_FALLBACK) :]}"
        )
    elif chosen in _NAMED_TEMPLATES:
        conversion.set("chat_template", _NAMED_TEMPLATES[chosen], f"Axolotl's {chosen}" if chosen != "chatml" else "")
    elif "{" in chosen or chosen.endswith((".jinja", ".j2")):
        conversion.set("chat_template", chosen)
    else:
        templates.use_own_template(conversion, key, chosen)
