"""The token classification job's part of `finetune predict`."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engines.data import IGNORE_INDEX
from engines.errors import UsageError
from engines.objectives.tagging.entities import Scheme
from engines.objectives.tagging.objective import TagPrediction
from finetune.inputs.cache.workers import batched_by_size
from finetune.inputs.tag.untagged import UntaggedRows
from finetune.inputs.tag.words import WordEncoder, Words, WordWindow
from finetune.jobs.classifier_outputs import rounded
from finetune.jobs.interfaces import PredictionTask, PredictRequest, RowBatch, columns_and_size
from finetune.jobs.tag.setup import encoder_as_trained, tags_of
from finetune.modeling.loading import load_tokenizer
from finetune.modeling.task_heads import TOKEN_CLASSIFICATION

_CHUNK_CHARACTERS = 4_000_000


def load(request: PredictRequest, config: Any) -> PredictionTask:
    request.accept_only("a token classifier", "text_columns", "max_length")
    TOKEN_CLASSIFICATION.check_trained(request.model, config)
    column, *others = request.data.text_columns or (None,)
    if others:
        raise UsageError("--text_columns names several columns, but a token classifier tags one.")
    tokenizer, tags = load_tokenizer(request.model), tags_of(config)
    encoder = encoder_as_trained(config, tokenizer, request.max_length, None)
    trained = TOKEN_CLASSIFICATION.record_in(config).get("text_column")
    rows = UntaggedRows(request.files, request.data, encoder, column, trained)
    columns, size = columns_and_size(row for row, *_ in rows)
    return PredictionTask(
        model=TOKEN_CLASSIFICATION.source(request.model, config, tokenizer),
        objective=TagPrediction(tags),
        files=rows.split.files,
        input_columns=columns,
        size=size,
        chunks=_chunks(rows, encoder, tags, request.chunk_rows),
        output_columns=["predicted_entities", "predicted_tags"] if rows.are_words else ["predicted_entities"],
    )


def _chunks(rows: UntaggedRows, encoder: WordEncoder, tags: Sequence[str], chunk_rows: int) -> Iterator[RowBatch]:
    for batch in batched_by_size(rows, chunk_rows, lambda item: len(item[1].text) if item[1] else 0, _CHUNK_CHARACTERS):
        texts = [words for _, words, is_usable in batch if is_usable]
        examples = [_example(window) for words in texts if words for window in encoder.windows(words)]
        decode = functools.partial(_decoded, texts, tags)
        yield RowBatch([row for row, *_ in batch], [is_usable for *_, is_usable in batch], examples, decode)


def _example(window: WordWindow) -> dict[str, np.ndarray]:
    labels = np.full(len(window.input_ids), IGNORE_INDEX)
    labels[window.pieces[:, 0]] = 0
    return {"input_ids": window.input_ids, "token_type_ids": window.token_type_ids, "labels": labels}


def _decoded(
    texts: Sequence[Words | None], tags: Sequence[str], predictions: Sequence[Tensor]
) -> Iterator[tuple[list[dict[str, Any]], list[str]]]:
    """Yield each text's entities, and its words' tags. An entity's score is the mean of its tags' probabilities."""
    scheme, rows = Scheme(tags), torch.cat([torch.empty(0, 2), *predictions]).numpy()
    for words in texts:
        if words is None:
            yield [], []
            continue
        own, rows = np.split(rows, [len(words.characters)])
        numbers, entities = own[:, 0].astype(np.int64), []
        for first, stop, kind in zip(*scheme.entities(numbers), strict=True):
            start, end = int(words.characters[first, 0]), int(words.characters[stop - 1, 1])
            entity = {"start": start, "end": end, "label": scheme.types[kind], "text": words.text[start:end]}
            entities.append(entity | {"score": rounded(own[first:stop, 1].mean())})
        yield entities, [tags[number] for number in numbers]
