"""Tagged sentences, and tokenizers of the three usual kinds that cut their words into pieces."""

import json
import random

import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

TAGS = ["O", "B-LOC", "I-LOC", "B-PER", "I-PER"]
_WORDS = [
    *("the", "a", "we", "saw", "met", "in", "at", "left", ",", ".", "#", "don't", "1,000"),
    *("Ada", "Bo", "Lovelace", "Marchetti", "Oslo", "New", "Stonebridge"),
]
_SPECIAL = ["[UNK]", "[CLS]", "[SEP]", "[PAD]"]


def sentences(count, seed=0):
    """From 1 to 24 words. The tags are random, so an entity may also begin with I-."""
    generator = random.Random(seed)
    lengths = [generator.randint(1, 24) for _ in range(count)]
    return [{"tokens": generator.choices(_WORDS, k=n), "ner_tags": generator.choices(TAGS, k=n)} for n in lengths]


def as_conll(rows):
    return "\n".join("".join(f"{w}\t{t}\n" for w, t in zip(r["tokens"], r["ner_tags"], strict=True)) for r in rows)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def tokenizer(kind="wordpiece"):
    if kind == "wordpiece":
        letters = sorted(set("".join(_WORDS) + "北京"))
        pieces = [*_SPECIAL, *letters, *(f"##{letter}" for letter in letters), "the", "saw", "Love", "##lace", "New"]
        core = Tokenizer(models.WordPiece({piece: number for number, piece in enumerate(pieces)}, unk_token="[UNK]"))
        core.normalizer, core.decoder = normalizers.BertNormalizer(lowercase=False), decoders.WordPiece()
        core.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    else:
        core = Tokenizer(models.BPE(unk_token="[UNK]"))
        core.pre_tokenizer = pre_tokenizers.ByteLevel() if kind == "bytes" else pre_tokenizers.Metaspace()
        trainer = trainers.BpeTrainer(vocab_size=60, special_tokens=_SPECIAL, show_progress=False)
        core.train_from_iterator([" ".join(_WORDS)], trainer)
    core.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    if kind == "bytes":
        core.post_processor = processors.RobertaProcessing(("[SEP]", 2), ("[CLS]", 1))
    names = dict(zip(("unk_token", "cls_token", "sep_token", "pad_token"), _SPECIAL, strict=True))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **names)


def plain_example(tokenizer, row, tags=TAGS):
    """As transformers' own example aligns tags with tokens."""
    encoding = tokenizer(row["tokens"], is_split_into_words=True)
    words = encoding.word_ids()
    is_first = [word is not None and word != before for before, word in zip([None, *words], words, strict=False)]
    labels = [tags.index(row["ner_tags"][word]) if first else -100 for word, first in zip(words, is_first, strict=True)]
    return {"input_ids": encoding["input_ids"], "labels": labels}
