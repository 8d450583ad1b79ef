"""A model's config and tokenizer: what can be read, and checked, without its weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase

from engines.errors import UsageError
from engines.models.adapters.folder import AdapterFolder
from engines.models.pretrained import read_config
from finetune.modeling.options import ModelOptions


def load_config(options: ModelOptions) -> PreTrainedConfig:
    with _explained("--model_name_or_path", options.model_name_or_path):
        return read_config(options.model_name_or_path or "", **_hub_arguments(options))


def position_limit(config: PreTrainedConfig) -> int | None:
    """The most tokens that a causal LM takes at once, if it has such a limit."""
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def load_generation_config(options: ModelOptions, config: PreTrainedConfig) -> GenerationConfig:
    name, revision = _holder_of("generation_config.json", options)
    try:
        return GenerationConfig.from_pretrained(name, revision=revision, cache_dir=options.cache_dir)
    except OSError:
        # Older models have no such file; transformers then goes by their config too.
        return GenerationConfig.from_model_config(config)


def load_tokenizer(options: ModelOptions) -> PreTrainedTokenizerBase:
    """The model's tokenizer, with the user's added tokens."""
    own = options.tokenizer_name
    name, revision = (own, None) if own else _holder_of("tokenizer_config.json", options)
    arguments = _hub_arguments(options) | {"revision": revision}
    with _explained("--tokenizer_name" if options.tokenizer_name else "--model_name_or_path", name):
        tokenizer = AutoTokenizer.from_pretrained(name, **arguments)
    # For a folder with no tokenizer files, transformers makes a tokenizer that knows only its special tokens.
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)):
        raise UsageError(f"{name} has no tokenizer files. Name a tokenizer with --tokenizer_name.")
    tokenizer.add_tokens(list(options.added_tokens))
    tokenizer.add_tokens(list(options.added_special_tokens), special_tokens=True)
    return tokenizer


def _holder_of(file: str, options: ModelOptions) -> tuple[str | None, str | None]:
    """The model's name and revision; or its base's, if it is an adapter that was saved without the file."""
    adapter = AdapterFolder.at(options.model_name_or_path) if options.model_name_or_path else None
    if adapter is None or (adapter.path / file).is_file():
        return options.model_name_or_path, options.model_revision
    return adapter.base_name, adapter.base_revision


def _hub_arguments(options: ModelOptions) -> dict[str, Any]:
    return {
        "revision": options.model_revision,
        "cache_dir": options.cache_dir,
        "trust_remote_code": options.trust_remote_code,
    }


@contextmanager
def _explained(flag: str, name: str | None) -> Iterator[None]:
    if name is None:
        raise UsageError(f"no model is named. Pass {flag}.")
    is_folder = Path(name).is_dir()
    if not is_folder and (name.startswith((".", "/", "~")) or name.count("/") > 1):
        raise UsageError(f"{flag} {name}: no such folder.")
    try:
        yield
    except UsageError:
        raise
    except (OSError, ValueError) as error:
        cause = " ".join(str(error).strip().splitlines()[:2])
        if "trust_remote_code" in str(error):
            cause = "it comes with its own Python code. Read that code, then pass --trust_remote_code."
        elif isinstance(error, OSError) and not is_folder:
            cause = f"it is not a folder here, and the hub did not serve it. {cause}"
        raise UsageError(f"{flag} {name}: {cause}") from error
