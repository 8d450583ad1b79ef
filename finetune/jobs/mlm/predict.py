"""The masked-LM job's part of `finetune predict`: it fills the masks in each row's text."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from engines.errors import UsageError
from engines.objectives.masked_lm.filling import FillMask
from finetune.inputs.cache.workers import batched_by_size
from finetune.inputs.classify.examples import model_length_limit
from finetune.inputs.classify.unlabelled import Texts
from finetune.inputs.mlm.examples import mlm_max_length
from finetune.inputs.mlm.masked_texts import MaskedText, MaskedTexts
from finetune.inputs.mlm.vocabulary import mask_id
from finetune.inputs.tokenising.texts import tokenise
from finetune.jobs.classifier_outputs import rounded
from finetune.jobs.interfaces import PredictionTask, PredictRequest, RowBatch, columns_and_size
from finetune.jobs.mlm.setup import check_model
from finetune.modeling.loading import load_tokenizer
from finetune.modeling.task_heads import MASKED_LM

_CHUNK_WINDOWS_PER_ROW = 4


def load(request: PredictRequest, config: Any) -> PredictionTask:
    name = request.model.model_name_or_path
    check_model(request.model, config)
    MASKED_LM.check_trained(request.model, config)
    request.accept_only("a masked language model", "text_columns", "max_length", "top_k")
    tokenizer, top_k = load_tokenizer(request.model), request.flags["top_k"]
    objective = FillMask(mask_id(tokenizer), min(top_k or 1, len(tokenizer)), len(tokenizer))
    texts = Texts.open(request.files, request.data, None)
    if len(texts.columns.texts) > 1:
        raise UsageError(f"{texts.split.name} gives {texts.columns}. Name the one with the masks: --text_columns.")
    max_length = mlm_max_length(request.max_length, model_length_limit(config, tokenizer))
    advice = f"{name} is not a trained classifier, but a masked language model. To label texts, fine-tune it first."
    rows = MaskedTexts(texts, tokenizer, max_length, advice)
    columns, size = columns_and_size(row for row, _ in rows)
    return PredictionTask(
        model=MASKED_LM.source(request.model, config, tokenizer),
        objective=objective,
        files=texts.split.files,
        input_columns=columns,
        size=size,
        chunks=_chunks(rows, request.chunk_rows),
        output_columns=["predicted_text", "predicted_tokens", "predicted_scores", *(["candidates"] if top_k else [])],
    )


def _chunks(rows: MaskedTexts, chunk_rows: int) -> Iterator[RowBatch]:
    most_windows = chunk_rows * _CHUNK_WINDOWS_PER_ROW
    for batch in batched_by_size(rows, chunk_rows, lambda row: len(row[1].windows) if row[1] else 0, most_windows):
        texts = [text for _, text in batch if text is not None]
        examples = [window for text in texts for window in text.windows]
        decode = functools.partial(_values, texts, rows.tokenizer)
        yield RowBatch([row for row, _ in batch], [text is not None for _, text in batch], examples, decode)


def _values(texts: Sequence[MaskedText], tokenizer: Any, predictions: Sequence[Tensor]) -> Iterator[list[Any]]:
    of_windows, anchor = iter(predictions), tokenise(tokenizer, ["a"])["input_ids"][0]

    def spelled(token: float) -> str:
        """Decoded after another token, a piece of a word loses its marker, such as ##."""
        pair = tokenizer.decode([*anchor, int(token)], clean_up_tokenization_spaces=False)
        return pair.removeprefix(tokenizer.decode(anchor))

    for text in texts:
        masks = torch.cat([next(of_windows)[torch.from_numpy(window["own"])] for window in text.windows]).tolist()
        candidates = [[{"token": spelled(token).strip(), "score": rounded(p)} for token, p in mask] for mask in masks]
        tokens, scores = ([mask[0][key] for mask in candidates] for key in ("token", "score"))
        filled = "".join(f"{part}{token}" for part, token in zip(text.parts, [*tokens, ""], strict=True))
        yield [filled, tokens, scores, candidates]
