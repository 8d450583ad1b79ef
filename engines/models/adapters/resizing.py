"""Infers the base model's sizes from an adapter that plain peft saved, since peft does not record them."""

from collections.abc import Mapping
from typing import Any

import torch
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, AutoModel, AutoModelForCausalLM, AutoTokenizer

from engines.models.adapters import peft_adapter
from engines.models.adapters.folder import WEIGHT_FILES, AdapterFolder
from engines.models.weight_files import WeightFiles


def fit_config(config: Any, adapter: AdapterFolder, trust_remote_code: bool) -> None:
    """Give `config` the vocabulary and the number of labels that the adapter's tensors have."""
    if (files := WeightFiles.in_folder(adapter.path, *WEIGHT_FILES)) is None:
        return
    # Some trainers save the config of a base that they had quantised on loading. Its files are not.
    if (adapter.path / "config.json").is_file():
        vars(config).pop("quantization_config", None)
    shapes = {peft_adapter.base_name(key): tensor.shape for key, tensor in files.read_all().items()}
    text_config = config.get_text_config()
    if hasattr(text_config, "vocab_size"):
        saved = _saved_rows(shapes, config, trust_remote_code)
        text_config.vocab_size = saved or max(text_config.vocab_size, *_rows_needed(adapter, trust_remote_code))
    is_classifier = adapter.config.get("task_type") == "SEQ_CLS"
    if is_classifier and type(config) in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        config.architectures = [MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)].__name__]
        if (labels := _labels(shapes)) and labels != config.num_labels:
            config.num_labels, config.problem_type = labels, None


def _saved_rows(shapes: Mapping[str, torch.Size], config: Any, trust_remote_code: bool) -> int | None:
    if all(".lora_A." in key or ".lora_B." in key for key in shapes):
        return None
    table = _input_embeddings_name(config, trust_remote_code)
    for key, shape in shapes.items():
        if f".{key}".endswith(f".{table}.weight"):
            return shape[0]
        if f".{key}".endswith(f".{table}.lora_embedding_A"):
            return shape[1]
    return None


def _input_embeddings_name(config: Any, trust_remote_code: bool) -> str:
    """Return the last part of the input embeddings' name, which is the same under every head."""
    auto_class = AutoModelForCausalLM if "AutoModelForCausalLM" in getattr(config, "auto_map", {}) else AutoModel
    with torch.device("meta"):
        model = auto_class.from_config(config, trust_remote_code=trust_remote_code)
    table = model.get_input_embeddings()
    return next(name for name, module in model.named_modules() if module is table).rpartition(".")[2]


def _rows_needed(adapter: AdapterFolder, trust_remote_code: bool) -> list[int]:
    """Return the rows needed by the trained tokens, and by the tokenizer, to which peft's auto classes resize."""
    needed = [max(adapter.trained_token_ids, default=0) + 1]
    if (adapter.path / "tokenizer_config.json").is_file():
        needed.append(len(AutoTokenizer.from_pretrained(adapter.path, trust_remote_code=trust_remote_code)))
    return needed


def _labels(shapes: Mapping[str, torch.Size]) -> int | None:
    """Return the number of labels. A head's layers before its last are square."""
    head = [shape for key, shape in shapes.items() if len(shape) == 2 and peft_adapter.is_in_classifier(key)]
    return next((rows for rows, columns in head if rows != columns), head[0][0] if head else None)
