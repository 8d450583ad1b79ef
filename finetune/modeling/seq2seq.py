"""An encoder-decoder as the flags name it, ready for an engine to load."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Self

from engines import Pretrained, UsageError
from finetune.inputs.seq2seq.encoding import Side, is_multilingual
from finetune.inputs.seq2seq.options import DEFAULT_LENGTH
from finetune.modeling.architectures import WrongModel
from finetune.modeling.loading import load_generation_config
from finetune.modeling.options import CONFIG_RECORD, ModelOptions
from finetune.modeling.sources import grow_vocabulary, pretrained
from finetune.modeling.task_heads import SEQ2SEQ_LM

_OBJECTIVE = "seq2seq"


@dataclass(frozen=True)
class SourceFormat:
    """How a model's sources are prepared. Its config keeps this, so that later commands need no flags for it."""

    source_prefix: str | None = None
    source_lang: str | None = None
    target_lang: str | None = None
    source_column: str | None = None
    max_length: int | None = None

    @classmethod
    def recorded_in(cls, config: Any) -> Self:
        record = getattr(config, CONFIG_RECORD, {})
        if record.get("objective") != _OBJECTIVE:
            return cls()
        return cls(**{field.name: record.get(field.name) for field in fields(cls)})

    def write_to(self, config: Any) -> None:
        setattr(config, CONFIG_RECORD, {"objective": _OBJECTIVE, **asdict(self)})

    def overridden_by(self, flags: Mapping[str, Any]) -> Self:
        return replace(self, **{name: value for name, value in flags.items() if value is not None})


def is_seq2seq(config: Any) -> bool:
    # transformers also lists some decoders that hear audio as sequence-to-sequence models.
    return config is not None and config.is_encoder_decoder and SEQ2SEQ_LM.can_build(config)


def check_seq2seq(options: ModelOptions, config: Any) -> None:
    if not is_seq2seq(config):
        raise WrongModel(
            f"{options.model_name_or_path} is a {config.model_type} model, not an encoder-decoder for text. Name a "
            f"model such as {SEQ2SEQ_LM.example_model}.",
            config,
        )


def seq2seq_source(
    options: ModelOptions, config: Any, tokenizer: Any, generation: Mapping[str, int] | None = None
) -> Pretrained:
    """Return the model, with an embedding for every token, and with `generation` set in its generation config."""
    check_seq2seq(options, config)
    grow_vocabulary(config, tokenizer)
    # T5Gemma's encoder has a config of its own.
    if "encoder" in config.sub_configs:
        grow_vocabulary(config.encoder, tokenizer)
    generation_config = load_generation_config(options, config)
    for name, value in (generation or {}).items():
        setattr(generation_config, name, value)
    return pretrained(options, auto_class=SEQ2SEQ_LM.auto_class, config=config, generation_config=generation_config)


def first_token_settings(tokenizer: Any, forced_bos_token: str | None = None) -> dict[str, int]:
    """Return the settings of `generate` that make a model write in its tokenizer's target language, if it has one."""
    settings = {}
    if is_multilingual(tokenizer):
        target = Side(tokenizer, DEFAULT_LENGTH, is_target=True)
        if target.before:
            settings["forced_bos_token_id"] = target.before[0]
        else:
            # The first mBART ends a target with its language, and starts the decoder with that token.
            settings["decoder_start_token_id"] = target.after[-1]
    if forced_bos_token is not None:
        settings["forced_bos_token_id"] = _token_id(forced_bos_token, tokenizer)
    return settings


def _token_id(token: str, tokenizer: Any) -> int:
    ids = tokenizer.get_vocab() | getattr(tokenizer, "lang_code_to_id", {})
    if token not in ids:
        raise UsageError(f"--forced_bos_token {token} is not one of the tokenizer's tokens or language codes.")
    return ids[token]
