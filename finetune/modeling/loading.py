"""A model's config and tokenizer: what can be read, and checked, without its weights."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase

from engines.errors import UsageError
from engines.models.adapters.folder import AdapterFolder
from engines.models.config_reading import read_config, read_generation_config
from engines.models.hub import ModelFiles, explain_hub_errors, model_files
from engines.models.tokenizer_files import note_folder
from finetune.modeling.options import ModelOptions

_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    # transformers does not fetch Gemma's, which converters need beside the trained model.
    "tokenizer.model",
)
_SENTENCEPIECE_FILES = ("source.spm", "sentencepiece.bpe.model", "spiece.model", "spm.model")


def load_config(options: ModelOptions) -> PreTrainedConfig:
    with _explain_errors(options.name_flag, options.model_name_or_path):
        return read_config(options.model_name_or_path or "", **_hub_arguments(options))


def load_generation_config(options: ModelOptions, config: PreTrainedConfig) -> GenerationConfig:
    name, revision = _location_of("generation_config.json", options)
    with _explain_errors(options.name_flag, name):
        own = read_generation_config(name or "", revision=revision, cache_dir=options.cache_dir)
    # Without the file, transformers also falls back on the model's config.
    return own or GenerationConfig.from_model_config(config)


def eos_token_ids(generation: GenerationConfig) -> list[int]:
    ids = generation.eos_token_id
    return [ids] if isinstance(ids, int) else list(ids or ())


def load_tokenizer(options: ModelOptions) -> PreTrainedTokenizerBase:
    """The model's tokenizer, with the user's added tokens, end token and padding token."""
    own = options.tokenizer_name
    name, revision = (own, None) if own else _location_of("tokenizer_config.json", options)
    with (
        _explain_errors("--tokenizer_name" if own else options.name_flag, name),
        model_files(name or "", "tokenizer", revision=revision, cache_dir=options.cache_dir) as files,
        explain_hub_errors(name or ""),
    ):
        tokenizer = _read_tokenizer(name or "", files, options)
    # For a folder with no tokenizer files, transformers makes a tokenizer that knows only its special tokens.
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)):
        raise UsageError(f"{name} has no tokenizer files. Name a tokenizer with --tokenizer_name.")
    tokenizer.add_tokens(list(options.added_tokens))
    tokenizer.add_tokens(list(options.added_special_tokens), special_tokens=True)
    for role in ("eos_token", "pad_token"):
        if (token := getattr(options, role)) is None:
            continue
        if token not in tokenizer.get_vocab():
            raise UsageError(
                f"--{role} {token!r:.200} is not a token of {name}. Name one of its tokens, or add this one with "
                "--added_special_tokens too."
            )
        setattr(tokenizer, role, token)
    return tokenizer


def _read_tokenizer(name: str, files: ModelFiles, options: ModelOptions) -> PreTrainedTokenizerBase:
    # transformers would treat a file that failed to download, such as the chat template, as absent.
    paths = [path for file in _TOKENIZER_FILES if (path := files.fetch(file))]
    arguments = _hub_arguments(options) | {"revision": files.revision, "local_files_only": bool(files.failure)}
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, **arguments)
    except Exception as error:
        # Each tokenizer class fails in its own way when a file is missing.
        if "trust_remote_code" not in str(error):
            files.raise_failure()
            if find_spec("sentencepiece") is None and any(map(files.fetch, _SENTENCEPIECE_FILES)):
                raise UsageError(
                    f"the tokenizer of {name} is a SentencePiece model. Run: pip install sentencepiece protobuf"
                ) from error
        raise
    # Other classes load with no vocabulary. Their length may not show it, since it counts the added tokens.
    vocabulary = tokenizer.vocab_files_names.values()
    if vocabulary and not any(files.fetch(file) for file in ("tokenizer.json", *vocabulary)):
        files.raise_failure()
    # Some multimodal models keep their template for the processor alone.
    if tokenizer.chat_template is None and (path := files.fetch("chat_template.json")):
        tokenizer.chat_template = _template_in(path)
    files.check_optional("tokenizer")
    if paths:
        note_folder(tokenizer, paths[0].parent)
    return tokenizer


def _template_in(path: Path) -> str:
    try:
        return json.loads(path.read_bytes())["chat_template"]
    except (KeyError, TypeError, ValueError) as error:
        raise UsageError(f'{path} is not a JSON object with a "chat_template". Fix it or remove it.') from error


def _location_of(file: str, options: ModelOptions) -> tuple[str | None, str | None]:
    """Return the model's name and revision, or its base model's if it is an adapter saved without `file`."""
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
def _explain_errors(flag: str, name: str | None) -> Iterator[None]:
    if name is None:
        raise UsageError(f"no model is named. Pass {flag}.")
    is_folder = Path(name).is_dir()
    if not is_folder and (name.startswith((".", "/", "~")) or name.count("/") > 1):
        raise UsageError(f"{flag} {name}: no such folder.")
    try:
        yield
    except UsageError:
        raise
    except (OSError, RecursionError, ValueError) as error:
        cause = " ".join(str(error).strip().splitlines()[:2])
        if "trust_remote_code" in str(error):
            cause = "it comes with its own Python code. Read that code, then pass --trust_remote_code."
        elif isinstance(error, RecursionError):
            cause = "one of its JSON files nests too deep to be read. Replace that file."
        elif isinstance(error, OSError) and not is_folder:
            cause = f"it is not a folder here, and the hub did not serve it. {cause}"
        raise UsageError(f"{flag} {name}: {cause}") from error
