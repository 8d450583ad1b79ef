"""The flags of `finetune export`."""

import importlib.util
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from engines.errors import UsageError
from engines.options import check_options, option
from engines.settings import MIN_SHARD_MEGABYTES
from finetune.jobs.hub_options import RepositoryOptions
from finetune.modeling.options import DtypeName, ModelOptions

USAGE = "finetune export FOLDER"
GGUF_FILE = "model.gguf"

Quantization = Literal[
    "bf16", "f16", "f32", "q8_0", "q6_k", "q5_k_m", "q5_k_s", "q4_k_m", "q4_k_s", "q3_k_l", "q3_k_m", "q3_k_s", "q2_k"
]


@dataclass(frozen=True, kw_only=True)
class ExportJob:
    """Turn a run or a checkpoint into a plain model folder or a GGUF file, with a model card."""

    examples = "finetune export runs/chat --merge --output_dir my-model"

    model_name_or_path: str = option("", "FOLDER: a run's folder, or one of its checkpoints.", group="export")
    output_dir: str = option(
        "", "The folder to write, which must be new or empty. An upload needs none.", group="export"
    )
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
    format: Literal["safetensors", "gguf"] = option(
        "safetensors", "gguf writes one merged file for llama.cpp, and a Modelfile for Ollama.", group="export"
    )
    quantization: Quantization | None = option(
        None, "The type of a GGUF file's weights. Those with a k need llama-quantize. Default: bf16.", group="export"
    )
    llama_cpp_dir: str | None = option(
        None,
        "llama.cpp's folder: for llama-quantize if that is not on the PATH, and for its converter if the model's "
        "architecture or tokenizer needs it.",
        group="export",
    )
    cache_dir: str | None = option(None, "Where downloads are cached. Default: Hugging Face's cache.", group="export")
    trust_remote_code: bool = option(False, "Run the Python code that comes with a base model.", group="export")
    hub: RepositoryOptions = field(default_factory=RepositoryOptions)

    def __post_init__(self) -> None:
        if isinstance(self.quantization, str):
            # llama.cpp writes these names in capitals.
            object.__setattr__(self, "quantization", self.quantization.lower())
        check_options(self)
        if not self.model_name_or_path or not (self.output_dir or self.hub.hub_model_id):
            raise UsageError(f"name what to export, and where to: {USAGE} --output_dir OUT.")
        if self.hub != RepositoryOptions() and not self.hub.hub_model_id:
            raise UsageError("--hub_private_repo and --hub_revision need --hub_model_id.")
        if self.format == "gguf":
            self._check_gguf()
        elif self.quantization or self.llama_cpp_dir:
            raise UsageError(f"--{'quantization' if self.quantization else 'llama_cpp_dir'} needs --format gguf.")

    def _check_gguf(self) -> None:
        if self.dtype:
            raise UsageError("--dtype has no effect on a GGUF file. Choose its type with --quantization.")
        if self.max_shard_megabytes:
            raise UsageError("--max_shard_megabytes has no effect on a GGUF file, which is one file. Leave it out.")
        if self.llama_cpp_dir and not Path(self.llama_cpp_dir).is_dir():
            raise UsageError(f"--llama_cpp_dir {self.llama_cpp_dir}: no such folder.")
        if importlib.util.find_spec("gguf") is None:
            raise UsageError("--format gguf needs the gguf package. Run: pip install 'ds-finetune[gguf]'")

    def model(self, folder: Path) -> ModelOptions:
        return ModelOptions(
            model_name_or_path=str(folder), cache_dir=self.cache_dir, trust_remote_code=self.trust_remote_code
        )
