"""The model card: what the model is, how to load it, and how it was trained and evaluated."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData

from engines.models import bottleneck, rope_config
from engines.models.adapters.folder import CONTEXT_EXTENSION
from engines.models.config_file import JOB_RECORD
from engines.trainer.changes import DATA_SIZE
from finetune.commands.export.flags import GGUF_FILE
from finetune.commands.export.origin import Origin
from finetune.jobs import Head

_SETTINGS = ("global_batch_size", "learning_rate", "lr_scheduler_type", "optim", "weight_decay", "seed")
_LOSS_SETTINGS = ("loss_type", "loss_weights", "beta", "center_rewards_coefficient")
# The other preference losses are variants of DPO.
_METHOD_OF_LOSS = {"ipo": "IPO", "simpo": "SimPO", "orpo": "ORPO", "kto": "KTO", "sft": "SFT"}
_ADAPTER_SETTINGS = {"r": "lora_r", "lora_alpha": "lora_alpha", "lora_dropout": "lora_dropout"}
_MAX_LABELS = 30
_GGUF_USAGE = f"llama-server --model {GGUF_FILE}\n# or\nollama create my-model && ollama run my-model"
_HUB_NAME = re.compile(r"[\w.-]+(/[\w.-]+)?", re.ASCII)
# Words that Markdown leaves alone: no emphasis, no tag and no link.
_PLAIN_WORDS = re.compile(r"(?!.*www\.)[^\W_]+([ ._-][^\W_]+)*", re.I)


def model_card(origin: Origin, name: str, *, is_merged: bool, is_gguf: bool = False) -> str:
    """The card has no path of the training machine, and of the data only its size, labels and metrics' names."""
    is_adapter = origin.adapter is not None and not is_merged
    base, revision = _base(origin)
    head = origin.head
    header = ModelCardData(
        base_model=base if base and _HUB_NAME.fullmatch(base) else None,
        library_name="gguf" if is_gguf else _library(origin, is_adapter),
        pipeline_tag=head.pipeline_tag if head else None,
        tags=_tags(origin),
    )
    shown = Path(base).name if base and Path(base).is_absolute() else base
    of_base = _code(shown) if base else "a model"
    if base and revision:
        of_base += f" (revision {_code(revision)})"
    if is_adapter:
        summary = f"A {_method(origin)} adapter for {of_base}."
    elif is_merged:
        summary = f"A fine-tuning of {of_base}, with its {_method(origin)} adapter merged in."
    else:
        summary = f"A fine-tuning of {of_base}."
    sections = [f"---\n{header.to_yaml()}\n---", f"# {_text(name)}", f"{summary} Exported with ds-finetune."]
    if methods := _preference_methods(origin):
        sections.append(f"It was tuned on preference data with {' and '.join(methods)}.")
    if head is not None and head.description:
        sections.append(head.description)
    elif labels := _labels(origin):
        more = f", and {len(labels) - _MAX_LABELS:,} more" if len(labels) > _MAX_LABELS else ""
        sections.append(f"Its outputs, in order: {', '.join(map(_code, labels[:_MAX_LABELS]))}{more}.")
    if prefix := _source_prefix(origin):
        sections.append(f"Start each input with {_code(_literal(prefix))}, as in training.")
    if is_gguf:
        sections += ["## Use", f"```sh\n{_GGUF_USAGE}\n```"]
    elif head is not None:
        sections += ["## Use", f"```python\n{_usage(origin, head, name, shown, is_adapter)}\n```"]
    if training := _training(origin):
        sections += ["## Training", _table("setting", training)]
    metrics = {
        key: value
        for key, value in origin.metrics.items()
        if key.startswith(("eval_", "test_")) and isinstance(value, int | float)
    }
    if metrics:
        caveat = f", with the base model in {_text(bits)} bits" if (bits := _bits(origin)) else ""
        sections += ["## Scores", f"As measured in training{caveat}.", _table("metric", metrics)]
    return "\n\n".join(sections) + "\n"


def _tags(origin: Origin) -> list[str]:
    tags = ["ds-finetune"] if origin.adapter is None else ["ds-finetune", "lora"]
    if origin.head is not None and origin.head.objective:
        tags.append(f"{origin.head.objective}-model")
    return tags + [method.lower() for method in _preference_methods(origin)]


def _preference_methods(origin: Origin) -> list[str]:
    losses = origin.record.get("identity", {}).get("loss_type", ())
    return list(dict.fromkeys(_METHOD_OF_LOSS.get(loss, "DPO") for loss in losses))


def _base(origin: Origin) -> tuple[str | None, str | None]:
    if origin.adapter is not None:
        return origin.adapter.base_name, origin.adapter.base_revision
    reference = origin.record.get("base_model", {})
    return reference.get("name_or_path"), reference.get("revision")


def _library(origin: Origin, is_adapter: bool) -> str | None:
    if is_adapter:
        return "peft"
    if origin.is_timm:
        return "timm"
    return "transformers" if origin.head else None


def _bits(origin: Origin) -> int | None:
    return origin.adapter.base_record.get("bits") if origin.adapter else None


def _method(origin: Origin) -> str:
    config = origin.adapter.config if origin.adapter else {}
    if config.get("peft_type") != "LORA":
        return _text(config.get("peft_type"))
    if config.get("use_dora"):
        return "DoRA"
    return "rsLoRA" if config.get("use_rslora") else "LoRA"


def _labels(origin: Origin) -> list[str]:
    if origin.is_timm:
        return list(origin.config.get("label_names", ()))
    if origin.head is None or origin.head.generates or origin.head.is_pretrained:
        return []
    by_number = origin.config.get("id2label", {})
    return [by_number[number] for number in sorted(by_number, key=int)]


def _source_prefix(origin: Origin) -> str | None:
    described = origin.adapter.base_record if origin.adapter else origin.config
    return described.get(JOB_RECORD, {}).get("source_prefix")


def _usage(origin: Origin, head: Head, name: str, base: str | None, is_adapter: bool) -> str:
    folder = _literal(name)
    if origin.config.get(bottleneck.CONFIG_KEY):
        return (
            "# The model has a low-rank bottleneck, which only ds-finetune loads.\n"
            f'from finetune.cli import main\n\nmain(["predict", {folder}, "texts.csv"])'
        )
    if origin.is_timm and is_adapter:
        return _usage_of_timm_adapter(origin, folder, base)
    if origin.is_timm:
        location = f"hf-hub:{name}" if "/" in name else f"local-dir:{name}"
        return f"import timm\n\nmodel = timm.create_model({_literal(location)}, pretrained=True).eval()"
    is_multimodal = head.generates and not head.is_encoder_decoder and origin.is_multimodal
    if is_adapter and is_multimodal:
        return _usage_of_multimodal_adapter(origin, folder, base)
    suffix = "MultimodalLM" if is_multimodal else head.class_suffix
    if is_adapter:
        auto_class = f"AutoPeftModelFor{suffix}" if head.peft_task else "AutoPeftModel"
        imports = f"from peft import {auto_class}\nfrom transformers import AutoTokenizer"
    else:
        auto_class = f"AutoModelFor{suffix}"
        imports = f"from transformers import {auto_class}, AutoTokenizer"
    arguments = [folder, *(_context_arguments(origin) if is_adapter else ())]
    if is_adapter and not head.generates and not head.is_pretrained:
        # PEFT builds the base model from the base's own config, which knows nothing of this head.
        if labels := _labels(origin):
            arguments.append(f"id2label=dict(enumerate({labels!r}))")
        for key in ("problem_type", "pad_token_id"):
            if origin.config.get(key) is not None:
                arguments.append(f"{key}={origin.config[key]!r}")
    lines = [imports, "", f"model = {auto_class}.from_pretrained({', '.join(arguments)})"]
    if is_adapter and head.peft_task == "QUESTION_ANS":
        lines.append("model = model.get_base_model()  # It keeps the adapter. peft's wrapper drops token_type_ids.")
    return "\n".join([*lines, f"tokenizer = AutoTokenizer.from_pretrained({folder})"])


def _context_arguments(origin: Origin) -> list[str]:
    """PEFT builds the base model from the base's own config, which does not have an adapter's extended context."""
    extension = origin.adapter.base_record.get(CONTEXT_EXTENSION, {}) if origin.adapter else {}
    if extension and origin.is_multimodal:
        return [f"text_config={extension!r}"]
    return [f"{key}={extension[key]!r}" for key in rope_config.EXTENDED if key in extension]


def _usage_of_timm_adapter(origin: Origin, folder: str, base: str | None) -> str:
    location = base
    if _is_folder(origin):
        location = f"local-dir:{base}"
    elif "/" in str(base):
        location = f"hf-hub:{base}"
    stored, classes = origin.config["pretrained_cfg"], len(_labels(origin))
    size = f", img_size={tuple(stored['input_size'][1:])}" if stored.get("fixed_input_size") else ""
    return (
        "import timm\nfrom peft import PeftModel\n\n"
        f"base = timm.create_model({_literal(location)}, pretrained=True, num_classes={classes}{size})\n"
        f"model = PeftModel.from_pretrained(base, {folder}).eval()"
    )


def _usage_of_multimodal_adapter(origin: Origin, folder: str, base: str | None) -> str:
    """`AutoPeftModelForCausalLM` may build a text-only class, whose modules match none of the adapter's tensors."""
    revision = _base(origin)[1]
    arguments = _literal(str(base)) + (f", revision={_literal(revision)}" if revision else "")
    arguments = ", ".join([arguments, *_context_arguments(origin)])
    lines = [
        "from peft import PeftModel",
        "from transformers import AutoModelForMultimodalLM, AutoTokenizer",
        "",
        f"tokenizer = AutoTokenizer.from_pretrained({folder})",
        f"base = AutoModelForMultimodalLM.from_pretrained({arguments})",
    ]
    if any("embed_tokens" in key for key in origin.weights.keys()):  # noqa: SIM118
        lines.append("base.resize_token_embeddings(max(len(tokenizer), base.get_input_embeddings().num_embeddings))")
    return "\n".join([*lines, f"model = PeftModel.from_pretrained(base, {folder})"])


def _is_folder(origin: Origin) -> bool:
    return origin.adapter is not None and Path(origin.adapter.base_name).is_absolute()


def _training(origin: Origin) -> dict[str, Any]:
    record, adapter = origin.record, origin.adapter.config if origin.adapter else {}
    identity = record.get("identity", {})
    facts = {
        "examples": identity.get(DATA_SIZE),
        "steps": record.get("step"),
        **{name: identity.get(name) for name in (*_LOSS_SETTINGS, *_SETTINGS)},
        "precision": record.get("precision"),
        **{flag: adapter.get(key) for key, flag in _ADAPTER_SETTINGS.items()},
        "bits of the frozen weights": _bits(origin),
    }
    return {name: value for name, value in facts.items() if value is not None}


def _table(heading: str, rows: Mapping[str, Any]) -> str:
    lines = (f"| {_cell(key)} | {_cell(value)} |" for key, value in rows.items())
    return "\n".join([f"| {heading} | value |", "|---|---|", *lines])


def _cell(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_cell, value))
    # A bar ends a cell even inside a code span, and renderers disagree on how to escape one there.
    return f"{value:.5g}" if isinstance(value, float) else _text(value).replace("|", "\\x7c")


def _text(value: Any) -> str:
    """Return Markdown that shows a value from a user's file literally."""
    return str(value) if _PLAIN_WORDS.fullmatch(str(value)) else _code(value)


def _code(value: Any) -> str:
    """Return a code span that its content cannot end."""
    text = _on_one_line(str(value))
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text or not text else f"`{text}`"


def _literal(value: Any) -> str:
    """Return a Python string literal. It has no line break, so it cannot end the code block either."""
    return _on_one_line(json.dumps(str(value), ensure_ascii=False))


def _on_one_line(text: str) -> str:
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
