"""Writes a tokenizer as the files that it was loaded from, with only the changes that were made to it.

transformers 5 saves fewer files than it loads, leaving out SentencePiece's model and the merges, and it writes keys on
which transformers 4 fails. Converters and servers need the files as the model's makers published them.
"""

import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash
from huggingface_hub import try_to_load_from_cache
from transformers import AutoTokenizer
from transformers.tokenization_utils_base import VERY_LARGE_INTEGER

from engines.storage.manifest import is_unlisted
from engines.storage.run_folder import TOKENIZER_FILES

logger = logging.getLogger(__name__)

CONFIG_FILE = "tokenizer_config.json"

_BACKEND_FILE, _SPECIAL_FILE, _ADDED_FILE = "tokenizer.json", "special_tokens_map.json", "added_tokens.json"
_FOLDER_ATTRIBUTE = "ds_finetune_folder"
_EXTRA, _ADDITIONAL = "extra_special_tokens", "additional_special_tokens"
_SETTINGS = ("padding_side", "truncation_side", "model_max_length")
_GENERIC_CLASS = "PreTrainedTokenizerFast"
# Some of these say how a tokenizer was loaded, and `_with_changes` writes the others.
_NOT_OPTIONS = {"name_or_path", "is_local", "local_files_only"}
_NOT_OPTIONS |= {"tokenizer_class", "chat_template", "added_tokens_decoder", _EXTRA, _ADDITIONAL}

Files = dict[str, bytes]


def note_folder(tokenizer: Any, folder: Path) -> None:
    """Say where a tokenizer's files are. One from the hub does not always know."""
    setattr(tokenizer, _FOLDER_ATTRIBUTE, folder)


class TokenizerFiles:
    """The base's files are read at once, since its folder may be gone by the time of a save."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        folder = _folder_of(tokenizer)
        self._base = {} if folder is None else _read(folder)
        self._chosen: dict[str, Files] = {}

    def write(self, folder: Path) -> None:
        """At the first call the folder should hold the model's config, which may decide the tokenizer's class."""
        try:
            self._tokenizer.save_pretrained(folder)
        except Exception as error:
            # The tokenizers library reports a failed write as a bare Exception.
            if "os error" in str(error):
                raise OSError(str(error)) from error
            raise
        if CONFIG_FILE not in (saved := _read(folder)):
            return
        key = xxhash.xxh3_128_hexdigest(b"".join(saved.values()))
        if key not in self._chosen:
            self._chosen[key] = self._choose(saved, folder)
        _replace(folder, self._chosen[key])

    def _choose(self, saved: Files, folder: Path) -> Files:
        """The base's files serve only if transformers reads them as the tokenizer that was trained with."""
        tokenizer, config = self._tokenizer, with_older_keys(json.loads(saved[CONFIG_FILE]))
        if not self._base or "auto_map" in config:
            return saved | {CONFIG_FILE: _encoded(config)}
        for with_class in (False, True):
            # Each tokenizer class fails in its own way on files that are not its own.
            with suppress(Exception):
                files = _with_changes(self._base, saved, tokenizer, with_class=with_class)
                loaded = _loaded(files, folder)
                if (with_options := _with_options(files, config, loaded, tokenizer)) != files:
                    files, loaded = with_options, _loaded(with_options, folder)
                if type(loaded) is type(tokenizer) and _meaning(loaded) == _meaning(tokenizer):
                    return files
        logger.warning(
            "The tokenizer differs from the files that it was loaded from by more than tokens and a template, so it is "
            "saved as this version of transformers writes it."
        )
        files = saved | {CONFIG_FILE: _encoded(config)}
        if tokenizer.is_fast:
            with suppress(Exception):
                files = self._with_vocabulary_files(files, folder)
            with suppress(Exception):
                files = _with_class_that_keeps_ends(files, tokenizer, folder)
        return files

    def _with_vocabulary_files(self, files: Files, folder: Path) -> Files:
        """Add the base's files such as SentencePiece's model, unless the vocabulary is no longer theirs."""
        _replace(folder, self._base)
        if _rules(type(self._tokenizer).from_pretrained(folder))["model"] != _rules(self._tokenizer)["model"]:
            return files
        outdated = (_SPECIAL_FILE, _ADDED_FILE, "chat_template.")
        kept = {name: content for name, content in self._base.items() if not name.startswith(outdated)}
        # A tool that reads those files looks here for the added tokens.
        return kept | _with_keys(files, added_tokens_decoder=_added_entries(self._tokenizer))


def with_older_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """Respell a tokenizer_config.json of transformers 5, so that version 4 reads it too."""
    config = dict(config)
    if isinstance(config.get(_EXTRA), list):
        config[_ADDITIONAL] = config.pop(_EXTRA)
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = _GENERIC_CLASS
    return config


def _with_changes(base: Files, saved: Files, tokenizer: Any, *, with_class: bool) -> Files:
    """A file that needs no change keeps its bytes."""
    own = with_older_keys(json.loads(saved[CONFIG_FILE]))
    before = {name: json.loads(base[name]) for name in (CONFIG_FILE, _SPECIAL_FILE, _ADDED_FILE) if name in base}
    after = {name: dict(content) for name, content in before.items()}
    config = after[CONFIG_FILE] = with_older_keys(after.get(CONFIG_FILE, {}))
    special = {**tokenizer.special_tokens_map, _ADDITIONAL: list(map(str, tokenizer.extra_special_tokens))}
    stated = config | before.get(_SPECIAL_FILE, {})
    for name, token in special.items():
        if _texts(stated.get(name)) != _texts(token):
            config[name] = after.get(_SPECIAL_FILE, {})[name] = token
    for name in _SETTINGS:
        if (value := getattr(tokenizer, name)) != config.get(name, getattr(type(tokenizer), name, VERY_LARGE_INTEGER)):
            config[name] = value
    if with_class:
        config["tokenizer_class"] = own["tokenizer_class"]
    # The templates are as transformers saved them, in files that take precedence over the config's key.
    files = saved | {name: content for name, content in base.items() if not name.startswith("chat_template.")}
    if "chat_template" in config and isinstance(tokenizer.chat_template, str):
        config["chat_template"] = tokenizer.chat_template
    if new := _new_tokens(base, tokenizer):
        entries = config["added_tokens_decoder"] = _added_entries(tokenizer)
        after.get(_ADDED_FILE, {}).update(new)
        if _BACKEND_FILE in base:
            added = [{"id": int(number), **entry} for number, entry in entries.items()]
            files[_BACKEND_FILE] = _encoded(json.loads(base[_BACKEND_FILE]) | {"added_tokens": added})
    return files | {name: _encoded(content) for name, content in after.items() if content != before.get(name)}


def _with_options(files: Files, own: Mapping[str, Any], loaded: Any, tokenizer: Any) -> Files:
    """Take from the tokenizer's `own` config what `loaded` lacks, such as a language or the template's variables."""
    config = json.loads(files[CONFIG_FILE])
    names = (name for name in (own.keys() | config.keys()) - _NOT_OPTIONS if not name.endswith("_file"))
    changed = {name for name in names if _option(loaded, name) != _option(tokenizer, name)}
    kept = {name: value for name, value in config.items() if name not in changed}
    new = kept | {name: value for name, value in own.items() if name in changed}
    return files if new == config else files | {CONFIG_FILE: _encoded(new)}


def _option(tokenizer: Any, name: str) -> Any:
    return getattr(tokenizer, name, tokenizer.init_kwargs.get(name))


def _with_class_that_keeps_ends(files: Files, tokenizer: Any, folder: Path) -> Files:
    """A model's own class rebuilds parts of tokenizer.json: T5's would end every input with a new end token.

    The generic class reads the file as it is, but cannot switch between languages.
    """
    if hasattr(tokenizer, "src_lang") or _loaded(files, folder).encode("a") == tokenizer.encode("a"):
        return files
    generic = _with_keys(files, tokenizer_class=_GENERIC_CLASS, model_input_names=tokenizer.model_input_names)
    return generic if _loaded(generic, folder).encode("a") == tokenizer.encode("a") else files


def _with_keys(files: Files, **keys: Any) -> Files:
    return files | {CONFIG_FILE: _encoded(json.loads(files[CONFIG_FILE]) | keys)}


def _added_entries(tokenizer: Any) -> dict[str, Any]:
    return {str(number): token.__getstate__() for number, token in tokenizer.added_tokens_decoder.items()}


def _new_tokens(base: Files, tokenizer: Any) -> dict[str, int]:
    if _BACKEND_FILE in base:
        known = {token["content"] for token in json.loads(base[_BACKEND_FILE]).get("added_tokens") or ()}
        return {text: number for text, number in tokenizer.get_added_vocab().items() if text not in known}
    return {text: number for text, number in tokenizer.get_added_vocab().items() if number >= tokenizer.vocab_size}


def _texts(tokens: Any) -> list[str]:
    """A special token is stored as its text or as an object, and some keys hold a list of them."""
    listed = tokens if isinstance(tokens, list) else [tokens]
    return [token["content"] if isinstance(token, dict) else token for token in listed if token is not None]


def _loaded(files: Files, folder: Path) -> Any:
    _replace(folder, files)
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def _meaning(tokenizer: Any) -> list[Any]:
    settings = (getattr(tokenizer, name) for name in (*_SETTINGS, "chat_template", "split_special_tokens"))
    return [_rules(tokenizer), tokenizer.special_tokens_map, set(tokenizer.all_special_tokens), *settings]


def _rules(tokenizer: Any) -> dict[str, Any]:
    if not tokenizer.is_fast:
        return {"vocabulary": tokenizer.get_vocab(), "start and end": tokenizer("")["input_ids"]}
    # A call that pads or truncates leaves its arguments in these.
    return json.loads(tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}


def _folder_of(tokenizer: Any) -> Path | None:
    if (noted := getattr(tokenizer, _FOLDER_ATTRIBUTE, None)) is not None:
        return Path(noted)
    if not (name := getattr(tokenizer, "name_or_path", None)):
        return None
    if Path(name).is_dir():
        return Path(name)
    paths = [path for key, path in tokenizer.init_kwargs.items() if key.endswith("_file")]
    with suppress(ValueError):
        paths.append(try_to_load_from_cache(name, CONFIG_FILE))
    return next((Path(path).parent for path in paths if isinstance(path, str)), None)


def _paths(folder: Path) -> list[Path]:
    found = {path for pattern in TOKENIZER_FILES for path in folder.glob(pattern)}
    # chat_template.json is a processor's file.
    return sorted(path for path in found if path.is_file() and path.name != "chat_template.json")


def _read(folder: Path) -> Files:
    return {path.name: path.read_bytes() for path in _paths(folder) if not is_unlisted(path)}


def _replace(folder: Path, files: Files) -> None:
    for path in _paths(folder):
        path.unlink()
    for name, content in files.items():
        (folder / name).write_bytes(content)


def _encoded(content: Mapping[str, Any]) -> bytes:
    return (json.dumps(content, indent=2, ensure_ascii=False) + "\n").encode()
