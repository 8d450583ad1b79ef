"""Writes the GGUF file, with one tensor in memory at a time."""

import logging
import math
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType, GGUFWriter, LlamaFileType
from torch import Tensor

from engines.errors import UsageError
from engines.models.formats import named_tensors, unique_names
from engines.models.multimodal import tower_parameters
from engines.system.memory import trim_heap
from finetune.commands.export.gguf.architectures import Architecture, add_hyperparameters, head_dim, rope_factors
from finetune.commands.export.gguf.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

FILE_TYPES = {
    "bf16": LlamaFileType.MOSTLY_BF16,
    "f16": LlamaFileType.MOSTLY_F16,
    "f32": LlamaFileType.ALL_F32,
    "q8_0": LlamaFileType.MOSTLY_Q8_0,
}
_DTYPES = {
    GGMLQuantizationType.BF16: torch.bfloat16,
    GGMLQuantizationType.F16: torch.float16,
    GGMLQuantizationType.F32: torch.float32,
}
_ROPE_FACTORS = "rope_freqs.weight"
_VALUES_AT_ONCE = 2**20


@dataclass(frozen=True)
class Weights:
    model: Any
    """The merged model, on the meta device."""
    tensors: Iterable[tuple[str, Tensor]]
    """Its values, in any order."""


@dataclass(frozen=True)
class _Slot:
    """A tensor's place in the file."""

    name: str
    type: GGMLQuantizationType
    offset: int
    """From the start of the first tensor."""


def write_file(
    path: Path, name: str, architecture: Architecture, vocabulary: Vocabulary, weights: Weights, stored_type: str
) -> None:
    """The header is made from the shapes alone, so each tensor can go to its place as soon as it is merged."""
    text, shapes = weights.model.config.get_text_config(), named_tensors(weights.model)
    names = _gguf_names(weights.model, architecture)
    extra = {} if (factors := rope_factors(text)) is None else {_ROPE_FACTORS: factors}
    with closing(GGUFWriter(path, architecture.name)) as writer:
        slots = _declare(writer, names | {key: key for key in extra}, {**shapes, **extra}, stored_type)
        _add_description(writer, name, stored_type, vocabulary.chat.sampling)
        add_hyperparameters(writer, architecture, text)
        vocabulary.add_to(writer, text.vocab_size)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    start = _aligned(path.stat().st_size)
    with path.open("r+b") as file:
        for tensors in (extra.items(), weights.tensors):
            for key, tensor in tensors:
                if slot := slots.pop(key, None):
                    file.seek(start + slot.offset)
                    converted = _in_llama_cpp(slot.name, tensor.detach(), architecture, head_dim(text))
                    for rows in converted.split(max(1, _VALUES_AT_ONCE // math.prod(converted.shape[1:]))):
                        file.write(_encoded(key, rows, slot.type))
                    trim_heap()
        file.truncate(_aligned(file.seek(0, 2)))
    assert not slots, f"no values came for {list(slots)}"


def _gguf_names(model: Any, architecture: Architecture) -> dict[str, str]:
    """Map the model's names to GGUF's. A tied output layer is left out, and llama.cpp then uses the embeddings."""
    name_map = gguf.get_tensor_name_map(architecture.id, model.config.get_text_config().num_hidden_layers)
    if towers := tower_parameters(model):
        logger.info("The GGUF file holds the language model alone, so it takes no images.")
    names = {}
    for key in unique_names(model):
        if key == "lm_head.weight" and not architecture.may_untie:
            raise UsageError(
                f"llama.cpp's {architecture.name} has no output layer apart from its embeddings, and this model's two "
                "differ. Train both or neither, or export without --format gguf."
            )
        if key not in towers:
            found = name_map.get_name(key.replace(".language_model.", "."), try_suffixes=(".weight", ".bias"))
            if found is None:
                raise UsageError(f"llama.cpp's {architecture.name} has no place for {key}. Leave out --format gguf.")
            names[key] = found
    return names


def _declare(
    writer: GGUFWriter, names: Mapping[str, str], tensors: Mapping[str, Tensor], stored_type: str
) -> dict[str, _Slot]:
    slots, offset = {}, 0
    for key, name in names.items():
        shape = tuple(tensors[key].shape)
        kind = _type_of(shape, GGMLQuantizationType[stored_type.upper()])
        size = math.prod(gguf.quant_shape_to_byte_shape(shape, kind))
        writer.add_tensor_info(name, shape, np.dtype(np.float32), size, raw_dtype=kind)
        slots[key] = _Slot(name, kind, offset)
        offset += _aligned(size)
    return slots


def _type_of(shape: tuple[int, ...], wanted: GGMLQuantizationType) -> GGMLQuantizationType:
    """llama.cpp's kernels take norms and biases only in fp32, and a quantised row only in complete blocks."""
    if len(shape) == 1:
        return GGMLQuantizationType.F32
    block, _ = gguf.GGML_QUANT_SIZES[wanted]
    return GGMLQuantizationType.BF16 if shape[-1] % block else wanted


def _add_description(writer: GGUFWriter, name: str, stored_type: str, sampling: Mapping[str, Any]) -> None:
    writer.add_type(gguf.GGUFType.MODEL)
    writer.add_name(name)
    writer.add_size_label(gguf.size_label(*writer.get_total_parameter_count()))
    writer.add_file_type(FILE_TYPES[stored_type])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    adders = {
        "temperature": writer.add_sampling_temp,
        "top_k": writer.add_sampling_top_k,
        "top_p": writer.add_sampling_top_p,
        "min_p": writer.add_sampling_min_p,
        "repetition_penalty": writer.add_sampling_penalty_repeat,
    }
    for setting, value in sampling.items():
        adders[setting](value)


def _in_llama_cpp(name: str, tensor: Tensor, architecture: Architecture, head_size: int) -> Tensor:
    """Return the values with which llama.cpp computes what transformers does with `tensor`."""
    if architecture.interleaves_rope and (".attn_q." in name or ".attn_k." in name):
        return tensor.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)
    if name.endswith("norm.weight"):
        return tensor.float() + architecture.norm_offset
    return tensor


def _encoded(key: str, rows: Tensor, kind: GGMLQuantizationType) -> memoryview:
    if kind not in _DTYPES:
        return gguf.quantize(rows.float().numpy(), kind).data
    rows = rows.to(_DTYPES[kind]).contiguous()
    if rows.dtype == torch.float16 and rows.isinf().any():
        raise UsageError(f"{key} has values too large for float16. Pass --quantization bf16.")
    return rows.view(torch.uint8).numpy().data


def _aligned(size: int) -> int:
    return GGUFWriter.ggml_pad(size, gguf.GGUF_DEFAULT_ALIGNMENT)
