"""Tiny models with each kind of tokenizer that GGUF knows, built so that a wrong conversion shows."""

import functools
import inspect
import json

import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers.convert_slow_tokenizer import TikTokenConverter

from tests.support.chats import SPECIAL, TEMPLATES

TEXT = "I'LL pay 1234567 for McDonald's  café,\n\n  it's 3.14!\n/ 日本語 😀\t<think>done</think>, zyzzyva "
STOP = "<|over|>"
"""A stop token that llama.cpp cannot know by its name."""

_LLAMA3 = inspect.signature(TikTokenConverter).parameters["pattern"].default
_TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?"
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|"
    r"\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}


@functools.cache
def _bpe(is_bytes):
    """Its merges cross words and numbers, so every rule for splitting text gives other tokens."""
    core = Tokenizer(models.BPE())
    if is_bytes:
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        first, alphabet = [], pre_tokenizers.ByteLevel.alphabet()
    else:
        core.normalizer = normalizers.Replace(" ", "▁")
        core.pre_tokenizer = pre_tokenizers.Split("\n", "contiguous")
        first, alphabet = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256))], list(map(chr, range(33, 127)))
    text = TEXT.partition("日")[0]
    corpus = [text[start : start + size] for size in (2, 3, 5) for start in range(len(text))]
    trainer = trainers.BpeTrainer(vocab_size=480, special_tokens=first, initial_alphabet=alphabet, show_progress=False)
    core.train_from_iterator([*corpus, " Hello", "the user"], trainer)
    model = json.loads(core.to_str())["model"]
    # No merge makes this word, so only a tokenizer that ignores the merges finds it.
    vocabulary = model["vocab"] | ({"Ġzyzzyva": len(model["vocab"])} if is_bytes else {})
    return vocabulary, [tuple(pair) for pair in model["merges"]]


def _split(regex):
    bytes_only = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(regex), "isolated"), bytes_only])


def _core(kind):
    if kind in ("llama2", "mistral", "gemma", "prepend"):
        core = Tokenizer(models.BPE(*_bpe(False), byte_fallback=True))
        like = (
            transformers.GemmaTokenizer() if kind == "gemma" else transformers.LlamaTokenizer(legacy=kind == "llama2")
        )
        for part in ("normalizer", "pre_tokenizer", "decoder"):
            setattr(core, part, getattr(like.backend_tokenizer, part))
        if kind == "prepend":
            core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
            core.pre_tokenizer = None
        if kind == "gemma":
            core.add_tokens([transformers.AddedToken(token, normalized=False) for token in ("▁▁", "\n", "\n\n")])
        return core
    core = Tokenizer(models.BPE(*_bpe(True), ignore_merges=kind in ("llama3", "tekken")))
    words = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.pre_tokenizer = {
        "gpt2": words,
        "smollm": pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), words]),
        "llama3": _split(_LLAMA3),
        "smollm3": _split(_LLAMA3),
        "qwen": transformers.Qwen2Tokenizer().backend_tokenizer.pre_tokenizer,
        "tekken": _split(_TEKKEN),
        "unknown": _split(r"\p{N}{2}|\S+"),
    }[kind]
    if kind == "qwen":
        core.normalizer = normalizers.NFC()
    return core


def tokenizer_like(kind, template=None):
    """`template` is Jinja, or the name of one in tests/support/templates."""
    core = _core(kind)
    core.add_special_tokens([*SPECIAL, STOP])
    core.add_tokens([transformers.AddedToken(token, normalized=False) for token in ("<think>", "</think>")])
    if kind not in ("gpt2", "smollm", "smollm3", "qwen"):
        core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", core.token_to_id("<s>"))])
    bos = {} if kind == "qwen" else {"bos_token": "<s>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", **bos)
    is_name = template and template.isalnum()
    tokenizer.chat_template = (TEMPLATES / f"{template}.jinja").read_text() if is_name else template
    return tokenizer


def save_model(folder, model_type, tokenizer, **changes):
    """It has spare embeddings, and weights, norms and biases that are far from their usual first values."""
    sizes = _SIZES | {"vocab_size": len(tokenizer) + 3, "num_hidden_layers": 2, "max_position_embeddings": 512}
    keys = sizes | {
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": None,
    }
    if model_type == "gemma3":
        tower = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        config = transformers.Gemma3Config(text_config=keys | changes, vision_config=tower, mm_tokens_per_image=4)
    else:
        config = transformers.AutoConfig.for_model(model_type, **keys | changes)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.15 * torch.randn_like(parameter))
    model.generation_config.eos_token_id = [tokenizer.eos_token_id, tokenizer.convert_tokens_to_ids(STOP)]
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model
