"""The flags of `finetune predict`."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engines.errors import UsageError
from engines.options import check_options, option, options_of
from engines.settings import MAX_DATALOADER_WORKERS, Settings
from finetune.commands.trained_model import TrainedModelFlags
from finetune.console.table_output import format_for
from finetune.flags import parsing
from finetune.inputs.labels.options import ClassifyDataOptions
from finetune.inputs.options import ReadingOptions
from finetune.inputs.pairs.options import PairDataOptions

USAGE = "finetune predict MODEL FILE..."

_FOR_ANY_MODEL = {"input_file", "output_file", "skip_bad_rows"}
_ANSWERS = "a reward model's input (recognised by the columns' names unless given)"
_QUESTIONS = "question answering"


@dataclass(frozen=True, kw_only=True)
class PredictJob(TrainedModelFlags):
    """Add a model's predictions to a file's rows: labels, tags, answers, filled masks or rewards. MODEL is a model, a
    run, a checkpoint or an adapter.
    """

    examples = """
        finetune predict runs/tickets inbox.csv --output_file labelled.csv
        finetune predict runs/reward answers.jsonl --output_file scored.jsonl
    """

    reading: ReadingOptions

    input_file: tuple[str, ...] = option(
        (), "FILE: tables or text files; or images, folders of images or list files.", group="input"
    )
    text_columns: tuple[str, ...] = option(
        (), "The columns of text. Default: those that the model was trained on.", group="input"
    )
    max_length: int | None = option(
        None,
        "Truncate texts to this many tokens. For a reward model, a longer text is a bad row. Default: as in training.",
        group="input",
        at_least=2,
    )
    image_column: str | None = option(None, "The column of a table that holds the image paths.", group="input")
    data_dir: str | None = option(None, "The folder that the paths in a list file are relative to.", group="input")
    skip_bad_rows: bool = option(
        False, "Leave a row with no text unlabelled, and skip a row that cannot be read.", group="input"
    )

    prompt_column: str | None = option(None, "The column of prompts, as texts or messages.", group=_ANSWERS)
    completion_column: str | None = option(None, "The column of answers, or of complete texts.", group=_ANSWERS)
    chosen_column: str | None = option(None, "The column of each pair's preferred answer.", group=_ANSWERS)
    rejected_column: str | None = option(None, "The column of each pair's other answer.", group=_ANSWERS)

    question_column: str | None = option(None, "The column of questions.", group=_QUESTIONS)
    context_column: str | None = option(None, "The column of the texts that hold the answers.", group=_QUESTIONS)
    doc_stride: int | None = option(
        None,
        "How many tokens a window of --max_length shares with the next. Default: as in training.",
        group=_QUESTIONS,
        at_least=0,
    )
    max_answer_length: int | None = option(
        None, "The most tokens in an answer. Default: as in training, or 30.", group=_QUESTIONS, at_least=1
    )
    null_score_diff_threshold: float | None = option(
        None,
        "Give no answer if that outscores the best answer by more than this. Default: as in training. A model from "
        "elsewhere always answers.",
        group=_QUESTIONS,
    )

    output_file: str | None = option(None, "A .csv, .tsv or .jsonl file. Default: standard output.", group="output")
    all_scores: bool = option(False, "Add a column for each class, with its probability.", group="output")
    top_k: int | None = option(
        None,
        "For a masked language model, add a column with this many candidates for each mask.",
        group="output",
        at_least=1,
        at_most=1000,
    )
    threshold: float | None = option(
        None,
        "For multi-label models, the probability above which a label applies. Default: 0.5.",
        group="output",
        above=0,
        below=1,
    )

    per_device_eval_batch_size: int | None = option(
        None, "The most examples in a micro-batch.", group="speed", at_least=1
    )
    max_tokens_per_microbatch: int | None = option(None, "The most tokens in a micro-batch.", group="speed", at_least=1)
    dataloader_num_workers: int = option(
        0, "Worker processes that load images, per rank.", group="speed", at_least=0, at_most=MAX_DATALOADER_WORKERS
    )
    bf16: bool | None = option(None, "Compute in bfloat16. Default: on where the device supports it.", group="speed")
    fp16: bool = option(False, "Compute in float16.", group="speed")

    def __post_init__(self) -> None:
        check_options(self)
        if self.model_name_or_path is None or not self.input_file:
            raise UsageError(f"name the model and then what to label: {USAGE} [flags].")
        if self.output_file is not None:
            format_for(Path(self.output_file).expanduser())

    @property
    def model_specific(self) -> dict[str, Any]:
        """The flags that apply only to some kinds of model. Each job names those that it takes."""
        general = {field.name for cls in (TrainedModelFlags, Settings) for field in options_of(cls)} | _FOR_ANY_MODEL
        return {field.name: getattr(self, field.name) for field in options_of(self) if field.name not in general}

    @property
    def data(self) -> ClassifyDataOptions:
        reading = dataclasses.asdict(self.reading)
        return ClassifyDataOptions(text_columns=self.text_columns, skip_bad_rows=self.skip_bad_rows, **reading)

    @property
    def answers(self) -> PairDataOptions:
        return PairDataOptions(**dataclasses.asdict(self.reading), **parsing.shared_with(PairDataOptions, self))

    @property
    def settings(self) -> Settings:
        return Settings(**parsing.shared_with(Settings, self))
