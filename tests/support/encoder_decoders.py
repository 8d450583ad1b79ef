"""Tiny encoder-decoders, examples for them, and their loss in plain PyTorch."""

import torch
import transformers
from torch.nn.functional import cross_entropy

from tests.support import tiny

VOCABULARY = tiny.VOCABULARY

_T5 = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2, "dropout_rate": 0.0}
_T5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 12, "decoder_start_token_id": 0}
_BART = {"d_model": 16, "max_position_embeddings": 64, "init_std": 0.3, "dropout": 0.0, "attention_dropout": 0.0}
_BART |= {"pad_token_id": 0, "eos_token_id": 1, "decoder_start_token_id": 1, "forced_eos_token_id": None}
for _side in ("encoder", "decoder"):
    _BART |= {f"{_side}_layers": 2, f"{_side}_attention_heads": 2, f"{_side}_ffn_dim": 24, f"{_side}_layerdrop": 0.0}
_GEMMA = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "head_dim": 8}
_GEMMA |= {"num_key_value_heads": 1, "sliding_window": 4, "initializer_range": 0.3, "query_pre_attn_scalar": 8}
_GEMMA |= {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0, "vocab_size": VOCABULARY}

CONFIGS = {
    "t5": ("t5", _T5),
    "flan-t5": ("t5", _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    **{name: (name, _T5) for name in ("mt5", "umt5")},
    "longt5": ("longt5", _T5 | {"local_radius": 3}),
    **{name: (name, _BART) for name in ("bart", "mbart", "marian", "pegasus", "m2m_100", "blenderbot", "plbart")},
    "t5gemma": ("t5gemma", {"encoder": _GEMMA, "decoder": _GEMMA}),
}


def model(name="t5", **changes):
    model_type, values = CONFIGS[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **{"vocab_size": VOCABULARY, **values, **changes})
    built = transformers.AutoModelForSeq2SeqLM.from_config(config)
    if name == "marian":
        built.final_logits_bias.normal_()
    return built


def save(folder, name="t5", tokenizer=None, **changes):
    """A model folder as it is published: Flan-T5's has an output layer of its own, and Marian's has no positions."""
    tokenizer = tokenizer or tiny.byte_tokenizer()
    built = model(name, eos_token_id=tokenizer.eos_token_id, **changes)
    if name == "flan-t5":
        built.lm_head.weight = torch.nn.Parameter(0.2 * torch.randn_like(built.lm_head.weight))
        del built.all_tied_weights_keys["lm_head.weight"]
    built.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def rows(count, seed=0):
    generator = torch.Generator().manual_seed(seed)

    def text(longest):
        length = int(torch.randint(1, longest, (), generator=generator))
        return torch.randint(3, VOCABULARY, (length,), generator=generator).tolist()

    return [{"input_ids": text(50), "labels": text(20)} for _ in range(count)]


def token_losses(model, row, label_smoothing=0.0):
    """Of one unpadded example, whose labels the model shifts itself."""
    source, labels = torch.tensor([row["input_ids"]]), torch.tensor([row["labels"]])
    logits = model(input_ids=source, labels=labels, use_cache=False).logits
    return cross_entropy(logits[0], labels[0], reduction="none", label_smoothing=label_smoothing)
