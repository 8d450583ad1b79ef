"""The reference model that --ref_model_name_or_path names."""

import logging
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar

from engines.errors import UsageError
from engines.models.rope_config import position_limit
from engines.models.source import ModelSource
from engines.trainer.task import ReferenceModel
from finetune.jobs.dpo.flags import DpoJob
from finetune.modeling.adapters import adapters_of, with_adapters
from finetune.modeling.causal_lm import causal_lm_source
from finetune.modeling.loading import load_tokenizer
from finetune.modeling.options import ModelOptions
from finetune.modeling.rope import load_extended_config

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class _ReferenceOptions(ModelOptions):
    name_flag: ClassVar[str] = "--ref_model_name_or_path"


def reference_for(job: DpoJob, config: Any, tokenizer: Any, max_length: int) -> ReferenceModel | None:
    """Return the named reference, or None. It is not read yet, since a resume does not need it to exist."""
    if (name := job.ref_model_name_or_path) is None:
        return None
    if job.ref_model_revision is not None:
        name += f"@{job.ref_model_revision}"
    return ReferenceModel(name, lambda: _source(job, config, tokenizer, max_length))


def _source(job: DpoJob, trained_config: Any, tokenizer: Any, max_length: int) -> ModelSource:
    """The reference is loaded like the trained model, and gets the same added tokens and RoPE flags."""
    options = replace(
        _ReferenceOptions(**asdict(job.model)),
        model_name_or_path=job.ref_model_name_or_path,
        model_revision=job.ref_model_revision,
    )
    config = load_extended_config(options, job.rope, job.data.max_length)
    _check_vocabulary(options, tokenizer)
    if (limit := position_limit(config)) is not None and limit < max_length:
        raise UsageError(
            f"{options.name_flag} {options.model_name_or_path} has {limit:,} positions, and an example may have "
            f"{max_length:,} tokens. Pass --max_length {limit}, or extend both models with --rope_scaling."
        )
    source = causal_lm_source(options, config, tokenizer, stop_token_ids=())
    # New adapters change no output. They make the weights frozen, and so as small as the trained model's frozen ones.
    # A saved adapter need not match the flags, which are meant for the trained model, so their origins are dropped.
    adapters = replace(adapters_of(job.model, job.adapters), origins={})
    if config.model_type != trained_config.model_type:
        adapters = replace(adapters, lora_target_modules=(), lora_modules_to_save=())
    return with_adapters(source, adapters)


def _check_vocabulary(options: ModelOptions, tokenizer: Any) -> None:
    try:
        theirs = load_tokenizer(replace(options, tokenizer_name=None)).get_vocab()
    except UsageError:
        if options.tokenizer_name is None:
            raise
        logger.warning(
            "%s has no tokenizer that can be read, so it is assumed to have the vocabulary of --tokenizer_name.",
            options.model_name_or_path,
        )
        return
    ours = tokenizer.get_vocab()
    if differing := ours.items() ^ theirs.items():
        token, _ = min(differing, key=lambda item: (item[1], item[0]))
        raise UsageError(
            f"{options.name_flag} {options.model_name_or_path} has another vocabulary than the trained model: "
            f"{token!r} is {_place(token, theirs)} in the reference's, and {_place(token, ours)} in the model's. "
            "Name a reference with the same tokenizer."
        )


def _place(token: str, vocabulary: dict[str, int]) -> str:
    return f"token {vocabulary[token]}" if token in vocabulary else "missing"
