"""Infers the base model's sizes from an adapter that plain peft saved, since peft does not record them."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_QUESTION_ANSWERING_MAPPING,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
    AutoModel,
    AutoModelForCausalLM,
    AutoTokenizer,
)

from engines.models import multimodal
from engines.models.adapters import peft_adapter
from engines.models.adapters.folder import WEIGHT_FILES, AdapterFolder
from engines.models.weight_files import WeightFiles

_CLASSES_OF_TASK = {
    "SEQ_CLS": MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    "TOKEN_CLS": MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
    "QUESTION_ANS": MODEL_FOR_QUESTION_ANSWERING_MAPPING,
}


def fit_config(config: Any, adapter: AdapterFolder, trust_remote_code: bool) -> None:
    """Give `config` the vocabulary and the number of labels that the adapter's tensors have."""
    if (files := WeightFiles.in_folder(adapter.path, *WEIGHT_FILES)) is None:
        return
    # Some trainers save the config of a base that they had quantised on loading. Its files are not.
    if (adapter.path / "config.json").is_file():
        vars(config).pop("quantization_config", None)
    shapes = {peft_adapter.base_name(key): tensor.shape for key, tensor in files.read_all().items()}
    text_config = config.get_text_config()
    classes = _CLASSES_OF_TASK.get(adapter.config.get("task_type") or "")
    if hasattr(text_config, "vocab_size"):
        saved = None
        if not all(".lora_A." in key or ".lora_B." in key for key in shapes):
            saved = _saved_vocab_size(shapes, _meta_model(config, classes is not None, trust_remote_code))
        text_config.vocab_size = saved or max(text_config.vocab_size, *_rows_needed(adapter, trust_remote_code))
    if classes is not None and type(config) in classes:
        config.architectures = [classes[type(config)].__name__]
        if (labels := _labels(shapes)) and labels != config.num_labels:
            config.num_labels, config.problem_type = labels, None


def _saved_vocab_size(shapes: Mapping[str, torch.Size], model: Any) -> int | None:
    """Infer `vocab_size` from the saved embeddings, or else from the output layer. `model` has the base's sizes."""
    name_of = {module: name for name, module in model.named_modules()}
    table, head = model.get_input_embeddings(), model.get_output_embeddings()
    # The last part of the embeddings' name is the same under every head.
    layers = {name_of[table].rpartition(".")[2]: table}
    if head is not None:
        layers[name_of[head]] = head
    for name, layer in layers.items():
        # A table may have rows beyond the vocabulary: Mllama's has eight.
        spare = len(layer.weight) - model.config.get_text_config().vocab_size
        for key, shape in shapes.items():
            if f".{key}".endswith(f".{name}.weight"):
                return shape[0] - spare
            if f".{key}".endswith(f".{name}.lora_embedding_A"):
                return shape[1] - spare
    return None


def _meta_model(config: Any, is_classifier: bool, trust_remote_code: bool) -> Any:
    """Build the language model if the adapter may be for one, and otherwise the model without a head."""
    auto_class = multimodal.published_auto_class(config)
    has_class = auto_class is not AutoModelForCausalLM or type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
    if "AutoModelForCausalLM" not in getattr(config, "auto_map", {}) and (is_classifier or not has_class):
        auto_class = AutoModel
    with torch.device("meta"):
        return auto_class.from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code)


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
