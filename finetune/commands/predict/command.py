"""`finetune predict MODEL FILE`."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from engines.errors import UsageError
from engines.options import check_options, option
from engines.settings import MAX_DATALOADER_WORKERS, Settings
from finetune.commands.trained_model import OnTrainedModel
from finetune.console.table_output import format_for
from finetune.flags import parsing
from finetune.inputs.labels.options import ClassifyDataOptions
from finetune.inputs.options import ReadingOptions

_USAGE = "finetune predict MODEL FILE..."


@dataclass(frozen=True, kw_only=True)
class PredictJob(OnTrainedModel):
    """Label texts or pictures. MODEL is a trained classifier: a model, a run, a checkpoint or an adapter."""

    reading: ReadingOptions

    input_file: tuple[str, ...] = option(
        (), "FILE: tables or lines of text; pictures, folders or lists.", group="input"
    )
    text_columns: tuple[str, ...] = option((), "As in training. Default: the model's own columns.", group="input")
    max_length: int | None = option(None, "The most tokens read. Default: as in training.", group="input", at_least=2)
    image_column: str | None = option(None, "The column of a table that holds pictures' paths.", group="input")
    data_dir: str | None = option(None, "The folder that a list's paths start from.", group="input")
    skip_bad_rows: bool = option(
        False, "Give a row with no text no label, and leave out one that cannot be read.", group="input"
    )

    output_file: str | None = option(None, "A .csv, .tsv or .jsonl file. Default: the standard output.", group="output")
    all_scores: bool = option(False, "Add a column with each class's probability.", group="output")
    threshold: float | None = option(
        None,
        "For multi-label models, the probability above which a label applies. Default: 0.5.",
        group="output",
        above=0,
        below=1,
    )

    per_device_eval_batch_size: int | None = option(
        None, "The most examples in a forward pass.", group="speed", at_least=1
    )
    max_tokens_per_microbatch: int | None = option(
        None, "The most tokens in a forward pass.", group="speed", at_least=1
    )
    dataloader_num_workers: int = option(
        0, "Processes that read pictures ahead, per rank.", group="speed", at_least=0, at_most=MAX_DATALOADER_WORKERS
    )
    bf16: bool | None = option(None, "Compute in bfloat16. Default: where the device has it.", group="speed")
    fp16: bool = option(False, "Compute in float16.", group="speed")

    def __post_init__(self) -> None:
        check_options(self)
        if self.model_name_or_path is None or not self.input_file:
            raise UsageError(f"name the model and then what to label: {_USAGE} [flags].")
        if self.output_file is not None:
            format_for(Path(self.output_file).expanduser())

    @property
    def data(self) -> ClassifyDataOptions:
        reading = dataclasses.asdict(self.reading)
        return ClassifyDataOptions(text_columns=self.text_columns, skip_bad_rows=self.skip_bad_rows, **reading)

    @property
    def settings(self) -> Settings:
        return Settings(**parsing.shared_with(Settings, self))


def main(argv: Sequence[str]) -> None:
    words = list(takewhile(lambda word: not word.startswith("-"), argv))
    named = ["--model_name_or_path", words[0]] if words else []
    named += ["--input_file", *words[1:]] if words[1:] else []
    job = parsing.parse(PredictJob, [*named, *argv[len(words) :]], prog=_USAGE)
    # This takes seconds to import, which `--help` and a mistyped flag should not cost.
    from finetune.commands.predict.run import label

    label(job)
