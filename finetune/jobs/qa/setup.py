"""The question answering job's data, model and objective, from its flags."""

import logging
from typing import Any, NamedTuple

from engines.models.source import ModelSource
from engines.objectives.question_answering.objective import QuestionAnswering
from finetune.inputs.classify.examples import model_length_limit
from finetune.inputs.qa.examples import QaDataset, qa_loader
from finetune.inputs.qa.options import QaDataOptions, WindowSizes
from finetune.inputs.rows import counted
from finetune.inputs.tokenising.splits import Examples, summed_counts
from finetune.jobs.qa.flags import DEFAULT_MAX_ANSWER_LENGTH, AnswerOptions, QaJob
from finetune.jobs.saved_predictions import check_can_predict
from finetune.modeling.adapters import added_token_ids, with_adapters
from finetune.modeling.task_heads import QUESTION_ANSWERING

logger = logging.getLogger(__name__)

OUTPUTS = ("start", "end")


class AnswerRule(NamedTuple):
    """How answers are chosen. The fields' names are keys in the config of a trained model."""

    max_answer_length: int
    null_score_diff_threshold: float | None
    """None if every question gets an answer."""

    def objective(self, n_best: int = 1) -> QuestionAnswering:
        threshold = self.null_score_diff_threshold
        return QuestionAnswering(max_answer_length=self.max_answer_length, null_threshold=threshold, n_best=n_best)


def handles(name: str, config: Any) -> bool:
    return QUESTION_ANSWERING.can_build(config)


def window_sizes(options: QaDataOptions, config: Any, model_limit: int | None) -> WindowSizes:
    record = QUESTION_ANSWERING.record_in(config)
    trained = WindowSizes(record["max_length"], record["doc_stride"]) if "doc_stride" in record else None
    return options.window_sizes(model_limit, trained)


def sizes_for(job: QaJob, config: Any, tokenizer: Any) -> WindowSizes:
    return window_sizes(job.data, config, model_length_limit(config, tokenizer))


def examples_for(job: QaJob, config: Any, tokenizer: Any) -> Examples[QaDataset]:
    QUESTION_ANSWERING.check_architecture(job.model, config)
    sizes = sizes_for(job, config, tokenizer)
    train, validation, test = qa_loader(job.data, tokenizer, sizes, job.model.cache_dir).for_training(job.training.seed)
    check_can_predict(job.do_predict, test)
    return Examples(train, validation, test, stop_token_ids=(), max_length=sizes.max_length)


def evaluation_sets_for(job: QaJob, config: Any, tokenizer: Any) -> tuple[Any, Any]:
    """Return the validation and test sets of a run that does not train."""
    QUESTION_ANSWERING.check_trained(job.model, config)
    loader = qa_loader(job.data, tokenizer, sizes_for(job, config, tokenizer), job.model.cache_dir)
    validation, test = loader.for_scoring(job.training.seed)
    check_can_predict(job.do_predict, test)
    return validation, test


def answer_rule(options: AnswerOptions, config: Any, *datasets: Any) -> AnswerRule:
    """Where no flag is given, the model's own training decides, and then whether `datasets` lack some answers."""
    record, unanswerable = QUESTION_ANSWERING.record_in(config), summed_counts(*datasets)["unanswerable"]
    max_answer_length = options.max_answer_length or record.get("max_answer_length", DEFAULT_MAX_ANSWER_LENGTH)
    fact = f"The data has {counted(unanswerable, 'question')} with no answer"
    if options.version_2_with_negative is False:
        if unanswerable:
            logger.warning("%s, but with --version_2_with_negative false every question is given one.", fact)
        return AnswerRule(max_answer_length, None)
    threshold = options.null_score_diff_threshold
    if threshold is None:
        threshold = record.get("null_score_diff_threshold")
    if threshold is None and (options.version_2_with_negative or unanswerable):
        threshold = 0.0
        if not options.version_2_with_negative:
            logger.info("%s, so the model may give none (--version_2_with_negative).", fact)
    return AnswerRule(max_answer_length, threshold)


def model_for(job: QaJob, config: Any, tokenizer: Any, rule: AnswerRule) -> ModelSource:
    record = sizes_for(job, config, tokenizer)._asdict() | rule._asdict()
    source = QUESTION_ANSWERING.for_training(job.model, config, tokenizer, record=record, labels=OUTPUTS)
    return with_adapters(source, job.adapters, token_ids=added_token_ids(job.model, tokenizer))
