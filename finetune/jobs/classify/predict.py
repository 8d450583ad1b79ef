"""The text classification job's part of `finetune predict`."""

import logging
from collections.abc import Iterator
from typing import Any

from finetune.inputs.cache.workers import batched_by_size
from finetune.inputs.classify.dataset import TextEncoder, characters_in
from finetune.inputs.classify.examples import classify_max_length, model_length_limit
from finetune.inputs.classify.unlabelled import Texts
from finetune.inputs.rows import counted
from finetune.jobs.classifier_outputs import ClassifierOutputs
from finetune.jobs.interfaces import PredictionTask, PredictRequest, RowBatch, columns_and_size
from finetune.modeling.classifier import TrainedHead
from finetune.modeling.loading import load_tokenizer
from finetune.modeling.task_heads import SEQUENCE_CLASSIFICATION

logger = logging.getLogger(__name__)

_CHUNK_CHARACTERS = 32_000_000


def load(request: PredictRequest, config: Any) -> PredictionTask:
    request.refuse("a text model", image_column=request.image_column, data_dir=request.data_dir)
    request.refuse_answer_columns()
    head = TrainedHead.required(config, request.model.model_name_or_path)
    request.accept_only("a text classifier", "text_columns", "max_length", "threshold", "all_scores")
    tokenizer = load_tokenizer(request.model)
    texts = Texts.open(request.files, request.data, head.schema.columns if head.schema else None)
    limit, is_pair = model_length_limit(config, tokenizer), len(texts.columns.texts) == 2
    max_length = classify_max_length(request.max_length or head.max_length, tokenizer, limit, is_pair)
    encoder = TextEncoder(tokenizer, max_length)
    columns, size = columns_and_size(row for row, _ in texts)
    (inputs,), _ = encoder.tokens([["a"] * len(texts.columns.texts)])
    model = SEQUENCE_CLASSIFICATION.source(request.model, config, tokenizer)
    outputs = ClassifierOutputs(request, head.problem_type, head.names)
    return PredictionTask(
        model=model,
        example=(inputs, 0),
        files=texts.split.files,
        input_columns=columns,
        size=size,
        chunks=_chunks(texts, encoder, outputs, request.chunk_rows, size),
        output_columns=outputs.columns(),
    )


def _chunks(
    texts: Texts, encoder: TextEncoder, outputs: ClassifierOutputs, chunk_rows: int, size: int
) -> Iterator[RowBatch]:
    truncated = 0
    for batch in batched_by_size(texts, chunk_rows, lambda row: characters_in(row[1]), _CHUNK_CHARACTERS):
        usable = [text for _, text in batch if text is not None]
        inputs, lengths = encoder.tokens(usable) if usable else ([], [])
        truncated += sum(len(each["input_ids"]) < length for each, length in zip(inputs, lengths, strict=True))
        rows, is_usable = [row for row, _ in batch], [text is not None for _, text in batch]
        yield RowBatch.of_logits(rows, is_usable, [(x, 0) for x in inputs], outputs.values)
    if truncated:
        share = f"{truncated:,} of {counted(size, 'row')}"
        logger.warning("%s truncated to %d tokens (--max_length).", share, encoder.max_length)
