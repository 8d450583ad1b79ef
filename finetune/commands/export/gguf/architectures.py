"""The architectures that are written without llama.cpp's converter, and their hyperparameters in GGUF.

llama.cpp has much of each architecture built in, and reads no key for it. A config that departs from those parts would
load there and compute something else, so it is refused.
"""

import logging
import math
from dataclasses import dataclass
from typing import Any

import torch
from gguf import MODEL_ARCH, MODEL_ARCH_NAMES, GGUFWriter, RopeScalingType
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from engines.errors import UsageError
from engines.models.rope_config import global_rope
from finetune.commands.export.gguf.llama_cpp import NeedsConverter

logger = logging.getLogger(__name__)

_SLIDING, _FULL = "sliding_attention", "full_attention"
_YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True}


@dataclass(frozen=True)
class Architecture:
    """What llama.cpp assumes of a model."""

    id: MODEL_ARCH
    interleaves_rope: bool = False
    """Whether RoPE rotates neighbouring values. transformers pairs each with the one half a head away."""
    norm_offset: float = 0.0
    """What transformers adds to a norm's weight, and llama.cpp does not."""
    activations: tuple[str, ...] = ("silu",)
    may_untie: bool = True
    full_attention_period: int | None = None
    """Every so many layers one sees the whole input, and the others a window. None if there are no windows."""
    layers_of_27b: int | None = None
    """With this many layers, attention is scaled by `hidden_size / num_attention_heads`, not by `head_dim`."""

    @property
    def name(self) -> str:
        return MODEL_ARCH_NAMES[self.id]


_LLAMA = Architecture(MODEL_ARCH.LLAMA, interleaves_rope=True)
_GELU = ("gelu_pytorch_tanh",)
_GEMMA3 = Architecture(MODEL_ARCH.GEMMA3, norm_offset=1, activations=_GELU, full_attention_period=6, layers_of_27b=62)
ARCHITECTURES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": Architecture(MODEL_ARCH.QWEN2),
    "qwen3": Architecture(MODEL_ARCH.QWEN3),
    "smollm3": Architecture(MODEL_ARCH.SMOLLM3, interleaves_rope=True),
    # The first Gemma configs say "gelu" for the approximation that the models were trained with.
    "gemma": Architecture(MODEL_ARCH.GEMMA, norm_offset=1, activations=(*_GELU, "gelu"), may_untie=False),
    "gemma2": Architecture(
        MODEL_ARCH.GEMMA2, norm_offset=1, activations=_GELU, may_untie=False, full_attention_period=2, layers_of_27b=46
    ),
    "gemma3_text": _GEMMA3,
    "gemma3": _GEMMA3,
}


def architecture_of(config: Any) -> Architecture:
    architecture = ARCHITECTURES.get(config.model_type)
    if architecture is None or not type(config).__module__.startswith("transformers."):
        raise NeedsConverter(f"{config.model_type} is not one of the model types {', '.join(ARCHITECTURES)}")
    text = config.get_text_config()
    if differences := [*_differences(architecture, text), *_rope_differences(architecture, text)]:
        raise UsageError(
            f"llama.cpp's {architecture.name} would not compute this model, which has {' and '.join(differences)}. "
            "Export it without --format gguf."
        )
    return architecture


def add_hyperparameters(writer: GGUFWriter, architecture: Architecture, text: Any) -> None:
    """`text` is the config of the language model."""
    writer.add_vocab_size(text.vocab_size)
    writer.add_context_length(_context_length(architecture, text))
    writer.add_block_count(text.num_hidden_layers)
    writer.add_embedding_length(text.hidden_size)
    writer.add_feed_forward_length(text.intermediate_size)
    writer.add_head_count(text.num_attention_heads)
    writer.add_head_count_kv(text.num_key_value_heads)
    writer.add_key_length(head_dim(text))
    writer.add_value_length(head_dim(text))
    writer.add_layer_norm_rms_eps(text.rms_norm_eps)
    if architecture.full_attention_period:
        writer.add_sliding_window(text.sliding_window)
    if cap := getattr(text, "attn_logit_softcapping", None):
        writer.add_attn_logit_softcapping(cap)
    if cap := getattr(text, "final_logit_softcapping", None):
        writer.add_final_logit_softcapping(cap)
    _add_rope(writer, text)


def rope_factors(text: Any) -> Tensor | None:
    """Return what Llama 3's scaling divides each frequency by. GGUF stores that as a tensor."""
    rope = _rope(text)
    if rope["rope_type"] != "llama3":
        return None
    unscaled = rope["rope_theta"] ** -(torch.arange(0, head_dim(text), 2, dtype=torch.float64) / head_dim(text))
    return (unscaled / ROPE_INIT_FUNCTIONS["llama3"](text)[0]).float()


def head_dim(text: Any) -> int:
    return getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads


def _rope(text: Any) -> dict[str, Any]:
    rope = global_rope(text)
    assert rope is not None
    return rope


def _add_rope(writer: GGUFWriter, text: Any) -> None:
    rope = _rope(text)
    writer.add_rope_dimension_count(head_dim(text))
    writer.add_rope_freq_base(rope["rope_theta"])
    if local := text.rope_parameters.get(_SLIDING):
        writer.add_rope_freq_base_swa(local["rope_theta"])
        # Ollama's name for it.
        writer.add_float32(f"{writer.arch}.rope.local.freq_base", local["rope_theta"])
    if rope["rope_type"] == "linear":
        writer.add_rope_scaling_type(RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope["factor"])
    elif rope["rope_type"] == "yarn":
        original = rope["original_max_position_embeddings"]
        factor = rope.get("factor") or text.max_position_embeddings / original
        writer.add_rope_scaling_type(RopeScalingType.YARN)
        writer.add_rope_scaling_factor(factor)
        writer.add_rope_scaling_orig_ctx_len(original)
        # llama.cpp applies YaRN's usual scale itself, and multiplies it by this key.
        _, scale = ROPE_INIT_FUNCTIONS["yarn"](text, layer_type=_FULL if local else None)
        if not math.isclose(extra := scale / (1 + 0.1 * math.log(factor)), 1):
            writer.add_rope_scaling_attn_factors(extra)


def _context_length(architecture: Architecture, text: Any) -> int:
    """The most tokens for which llama.cpp computes what transformers does."""
    length, window = text.max_position_embeddings, getattr(text, "sliding_window", None)
    if _rope(text)["rope_type"] == "dynamic":
        logger.warning("llama.cpp has no dynamic RoPE scaling, so the context is the unscaled %d tokens.", length)
    has_windows = text.model_type == "mistral" or _SLIDING in (getattr(text, "layer_types", None) or ())
    if has_windows and window and window < length and not architecture.full_attention_period:
        logger.warning("llama.cpp has no sliding window for this model, so the context is one window: %d.", window)
        return window
    return length


def _differences(architecture: Architecture, text: Any) -> list[str]:
    found, layers = [], range(1, text.num_hidden_layers + 1)
    activation = getattr(text, "hidden_activation", None) or text.hidden_act
    if activation not in architecture.activations:
        found.append(f"the activation {activation}")
    biases = () if architecture is _LLAMA else ("attention_bias", "mlp_bias")
    found += [key for key in (*biases, "use_bidirectional_attention") if getattr(text, key, False)]
    if period := architecture.full_attention_period:
        if text.layer_types != [_SLIDING if layer % period else _FULL for layer in layers]:
            found.append("its own order of layer_types")
        is_27b = text.num_hidden_layers == architecture.layers_of_27b
        if text.query_pre_attn_scalar != (text.hidden_size // text.num_attention_heads if is_27b else head_dim(text)):
            found.append(f"a query_pre_attn_scalar of {text.query_pre_attn_scalar}")
    if architecture.id == MODEL_ARCH.GEMMA2:
        found += [
            f"no {key}" for key in ("attn_logit_softcapping", "final_logit_softcapping") if not getattr(text, key)
        ]
    if architecture.id == MODEL_ARCH.SMOLLM3 and any(bool(text.no_rope_layers[n - 1]) != bool(n % 4) for n in layers):
        found.append("its own no_rope_layers")
    return found


def _rope_differences(architecture: Architecture, text: Any) -> list[str]:
    found, rope, local = [], _rope(text), text.rope_parameters.get(_SLIDING)
    known = ("default", "dynamic", "linear", "yarn", *(["llama3"] if architecture is _LLAMA else []))
    if rope["rope_type"] not in known:
        found.append(f"{rope['rope_type']} RoPE")
    if local and local["rope_type"] != "default":
        found.append("scaled RoPE in its sliding windows")
    fixed: dict[str, Any] = {"partial_rotary_factor": 1} | (_YARN_DEFAULTS if rope["rope_type"] == "yarn" else {})
    if local:
        # llama.cpp would apply these to the layers with a window too.
        fixed |= dict.fromkeys(("attention_factor", "mscale"))
    return found + [f"RoPE's {key} {rope[key]}" for key, usual in fixed.items() if rope.get(key) not in (None, usual)]
