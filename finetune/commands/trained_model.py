"""The flags that name the trained model for `finetune generate` and `finetune predict`."""

from dataclasses import dataclass

from engines.options import option
from finetune.flags import parsing
from finetune.modeling.options import ModelOptions


@dataclass(frozen=True, kw_only=True)
class TrainedModelFlags:
    model_name_or_path: str | None = option(None, "MODEL: a folder, or a name on the hub.", group="model")
    model_revision: str | None = option(None, "The branch, tag or commit of a hub model.", group="model")
    tokenizer_name: str | None = option(None, "The tokenizer, if it is not stored with the model.", group="model")
    cache_dir: str | None = option(None, "Where downloads are cached. Default: Hugging Face's cache.", group="model")
    trust_remote_code: bool = option(False, "Run the Python code that comes with a model.", group="model")

    @property
    def model(self) -> ModelOptions:
        return ModelOptions(**parsing.shared_with(ModelOptions, self))
