"""Tiny masked language models, and a WordPiece tokenizer that spells most words letter by letter."""

import string

import torch
from transformers import AutoModelForMaskedLM, BertTokenizer

from tests.support import classifiers

PAD, UNK, CLS, SEP, MASK = range(5)


def tokenizer():
    characters = string.ascii_lowercase + string.digits
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *characters, *string.punctuation]
    tokens += [*(f"##{character}" for character in characters), "the", "chain", "brake", "wheel", "##ing", "中", "文"]
    return BertTokenizer(vocab={token: number for number, token in enumerate(tokens)})


def masked_lm(name="bert", **changes):
    config = classifiers.classifier(name, 2, **changes).config
    torch.manual_seed(0)
    return AutoModelForMaskedLM.from_config(config)


def save_masked_lm(folder, name="bert"):
    own = tokenizer()
    masked_lm(name, vocab_size=len(own), pad_token_id=PAD, bos_token_id=CLS, eos_token_id=SEP).save_pretrained(folder)
    own.save_pretrained(folder)
    return folder
