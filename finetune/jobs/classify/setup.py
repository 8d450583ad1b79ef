"""The data, model and settings of the classify and split jobs, from their flags."""

import logging
from dataclasses import replace
from typing import Any

from engines import Settings
from engines.api import ClassifierExtras
from engines.models.source import ModelSource
from engines.settings import origin_of
from finetune.inputs.classify.examples import ClassifyExamples, load_classify_examples, model_length_limit
from finetune.inputs.labels.options import ClassifyDataOptions
from finetune.jobs.classify.flags import ClassifyJob
from finetune.jobs.target_metric import MetricTargets
from finetune.modeling.adapters import added_token_ids, with_adapters
from finetune.modeling.classifier import TrainedHead, check_head_fits
from finetune.modeling.task_heads import SEQUENCE_CLASSIFICATION

logger = logging.getLogger(__name__)

_MAIN_METRICS = {"single_label_classification": "accuracy", "multi_label_classification": "f1", "regression": "pearson"}


def handles(name: str, config: Any) -> bool:
    return config is not None and config.model_type != "timm_wrapper"


def examples_for(job: ClassifyJob, config: Any, tokenizer: Any) -> ClassifyExamples:
    """Load the data. A run that only evaluates reads it as training did, unless the flags say otherwise."""
    SEQUENCE_CLASSIFICATION.check_architecture(job.model, config)
    name, options = job.model.model_name_or_path, job.data
    head = None if job.classifier.do_train and options.names_training_data else TrainedHead.required(config, name)
    examples = load_classify_examples(
        options if head is None else _as_trained(options, head),
        tokenizer,
        model_limit=model_length_limit(config, tokenizer),
        cache_dir=job.model.cache_dir,
        seed=job.training.seed,
        model_labels=head.names if head and head.problem_type != "regression" else (),
        trained=head.schema if head else None,
        trains=head is None,
    )
    if head is not None:
        check_head_fits(head, examples, name)
    return examples


def targets_for(job: ClassifyJob, examples: ClassifyExamples) -> MetricTargets:
    return MetricTargets.of(
        job.classifier.targets(), examples.problem_type, examples.label_names, examples.eval_data, examples.test
    )


def with_job_adapters(source: ModelSource, job: ClassifyJob, tokenizer: Any) -> ModelSource:
    return with_adapters(source, job.adapters, token_ids=added_token_ids(job.model, tokenizer))


def trainer_arguments(job: ClassifyJob, examples: ClassifyExamples, tokenizer: Any) -> ClassifierExtras:
    return ClassifierExtras(
        eval_data=examples.eval_data,
        test_data=examples.test,
        class_weights=job.classifier.weights(examples.class_counts, multi_label_rows=examples.multi_label_rows),
        label_smoothing=job.classifier.label_smoothing_factor,
        tokenizer=tokenizer,
    )


def settings_for(job: ClassifyJob, examples: ClassifyExamples) -> Settings:
    """By default, a test set is evaluated with the model that was best on the validation data."""
    settings = job.training
    if examples.test is None or not examples.validation or origin_of(settings, "load_best_model_at_end"):
        return settings
    metric = examples.metric_names[-1] if examples.metric_names else _MAIN_METRICS[examples.problem_type]
    if len(examples.validation) > 1:
        metric = f"{next(iter(examples.validation))}_{metric}"
    metric = settings.metric_for_best_model or metric
    logger.info("The model with the best validation %s is kept and tested (--load_best_model_at_end).", metric)
    return replace(settings, load_best_model_at_end=True, metric_for_best_model=metric)


def _as_trained(options: ClassifyDataOptions, head: TrainedHead) -> ClassifyDataOptions:
    options = replace(options, max_length=options.max_length or head.max_length)
    return options if options.task else replace(options, problem_type=options.problem_type or head.problem_type)
