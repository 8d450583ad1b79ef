"""The flags of `finetune export`."""

from dataclasses import dataclass
from pathlib import Path

from engines.errors import UsageError
from engines.options import check_options, option
from engines.settings import MIN_SHARD_MEGABYTES
from finetune.modeling.options import DtypeName, ModelOptions

USAGE = "finetune export FOLDER"


@dataclass(frozen=True, kw_only=True)
class ExportJob:
    """Turn a run or a checkpoint into a plain model folder with a model card."""

    examples = "finetune export runs/chat --merge --output_dir my-model"

    model_name_or_path: str = option("", "FOLDER: a run's folder, or one of its checkpoints.", group="export")
    output_dir: str = option("", "The folder to write. It must be new or empty.", group="export")
    merge: bool = option(False, "Merge an adapter into its base model, and write the full model.", group="export")
    dtype: DtypeName | None = option(
        None, "The dtype of the weights. Default: the base model's, and float32 for an adapter.", group="export"
    )
    max_shard_megabytes: float | None = option(
        None,
        "The size of a weights file, which also bounds the memory needed. Default: a tenth of the model, but between "
        "100 and 2000.",
        group="export",
        at_least=MIN_SHARD_MEGABYTES,
    )
    cache_dir: str | None = option(None, "Where downloads are cached. Default: Hugging Face's cache.", group="export")
    trust_remote_code: bool = option(False, "Run the Python code that comes with a base model.", group="export")

    def __post_init__(self) -> None:
        check_options(self)
        if not self.model_name_or_path or not self.output_dir:
            raise UsageError(f"name what to export, and where to: {USAGE} --output_dir OUT.")

    def model(self, folder: Path) -> ModelOptions:
        return ModelOptions(
            model_name_or_path=str(folder), cache_dir=self.cache_dir, trust_remote_code=self.trust_remote_code
        )
