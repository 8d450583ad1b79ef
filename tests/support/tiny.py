"""Tiny models built from their configs, and rows of very unequal length."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCABULARY = 264

_SIZES = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_TOKENS = {"bos_token_id": 256, "eos_token_id": 256, "pad_token_id": None}
_LLAMA = {"intermediate_size": 48, "num_key_value_heads": 2}
CONFIGS = {
    "llama": ("llama", _LLAMA),
    "llama_tied": ("llama", {**_LLAMA, "tie_word_embeddings": True}),
    "mistral": ("mistral", {**_LLAMA, "sliding_window": 6}),
    "qwen2": ("qwen2", _LLAMA),
    "qwen": ("qwen3", {**_LLAMA, "head_dim": 8}),
    "gpt2": ("gpt2", {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}),
    "gpt2_dropout": ("gpt2", {}),
    "gpt_neox": ("gpt_neox", {"intermediate_size": 48}),
    "gemma": (
        "gemma2",
        {**_LLAMA, "head_dim": 8, "sliding_window": 6, "final_logit_softcapping": 0.5, "attn_logit_softcapping": 0.01},
    ),
    "mixtral": ("mixtral", {**_LLAMA, "num_local_experts": 4}),
}


def causal_lm(name="llama", seed=0, **changes):
    model_type, own = CONFIGS[name]
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(model_type, **{**_SIZES, **_TOKENS, **own, **changes})
    return transformers.AutoModelForCausalLM.from_config(config)


def byte_tokenizer():
    """A token for each byte, then `<|end|>`, which is both EOS and pad."""
    vocabulary = {letter: number for number, letter in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    core = Tokenizer(models.BPE(vocabulary, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|end|>", pad_token="<|end|>")


def save_causal_lm(folder, name="llama", dtype=torch.float32, **changes):
    """A model folder, tokenizer included, as a user would name it."""
    causal_lm(name, **changes).to(dtype).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def rows(count, seed=0):
    """From 2 to 60 tokens, of which a first part is a prompt that is not trained."""
    generator = torch.Generator().manual_seed(seed)
    made = []
    for number in range(count):
        length = (60, 2, 9, 31, 3, 17, 5)[number % 7]
        ids = torch.randint(256, (length,), generator=generator).tolist()
        prompt = length * (number % 3) // 4
        made.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return made
