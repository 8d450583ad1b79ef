"""`finetune export FOLDER`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from engines.distributed.launch import rank_info
from engines.errors import UsageError
from engines.options import check_options, option
from engines.settings import MIN_SHARD_MEGABYTES
from finetune.flags import parsing
from finetune.modeling.options import DtypeName, ModelOptions

_USAGE = "finetune export FOLDER"


@dataclass(frozen=True, kw_only=True)
class ExportJob:
    """Turn a run or a checkpoint into a plain model folder with a model card."""

    model_name_or_path: str = option("", "FOLDER: a run's folder, or one of its checkpoints.", group="export")
    output_dir: str = option("", "The folder to make. It must be new or empty.", group="export")
    merge: bool = option(False, "Fold an adapter into its base model, and write the whole model.", group="export")
    dtype: DtypeName | None = option(
        None, "That of the weights. Default: the base model's, and float32 for an adapter.", group="export"
    )
    max_shard_megabytes: float | None = option(
        None,
        "The size of a weights file, which also bounds the memory needed. Default: a tenth of the model, but from "
        "100 to 2000.",
        group="export",
        at_least=MIN_SHARD_MEGABYTES,
    )
    cache_dir: str | None = option(None, "Where downloads are kept. Default: Hugging Face's cache.", group="export")
    trust_remote_code: bool = option(False, "Run the Python code that comes with a base model.", group="export")

    def __post_init__(self) -> None:
        check_options(self)
        if not self.model_name_or_path or not self.output_dir:
            raise UsageError(f"name what to export, and where to: {_USAGE} --output_dir OUT.")

    def model(self, folder: Path) -> ModelOptions:
        return ModelOptions(
            model_name_or_path=str(folder), cache_dir=self.cache_dir, trust_remote_code=self.trust_remote_code
        )


def main(argv: Sequence[str]) -> None:
    named = ["--model_name_or_path"] if argv and not argv[0].startswith("-") else []
    job = parsing.parse(ExportJob, [*named, *argv], prog=_USAGE)
    if rank_info().size > 1:
        raise UsageError("finetune export runs in one process. Start it without a launcher.")
    # This takes seconds to import, which `--help` and a mistyped flag should not cost.
    from finetune.commands.export.run import export

    export(job)
    print(f"The model is in {job.output_dir}")
