"""The masked-LM job's data, model and objective, from its flags."""

from typing import Any

from engines.data.parts import Parts
from engines.models.source import ModelSource
from engines.objectives.masked_lm.objective import MaskedLM
from finetune.inputs.classify.examples import model_length_limit
from finetune.inputs.mlm.examples import MlmDataset, MlmExamples, load_mlm_examples, load_scored_sets, mlm_max_length
from finetune.inputs.mlm.vocabulary import mask_id, masking_for
from finetune.jobs.mlm.flags import MlmJob
from finetune.jobs.target_metric import MetricTargets
from finetune.modeling.adapters import added_token_ids, with_adapters
from finetune.modeling.architectures import WrongModel
from finetune.modeling.options import ModelOptions
from finetune.modeling.task_heads import MASKED_LM


def handles(name: str, config: Any) -> bool:
    return MASKED_LM.can_build(config) and not _has_decoder(config)


def check_model(options: ModelOptions, config: Any) -> None:
    MASKED_LM.check_architecture(options, config)
    if _has_decoder(config):
        raise WrongModel(
            f"{options.model_name_or_path} has a decoder, which cannot see the text after a mask. Name an encoder such "
            f"as {MASKED_LM.example_model}.",
            config,
        )


def examples_for(job: MlmJob, config: Any, tokenizer: Any) -> MlmExamples:
    max_length = _checked_max_length(job, config, tokenizer)
    return load_mlm_examples(
        job.data, tokenizer, max_length=max_length, cache_dir=job.model.cache_dir, seed=job.training.seed
    )


def evaluation_sets_for(job: MlmJob, config: Any, tokenizer: Any) -> tuple[MlmDataset | Parts | None, ...]:
    """Return the validation and test sets of a run that does not train."""
    max_length = _checked_max_length(job, config, tokenizer)
    return load_scored_sets(
        job.data, tokenizer, max_length=max_length, cache_dir=job.model.cache_dir, seed=job.training.seed
    )


def model_for(job: MlmJob, config: Any, tokenizer: Any) -> ModelSource:
    source = MASKED_LM.for_training(job.model, config, tokenizer, record={})
    return with_adapters(source, job.adapters, token_ids=added_token_ids(job.model, tokenizer))


def trained_model(options: ModelOptions, config: Any, tokenizer: Any) -> ModelSource:
    """Return the model to evaluate. A class of another name, such as BertForPreTraining, may have the head too."""
    source = MASKED_LM.source(options, config, tokenizer)
    if not MASKED_LM.is_in(config) and 0 in source.handle(seed=0).new_parameters().values():
        MASKED_LM.check_trained(options, config)
    return source


def objective_for(job: MlmJob, tokenizer: Any) -> MaskedLM:
    return MaskedLM(masking_for(job.masking, tokenizer))


def targets_for(job: MlmJob, objective: MaskedLM, validation: Any, test: Any) -> MetricTargets:
    return MetricTargets.among(job.target.targets(), objective.metric_names(), validation, test)


def _checked_max_length(job: MlmJob, config: Any, tokenizer: Any) -> int:
    """A wrong model or tokenizer is refused here, before any text is tokenised."""
    check_model(job.model, config)
    mask_id(tokenizer)
    return mlm_max_length(job.data.max_length, model_length_limit(config, tokenizer))


def _has_decoder(config: Any) -> bool:
    """transformers lists BART among its masked language models, and lets BERT be configured as a decoder."""
    return config.is_encoder_decoder or getattr(config, "is_decoder", False)
