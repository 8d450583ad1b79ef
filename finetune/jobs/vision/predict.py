"""The vision job's part of `finetune predict`."""

from pathlib import Path
from typing import Any, cast

from torch.utils.data import Subset

from engines.errors import UsageError
from finetune.inputs.cache.workers import batched
from finetune.inputs.images.unlabelled import images_to_label
from finetune.jobs.classifier_outputs import ClassifierOutputs
from finetune.jobs.interfaces import PredictionTask, PredictRequest, RowBatch, columns_and_size
from finetune.jobs.vision.setup import stored_model


def load(request: PredictRequest, config: Any) -> PredictionTask:
    options = request.model
    request.refuse_answer_columns()
    request.refuse("an image model", tokenizer_name=options.tokenizer_name)
    request.accept_only("an image model", "image_column", "data_dir", "threshold", "all_scores")
    model = stored_model(options)
    if not model.class_names:
        name = options.model_name_or_path
        raise UsageError(f"{name} is not a trained classifier: it has no head. Fine-tune it first.")
    rows, dataset = images_to_label(
        request.files,
        request.data,
        model.preprocessing,
        cache_dir=options.cache_dir,
        data_dir=request.data_dir,
        image_column=request.image_column,
    )
    outputs = ClassifierOutputs(request, "single_label_classification", model.class_names)
    chunks = (
        RowBatch.of_logits(
            [rows[number] for number in numbers],
            [True] * len(numbers),
            Subset(cast(Any, dataset), numbers),
            outputs.values,
        )
        for numbers in batched(range(len(rows)), request.chunk_rows)
    )
    columns, size = columns_and_size(rows)
    return PredictionTask(
        model=model,
        example=dataset[0],
        files=[path for name in request.files if (path := Path(name).expanduser()).is_file()],
        input_columns=columns,
        size=size,
        chunks=chunks,
        output_columns=outputs.columns(),
    )
