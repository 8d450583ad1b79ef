"""Tiny tokenizers, and short ways to write chats and to read labels."""

import functools
import itertools
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

TEMPLATES = Path(__file__).with_name("templates")
SPECIAL = [
    *("<s>", "</s>", "<|im_start|>", "<|im_end|>", "<start_of_turn>", "<end_of_turn>", "[INST]", "[/INST]"),
    *("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|eom_id|>"),
]
_CORPUS = ["the cat sat on the mat\n\nand the dog ran to the user\n\n", "Hello there, assistant. Yes, no, Paris."] * 5


@functools.cache
def _trained(kind):
    tokenizer = Tokenizer(models.BPE())
    if kind == "bytes":
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        tokenizer.decoder = decoders.Metaspace(prepend_scheme="never")
        alphabet = ["\n", *map(chr, range(33, 127))]
    trainer = trainers.BpeTrainer(special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(_CORPUS, trainer)
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    return tokenizer.to_str()


def tiny_tokenizer(template=None, *, kind="bytes", adds="<s> $A"):
    """`kind` is "bytes", as in GPT-2, or "pieces", as in SentencePiece. It pads with its EOS."""
    backend = Tokenizer.from_str(_trained(kind))
    backend.post_processor = processors.TemplateProcessing(adds, special_tokens=[("<s>", 0), ("</s>", 1)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>")
    path = TEMPLATES / f"{template}.jinja"
    tokenizer.chat_template = path.read_text() if template and template.isalnum() else template
    return tokenizer


def system(content):
    return {"role": "system", "content": content}


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def chat(*messages, **columns):
    return {"messages": list(messages), **columns}


def trained(example, tokenizer):
    """The text of each run of trained tokens."""
    runs = itertools.groupby(example["labels"].tolist(), lambda label: label != -100)
    return [tokenizer.decode(list(run)) for is_trained, run in runs if is_trained]
