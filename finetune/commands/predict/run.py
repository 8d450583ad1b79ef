"""What `finetune predict` does: rows in, and the same rows out with a classifier's answers beside them."""

import logging
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, cast

from torch import Tensor
from torch.utils.data import Subset
from tqdm import tqdm

from engines import UsageError
from engines.distributed import world
from engines.objectives.classification.problem_types import ProblemType
from engines.trainer.inference import predictor
from finetune.commands.predict.command import PredictJob
from finetune.console.table_output import added_columns, format_for, table_writer
from finetune.inputs.cache.workers import batched, batched_by_size
from finetune.inputs.classify.dataset import TextEncoder, characters_in
from finetune.inputs.classify.examples import classify_max_length, model_length_limit
from finetune.inputs.classify.unlabelled import Texts
from finetune.inputs.readers.formats import format_by_name
from finetune.inputs.rows import Row, counted
from finetune.modeling.classifier import TrainedHead, trained_source
from finetune.modeling.loading import load_config, load_tokenizer

logger = logging.getLogger(__name__)

_ROWS_A_RANK = 1024
_CHUNK_CHARACTERS = 32_000_000


class RowBatch(NamedTuple):
    """Some of the input's rows, and an example for each of those whose `is_usable` is set."""

    rows: Sequence[Row]
    is_usable: Sequence[bool]
    examples: Any


@dataclass(frozen=True)
class Work:
    """A model, and input that has been checked to its end. `columns` are those of any row, as the files spell them."""

    model: Any
    problem_type: ProblemType
    classes: Sequence[str]
    files: Sequence[Path]
    columns: Sequence[str]
    size: int
    example: Any
    chunks: Iterator[RowBatch]


def label(job: PredictJob) -> None:
    """Collective. Rank 0 writes."""
    ranks = world.launched(job.settings.ddp_timeout)
    path = Path(job.output_file).expanduser() if job.output_file else None
    with ranks.together():
        work = _work(job, _ROWS_A_RANK * ranks.size)
        answers = _Answers.of(job, work)
        if path is not None and path.exists() and any(map(path.samefile, work.files)):
            raise UsageError(f"--output_file {path} is also the input. Choose another name.")
    with ExitStack() as stack:
        with ranks.together():
            if ranks.is_main:
                columns = [*work.columns, *answers.columns]
                write = stack.enter_context(table_writer(path, _format(path, work.files), columns))
        logits_of = stack.enter_context(predictor(work.model, work.example, job.settings, ranks))
        is_watched = ranks.is_main and sys.stderr.isatty() and (path is not None or not sys.stdout.isatty())
        bar = stack.enter_context(tqdm(total=work.size, unit=" rows", disable=not is_watched))
        for rows, is_usable, examples in work.chunks:
            logits = iter(logits_of(examples) if any(is_usable) else ())
            with ranks.together():
                for row, has_answer in zip(rows, is_usable, strict=True) if ranks.is_main else ():
                    write(row.as_written | answers.fields(next(logits) if has_answer else None))
            bar.update(len(rows))
    if path is not None:
        logger.info("Wrote %s to %s", counted(work.size, "row"), path)


def _work(job: PredictJob, chunk_rows: int) -> Work:
    try:
        config = load_config(job.model)
    except UsageError:
        # timm knows its models by names and configs of its own.
        from finetune.modeling.image_model import is_image_model

        if not is_image_model(job.model_name_or_path or ""):
            raise
        return _pictures(job, chunk_rows)
    return _pictures(job, chunk_rows) if config.model_type == "timm_wrapper" else _texts(job, config, chunk_rows)


def _texts(job: PredictJob, config: Any, chunk_rows: int) -> Work:
    _refuse(job, "a text model", "image_column", "data_dir")
    head, tokenizer = TrainedHead.required(config, job.model_name_or_path), load_tokenizer(job.model)
    texts = Texts.open(job.input_file, job.data, head.habits.columns if head.habits else None)
    limit, is_pair = model_length_limit(config, tokenizer), len(texts.columns.texts) == 2
    encoder = TextEncoder(tokenizer, classify_max_length(job.max_length or head.max_length, tokenizer, limit, is_pair))
    columns, size = _survey(row for row, _ in texts)

    def chunks() -> Iterator[RowBatch]:
        cut = 0
        for batch in batched_by_size(texts, chunk_rows, lambda row: characters_in(row[1]), _CHUNK_CHARACTERS):
            usable = [text for _, text in batch if text is not None]
            inputs, lengths = encoder.tokens(usable) if usable else ([], [])
            cut += sum(len(each["input_ids"]) < length for each, length in zip(inputs, lengths, strict=True))
            yield RowBatch([row for row, _ in batch], [text is not None for _, text in batch], [(x, 0) for x in inputs])
        if cut:
            logger.warning(
                "%s of %s cut to %d tokens (--max_length).", f"{cut:,}", counted(size, "row"), encoder.max_length
            )

    (inputs,), _ = encoder.tokens([["a"] * len(texts.columns.texts)])
    model = trained_source(job.model, config, tokenizer)
    return Work(model, head.problem_type, head.names, texts.split.files, columns, size, (inputs, 0), chunks())


def _pictures(job: PredictJob, chunk_rows: int) -> Work:
    from finetune.inputs.images.unlabelled import images_to_label
    from finetune.modeling.image_model import ImageModel

    _refuse(job, "an image model", "text_columns", "max_length", "tokenizer_name")
    model = ImageModel.named(job.model_name_or_path or "", revision=job.model_revision, cache_dir=job.cache_dir)
    if not model.class_names:
        raise UsageError(f"{job.model_name_or_path} is not a trained classifier: it has no head. Fine-tune it first.")
    rows, dataset = images_to_label(
        job.input_file,
        job.data,
        model.preprocessing,
        cache_dir=job.cache_dir,
        data_dir=job.data_dir,
        image_column=job.image_column,
    )
    chunks = (
        RowBatch([rows[number] for number in numbers], [True] * len(numbers), Subset(cast(Any, dataset), numbers))
        for numbers in batched(range(len(rows)), chunk_rows)
    )
    files = [path for name in job.input_file if (path := Path(name).expanduser()).is_file()]
    return Work(model, "single_label_classification", model.class_names, files, *_survey(rows), dataset[0], chunks)


@dataclass(frozen=True)
class _Answers:
    """From a row of logits to the fields that are added to a row."""

    problem_type: ProblemType
    classes: Sequence[str]
    threshold: float
    columns: Sequence[str]

    @classmethod
    def of(cls, job: PredictJob, work: Work) -> "_Answers":
        if work.problem_type != "multi_label_classification":
            _refuse(job, "not a multi-label model", "threshold")
        if work.problem_type == "regression":
            _refuse(job, "a regressor", "all_scores")
            names = ["predicted_value"] if len(work.classes) == 1 else [f"predicted_{name}" for name in work.classes]
        else:
            names = [
                "predicted_label",
                "predicted_score",
                *(f"score_{name}" for name in work.classes if job.all_scores),
            ]
        return cls(work.problem_type, work.classes, job.threshold or 0.5, added_columns(names, work.columns))

    def fields(self, logits: Tensor | None) -> dict[str, Any]:
        if logits is None:
            return dict.fromkeys(self.columns)
        return dict(zip(self.columns, self._values(logits), strict=False))

    def _values(self, logits: Tensor) -> Iterator[Any]:
        if self.problem_type == "regression":
            yield from map(_short, logits.tolist())
            return
        if self.problem_type == "multi_label_classification":
            scores = logits.sigmoid()
            chosen = (scores > self.threshold).nonzero().flatten().tolist()
            yield [self.classes[number] for number in chosen]
            yield [_short(score) for score in scores[chosen].tolist()]
        else:
            scores = logits.softmax(dim=0)
            yield self.classes[int(logits.argmax())]
            yield _short(scores.max().item())
        yield from map(_short, scores.tolist())


def _short(value: float) -> float:
    """Without the digits that float32 never held."""
    return float(f"{value:.7g}")


def _survey(rows: Iterable[Row]) -> tuple[list[str], int]:
    columns: dict[str, Any] = {}
    size = 0
    for row in rows:
        columns |= row.as_written
        size += 1
    return list(columns), size


def _format(path: Path | None, inputs: Sequence[Path]) -> str:
    """The standard output gets the format that is nearest to the input's."""
    if path is not None:
        return format_for(path)
    kind = format_by_name(inputs[0]) if inputs else None
    return "json" if kind in ("json", "parquet", "arrow") else "tsv" if kind == "tsv" else "csv"


def _refuse(job: PredictJob, what: str, *flags: str) -> None:
    for flag in flags:
        if getattr(job, flag):
            raise UsageError(f"--{flag} is set, but {job.model_name_or_path} is {what}. Leave it out.")
