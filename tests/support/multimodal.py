"""Tiny multimodal models, in folders like the published ones."""

import contextlib
import copy
import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support import tiny

PROCESSOR = {"preprocessor_config.json": {"do_resize": False}, "processor_config.json": {"image_seq_length": 4}}

_TEXT = {"vocab_size": 257, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "head_dim": 8}
_TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.2}
_TEXT |= {"pad_token_id": 256, "bos_token_id": 256, "eos_token_id": 256}
_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
_IMAGES = {"image_size": 4, "patch_size": 2}
_QWEN_VISION = {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 1, "out_hidden_size": 16}
_QWEN_VISION |= {"patch_size": 2, "spatial_merge_size": 1, "num_position_embeddings": 4}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 1.0, "mrope_section": [2, 1, 1]}
_DELTA_NET = {"linear_key_head_dim": 4, "linear_value_head_dim": 4, "linear_num_key_heads": 1}
_DELTA_NET |= {"linear_num_value_heads": 2, "layer_types": ["linear_attention", "full_attention"]}
_PER_LAYER = {"hidden_size_per_layer_input": 4, "num_kv_shared_layers": 0, "sliding_window": 6}
_PER_LAYER |= {"layer_types": ["sliding_attention", "full_attention"]}
_GEMMA_3N_TEXT = {"vocab_size_per_layer_input": 249, "laurel_rank": 2, "activation_sparsity_pattern": [0.0, 0.0]}
_GEMMA_3N_TEXT |= {"pad_token_id": 0}
_GEMMA_3N_AUDIO = {"hidden_size": 8, "conf_num_hidden_layers": 1, "conf_num_attention_heads": 1, "input_feat_size": 8}

# By model type: the text config's own keywords, and the rest of the config.
_CONFIGS = {
    "qwen3_5": (_DELTA_NET | {"rope_parameters": _MROPE}, {"vision_config": _QWEN_VISION}),
    "qwen3_vl": ({"rope_parameters": _MROPE}, {"vision_config": _QWEN_VISION | {"deepstack_visual_indexes": [0]}}),
    "mistral3": ({}, {"vision_config": _VISION | _IMAGES, "image_token_index": 300}),
    "gemma3": ({"sliding_window": 6}, {"vision_config": _VISION | _IMAGES, "mm_tokens_per_image": 4}),
    "gemma3n": (
        _PER_LAYER | _GEMMA_3N_TEXT,
        {
            "vision_config": {"architecture": "test_resnet", "hidden_size": 8, "vocab_offset": 249, "vocab_size": 4},
            "audio_config": _GEMMA_3N_AUDIO | {"sscp_conv_channel_size": [2, 2], "vocab_offset": 253, "vocab_size": 4},
        },
    ),
    "gemma4": (
        _PER_LAYER | {"vocab_size_per_layer_input": 257, "global_head_dim": 8},
        {"vision_config": _VISION | {"num_key_value_heads": 1, "head_dim": 8, "position_embedding_size": 4}},
    ),
    "llama4": (
        {"intermediate_size_mlp": 24, "num_local_experts": 2},
        {
            "vision_config": _VISION
            | _IMAGES
            | {"vision_output_dim": 8, "projector_input_dim": 8, "projector_output_dim": 8}
        },
    ),
    "mllama": (
        {"cross_attention_layers": [1], "num_hidden_layers": 3},
        {
            "vision_config": _VISION
            | _IMAGES
            | {"num_global_layers": 1, "intermediate_layers_indices": [0], "vision_output_dim": 16}
        },
    ),
}
MODEL_TYPES = list(_CONFIGS)


def multimodal_lm(model_type, **text_changes):
    text, others = copy.deepcopy(_CONFIGS[model_type])
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, text_config=_TEXT | text | text_changes, **others)
    return transformers.AutoModelForImageTextToText.from_config(config)


def save_multimodal_lm(folder, model_type, dtype=torch.float32, **text_changes):
    multimodal_lm(model_type, **text_changes).to(dtype).save_pretrained(folder)
    tiny.byte_tokenizer().save_pretrained(folder)
    for name, content in PROCESSOR.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def load(folder, auto_class=transformers.AutoModelForImageTextToText, **keywords):
    """By transformers, which must find every tensor."""
    model, report = auto_class.from_pretrained(folder, output_loading_info=True, **keywords)
    assert not report["missing_keys"]
    return model


def as_its_card_says(folder):
    """The model that the code in an export's README.md loads. A base model's folder must lie beside the export."""
    code, names = (folder / "README.md").read_text().partition("```python")[2].partition("```")[0], {}
    with contextlib.chdir(folder.parent):
        exec(code, names)
    return names["model"]


def rewrite_weights(folder, change):
    path = folder / "model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    save_file(change(tensors), path, {"format": "pt"})
