"""The token classification job's data, model and objective, from its flags."""

import logging
from pathlib import Path
from typing import Any

from engines.models.source import ModelSource
from engines.objectives.tagging.objective import Tagging
from engines.storage.run_folder import PREDICTIONS_FILE
from finetune.inputs.classify.examples import model_length_limit
from finetune.inputs.tag.examples import TagExamples, load_tag_examples
from finetune.inputs.tag.words import WordEncoder
from finetune.jobs.saved_predictions import check_can_predict, save_predictions
from finetune.jobs.tag.flags import TagJob
from finetune.modeling.adapters import added_token_ids, with_adapters
from finetune.modeling.task_heads import TOKEN_CLASSIFICATION

logger = logging.getLogger(__name__)


def handles(name: str, config: Any) -> bool:
    return TOKEN_CLASSIFICATION.can_build(config)


def tags_of(config: Any) -> tuple[str, ...]:
    """Return the tags of a trained model's outputs. A model with another head has none."""
    return tuple(str(tag) for _, tag in sorted(config.id2label.items())) if TOKEN_CLASSIFICATION.is_in(config) else ()


def encoder_as_trained(config: Any, tokenizer: Any, max_length: int | None, stride: int | None) -> WordEncoder:
    """A text is divided into windows as in training, unless the flags say otherwise."""
    record = TOKEN_CLASSIFICATION.record_in(config)
    if max_length is None:
        max_length, stride = record.get("max_length"), record.get("doc_stride") if stride is None else stride
    return WordEncoder.of(tokenizer, max_length, stride, model_length_limit(config, tokenizer))


def examples_for(job: TagJob, config: Any, tokenizer: Any) -> TagExamples:
    options, trains = job.data, job.classifier.do_train
    TOKEN_CLASSIFICATION.check_architecture(job.model, config)
    if trains:
        encoder = WordEncoder.of(
            tokenizer, options.max_length, options.doc_stride, model_length_limit(config, tokenizer)
        )
    else:
        TOKEN_CLASSIFICATION.check_trained(job.model, config)
        encoder = encoder_as_trained(config, tokenizer, options.max_length, options.doc_stride)
    examples = load_tag_examples(
        options,
        encoder,
        model_tags=tags_of(config),
        trains=trains,
        cache_dir=job.model.cache_dir,
        seed=job.training.seed,
    )
    check_can_predict(job.do_predict, examples.test)
    return examples


def model_for(job: TagJob, config: Any, examples: TagExamples) -> ModelSource:
    encoder, earlier = examples.encoder, tags_of(config)
    if examples.train is None:
        return TOKEN_CLASSIFICATION.source(job.model, config, encoder.tokenizer)
    if len(earlier) == len(examples.tags) and earlier != examples.tags:
        logger.warning(
            "The head of %s was trained for %.100s, and is the starting point for %.100s, in that order.",
            *(job.model.model_name_or_path, ", ".join(earlier), ", ".join(examples.tags)),
        )
    record = {"text_column": job.data.text_column, "max_length": encoder.max_length, "doc_stride": encoder.stride}
    source = TOKEN_CLASSIFICATION.for_training(
        job.model, config, encoder.tokenizer, record=record, labels=examples.tags
    )
    return with_adapters(source, job.adapters, token_ids=added_token_ids(job.model, encoder.tokenizer))


def objective_for(job: TagJob, examples: TagExamples) -> Tagging:
    return Tagging(
        examples.tags,
        examples.other_tags,
        class_weights=job.classifier.weights(examples.tag_counts()),
        label_smoothing=job.classifier.label_smoothing_factor,
        has_flat_metrics=job.return_entity_level_metrics,
    )


def save_test_predictions(job: TagJob, objective: Tagging, examples: TagExamples, folder: Path) -> None:
    """Collective. Write a line of tags for each text."""
    texts = objective.predicted_tags(examples.test)
    lines = None if texts is None else "".join(f"{' '.join(tags)}\n" for tags in texts)
    save_predictions(folder / PREDICTIONS_FILE, lines, job.training)
