"""The reward modelling job's part of `finetune predict`."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from finetune.inputs.cache.workers import batched
from finetune.inputs.pairs.examples import pair_max_length
from finetune.inputs.pairs.scored_rows import ScoredRows
from finetune.jobs.classifier_outputs import rounded
from finetune.jobs.interfaces import PredictionTask, PredictRequest, RowBatch, columns_and_size
from finetune.jobs.reward.setup import length_limit
from finetune.modeling.loading import load_tokenizer
from finetune.modeling.reward_model import trained_max_length
from finetune.modeling.task_heads import SEQUENCE_CLASSIFICATION


def load(request: PredictRequest, config: Any) -> PredictionTask:
    answers = ("prompt_column", "completion_column", "chosen_column", "rejected_column")
    request.accept_only("a reward model", "max_length", *answers)
    tokenizer = load_tokenizer(request.model)
    wanted = request.max_length or trained_max_length(config)
    max_length = pair_max_length(wanted, length_limit(config, tokenizer, wanted))
    rows = ScoredRows.open(request.files, request.answers, tokenizer, max_length)
    columns, size = columns_and_size(row for row, _ in rows)
    return PredictionTask(
        model=SEQUENCE_CLASSIFICATION.source(request.model, config, tokenizer),
        example=_example([0]),
        files=rows.split.files,
        input_columns=columns,
        size=size,
        chunks=_chunks(rows, request.chunk_rows),
        output_columns=["chosen_reward", "rejected_reward"] if rows.are_pairs else ["reward"],
    )


def _chunks(rows: ScoredRows, chunk_rows: int) -> Iterator[RowBatch]:
    for batch in batched(rows, chunk_rows):
        examples = [_example(ids) for _, texts in batch for ids in texts]
        yield RowBatch.of_logits([row for row, _ in batch], [bool(texts) for _, texts in batch], examples, _values)


def _example(ids: list[int]) -> tuple[dict[str, list[int]], int]:
    return {"input_ids": ids}, 0


def _values(rewards: Tensor) -> Iterator[float]:
    return map(rounded, rewards.tolist())
