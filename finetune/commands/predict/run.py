"""Runs `finetune predict`: writes each input row with the model's predictions beside it."""

import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from tqdm import tqdm

from engines import UsageError
from engines.distributed import world
from engines.trainer.inference import predictor
from finetune.commands.predict.flags import PredictJob
from finetune.console.table_output import added_columns, format_for, table_writer
from finetune.inputs.readers.formats import format_by_name
from finetune.inputs.rows import counted
from finetune.jobs import job_for_model, jobs_supporting
from finetune.jobs.interfaces import PredictionTask, PredictRequest, RowBatch

logger = logging.getLogger(__name__)

_ROWS_PER_RANK = 1024


def predict(job: PredictJob) -> None:
    """Collective. Rank 0 writes the output."""
    ranks = world.launched(job.settings.ddp_timeout)
    path = Path(job.output_file).expanduser() if job.output_file else None
    with ranks.together():
        task = _load_task(job, _ROWS_PER_RANK * ranks.size)
        if path is not None and path.exists() and any(map(path.samefile, task.files)):
            raise UsageError(f"--output_file {path} is also the input. Choose another name.")
    added = added_columns(task.output_columns, task.input_columns)
    with ExitStack() as stack:
        with ranks.together():
            if ranks.is_main:
                columns = [*task.input_columns, *added]
                write = stack.enter_context(table_writer(path, _format(path, task.files), columns))
        predictions_for = stack.enter_context(predictor(task.model, task.example, job.settings, ranks, task.objective))
        shows_progress = ranks.is_main and sys.stderr.isatty() and (path is not None or not sys.stdout.isatty())
        bar = stack.enter_context(tqdm(total=task.size, unit=" rows", disable=not shows_progress))
        for chunk in task.chunks:
            predictions = predictions_for(chunk.examples) if len(chunk.examples) else []
            with ranks.together():
                if ranks.is_main:
                    for row in _output_rows(chunk, predictions, added):
                        write(row)
            bar.update(len(chunk.rows))
    if path is not None:
        logger.info("Wrote %s to %s", counted(task.size, "row"), path)


def _load_task(job: PredictJob, chunk_rows: int) -> PredictionTask:
    request = PredictRequest(
        model=job.model,
        files=job.input_file,
        data=job.data,
        answers=job.answers,
        max_length=job.max_length,
        image_column=job.image_column,
        data_dir=job.data_dir,
        threshold=job.threshold,
        all_scores=job.all_scores,
        chunk_rows=chunk_rows,
        flags=job.model_specific,
    )
    trained_by, config = job_for_model(job.model, list(jobs_supporting("predict").values()), trains=False)
    return trained_by.module("predict").load(request, config)


def _output_rows(chunk: RowBatch, predictions: Any, columns: Sequence[str]) -> Iterator[dict[str, Any]]:
    values = iter(chunk.decode(predictions) if any(chunk.is_usable) else ())
    for row, is_usable in zip(chunk.rows, chunk.is_usable, strict=True):
        if is_usable:
            yield row.as_written | dict(zip(columns, next(values), strict=False))
        else:
            yield row.as_written | dict.fromkeys(columns)


def _format(path: Path | None, inputs: Sequence[Path]) -> str:
    """Standard output gets the format that is closest to the input's."""
    if path is not None:
        return format_for(path)
    kind = format_by_name(inputs[0]) if inputs else None
    if kind in ("json", "parquet", "arrow", "conll"):
        return "json"
    return "tsv" if kind == "tsv" else "csv"
