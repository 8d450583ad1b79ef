"""The flags that name a Hugging Face model and its tokenizer."""

from dataclasses import dataclass

from engines.options import check_options, option


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    model_name_or_path: str | None = option(None, "A model on the Hugging Face hub, or a folder.", group="model")
    model_revision: str | None = option(None, "The branch, tag or commit of a hub model.", group="model")
    tokenizer_name: str | None = option(None, "Where the tokenizer is, if not with the model.", group="model")
    added_tokens: tuple[str, ...] = option((), "Ordinary tokens to add to the vocabulary.", group="model")
    added_special_tokens: tuple[str, ...] = option((), "Special tokens to add to the vocabulary.", group="model")
    attn_implementation: str | None = option(
        None, "The attention kernel, by transformers' name: sdpa, eager, flash_attention_2.", group="model"
    )
    cache_dir: str | None = option(
        None, "Where downloads and tokenised data are kept. Default: Hugging Face's cache.", group="model"
    )
    trust_remote_code: bool = option(False, "Run the Python code that comes with a model.", group="model")

    def __post_init__(self) -> None:
        check_options(self)
