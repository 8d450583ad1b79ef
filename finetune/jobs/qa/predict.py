"""The question answering job's part of `finetune predict`."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from engines.objectives.question_answering.answers import Question, best_answers
from engines.options import options_of
from finetune.inputs.cache.workers import batched_by_size
from finetune.inputs.classify.examples import model_length_limit
from finetune.inputs.options import ReadingOptions
from finetune.inputs.qa.encoding import WindowEncoder, as_example
from finetune.inputs.qa.options import QaDataOptions
from finetune.inputs.qa.unlabelled import OpenQuestions
from finetune.jobs.classifier_outputs import rounded
from finetune.jobs.interfaces import PredictionTask, PredictRequest, RowBatch, columns_and_size
from finetune.jobs.qa import setup
from finetune.jobs.qa.flags import AnswerOptions
from finetune.modeling.loading import load_tokenizer
from finetune.modeling.task_heads import QUESTION_ANSWERING

_DATA_FLAGS = ("question_column", "context_column", "max_length", "doc_stride")
_ANSWER_FLAGS = ("max_answer_length", "null_score_diff_threshold")
_COLUMNS = ("predicted_answer", "predicted_start", "predicted_score")
_WINDOWS_PER_ROW = 8
"""On average, in a chunk. Longer contexts make for fewer rows at once."""


def load(request: PredictRequest, config: Any) -> PredictionTask:
    QUESTION_ANSWERING.check_trained(request.model, config)
    request.accept_only("a question answering model", *_DATA_FLAGS, *_ANSWER_FLAGS)
    reading = {field.name: getattr(request.data, field.name) for field in options_of(ReadingOptions)}
    options = QaDataOptions(**reading, skip_bad_rows=request.data.skip_bad_rows)
    options = dataclasses.replace(options, **{flag: request.flags[flag] for flag in _DATA_FLAGS})
    rule = setup.answer_rule(AnswerOptions(**{flag: request.flags[flag] for flag in _ANSWER_FLAGS}), config)
    tokenizer = load_tokenizer(request.model)
    sizes = setup.window_sizes(options, config, model_length_limit(config, tokenizer))
    questions = OpenQuestions.open(request.files, options, WindowEncoder(tokenizer, sizes))
    columns, size = columns_and_size(row for row, _, _ in questions)
    threshold = rule.null_score_diff_threshold
    return PredictionTask(
        model=QUESTION_ANSWERING.source(request.model, config, tokenizer),
        objective=rule.objective(),
        files=questions.split.files,
        input_columns=columns,
        size=size,
        chunks=_chunks(questions, threshold, request.chunk_rows),
        output_columns=_COLUMNS if threshold is None else (*_COLUMNS, "null_score_diff"),
    )


def _chunks(questions: OpenQuestions, threshold: float | None, chunk_rows: int) -> Iterator[RowBatch]:
    for batch in batched_by_size(questions, chunk_rows, lambda item: len(item[2]), _WINDOWS_PER_ROW * chunk_rows):
        usable = [Question(context, [each.offsets for each in windows]) for _, context, windows in batch if windows]
        examples = [as_example(each.ids, each.token_types, each.positions) for *_, own in batch for each in own]
        rows, is_usable = [row for row, _, _ in batch], [bool(windows) for _, _, windows in batch]
        yield RowBatch(rows, is_usable, examples, functools.partial(_values, usable, threshold))


def _values(questions: Sequence[Question], threshold: float | None, spans: Sequence[Tensor]) -> Iterator[list[Any]]:
    for answer in best_answers(questions, spans):
        given = [answer.text, answer.start, rounded(answer.probability)]
        values = ["", None, None] if answer.is_withheld(threshold) else given
        yield values if threshold is None else [*values, rounded(answer.null_score_diff)]
