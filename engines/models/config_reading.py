"""Reads the config and the generation config of a model or adapter, by name or folder."""

from pathlib import Path
from typing import Any

from transformers import AutoConfig, GenerationConfig

from engines.models import rope_config
from engines.models.adapters.folder import CONTEXT_EXTENSION, AdapterFolder, refuse_hub_adapter
from engines.models.config_file import JOB_RECORD
from engines.models.hub import explain_hub_errors, model_files
from engines.storage.manifest import refuse_half


def read_config(name: str, *, revision: str | None = None, **keywords: Any) -> Any:
    """Read a model's config. An adapter without one gets its base model's, with the sizes and RoPE of its training."""
    if (adapter := AdapterFolder.at(name)) is None:
        if Path(name).is_dir() and not Path(name, "config.json").exists():
            refuse_half(Path(name))
        return read_stored_config(name, revision, **keywords)
    if (adapter.path / "config.json").is_file():
        config = read_stored_config(name, revision, **keywords)
    else:
        config = read_stored_config(adapter.base_name, adapter.base_revision, **keywords)
    if size := adapter.base_record.get("vocab_size"):
        config.get_text_config().vocab_size = size
    if job_record := adapter.base_record.get(JOB_RECORD):
        setattr(config, JOB_RECORD, job_record)
    rope_config.restore_extension(config, adapter.base_record.get(CONTEXT_EXTENSION, {}))
    if not adapter.base_record:
        # peft takes seconds to import, and only its users should wait for that.
        from engines.models.adapters.resizing import fit_config

        fit_config(config, adapter, bool(keywords.get("trust_remote_code")))
    return config


def read_generation_config(name: str, *, revision: str | None, cache_dir: str | None) -> GenerationConfig | None:
    """Read a model's generation config. Return None if it has none, as older models do not."""
    with model_files(name, "generation config", revision=revision, cache_dir=cache_dir) as files:
        path = files.fetch("generation_config.json")
        files.check_optional("generation config")
    return None if path is None else GenerationConfig.from_pretrained(path.parent)


def read_stored_config(name: str, revision: str | None, cache_dir: str | None = None, **keywords: Any) -> Any:
    """Read the config.json of a folder or repository as it is, without what an adapter there records."""
    with model_files(name, "config", revision=revision, cache_dir=cache_dir) as files, explain_hub_errors(name):
        if files.fetch("config.json") is None:
            refuse_hub_adapter(name, files)
        files.raise_failure()
        return AutoConfig.from_pretrained(name, revision=files.revision, cache_dir=cache_dir, **keywords)
