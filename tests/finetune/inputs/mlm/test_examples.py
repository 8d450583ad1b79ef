"""Any text that clm reads becomes framed blocks, in which no token is lost."""

import json
import logging
import re

import numpy as np
import pytest
from tokenizers import ByteLevelBPETokenizer, SentencePieceBPETokenizer, Tokenizer
from transformers import PreTrainedTokenizerFast

from engines import UsageError
from finetune.inputs.clm import entries
from finetune.inputs.mlm.examples import load_mlm_examples
from finetune.inputs.mlm.options import MaskingOptions, MlmDataOptions
from finetune.inputs.mlm.vocabulary import word_pieces
from tests.support import masked_lms
from tests.support.clm_job import ROOT
from tests.support.masked_lms import CLS, SEP

TOKENIZER = masked_lms.tokenizer()
LINES = (ROOT / "data/mlm_validation.txt").read_text().splitlines()


@pytest.fixture
def load(tmp_path):
    def load(content, name="rows.jsonl", max_length=32, **flags):
        if not isinstance(content, str):
            content = "".join(f"{json.dumps(row)}\n" for row in content)
        (tmp_path / name).write_bytes(content.encode())
        options = MlmDataOptions(train_file=(str(tmp_path / name),), preprocessing_num_workers=1, **flags)
        return load_mlm_examples(options, TOKENIZER, max_length=max_length, cache_dir=str(tmp_path), seed=0)

    return load


def ids_of(examples):
    return [example["input_ids"].tolist() for example in examples.train]


def tokens(text):
    return TOKENIZER(text, add_special_tokens=False)["input_ids"]


@pytest.mark.parametrize("max_length", [3, 7, 32])
@pytest.mark.parametrize("line_by_line", [False, True])
def test_every_token_is_in_one_framed_example(load, max_length, line_by_line):
    examples = ids_of(load([{"text": line} for line in LINES], max_length=max_length, line_by_line=line_by_line))
    assert all(ids[0] == CLS and ids[-1] == SEP and SEP not in (ids[1], ids[-2]) for ids in examples)
    assert max(map(len, examples)) == max_length
    assert [token for ids in examples for token in ids[1:] if token != SEP] == tokens(" ".join(LINES))
    if line_by_line:
        assert len(examples) == sum(-(-len(tokens(line)) // (max_length - 2)) for line in LINES)
    else:
        assert min(map(len, examples[:-1])) >= max_length - 1


def test_joined_rows_have_a_separator_between_them(load):
    assert ids_of(load([{"text": "the chain"}, {"text": "a wheel"}])) == [TOKENIZER("the chain", "a wheel").input_ids]


def test_lines_are_tokenised_as_by_the_tokenizer_however_the_file_was_saved(load, caplog):
    content = "\ufeff" + "\r\n\r\n  \r\n".join(LINES) + "\r\n"
    with caplog.at_level(logging.WARNING):
        assert ids_of(load(content, "lines.txt", 128, line_by_line=True)) == TOKENIZER(LINES)["input_ids"]
    assert not caplog.records


def test_a_long_file_that_is_tokenised_in_pieces_gives_the_tokens_of_the_whole(load, monkeypatch):
    monkeypatch.setattr(entries, "_PIECE_CHARACTERS", 200)
    monkeypatch.setattr(entries, "_CONTEXT_CHARACTERS", 50)
    text = "\n".join(LINES * 3)
    assert [token for ids in ids_of(load(text, "book.txt")) for token in ids[1:-1]] == tokens(text)


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [{"role": "user", "content": "the chain"}, {"role": "assistant", "content": "a wheel"}]},
        {"prompt": "the chain", "completion": "a wheel"},
        {"instruction": "the chain", "output": "a wheel"},
        {"id": "x1", "sentence": "the chain a wheel"},
        {"input_ids": tokens("the chain a wheel")},
        {"input_ids": TOKENIZER("the chain a wheel")["input_ids"]},
    ],
)
def test_each_shape_gives_its_text(load, row):
    assert ids_of(load([row])) == [TOKENIZER("the chain a wheel")["input_ids"]]


def test_a_row_with_nothing_to_predict_is_counted(load, caplog):
    assert len(load([{"text": "a"}, {"text": " "}, {"text": "\N{SNOWMAN}"}], line_by_line=True).train) == 1
    assert "In 2 of 3 rows (67%), there is no token to train on" in caplog.text


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        ([{"text": "a"}, {"text": ["b"]}], {}, r"rows.jsonl, line 2"),
        ([{"title": "a b", "body": "c d"}], {}, "--text_column"),
        ([{"id": "a b", "tokens": ["a"], "ner_tags": ["O"]}], {}, "`finetune tag`"),
        ([{"text": "a"}], {"max_length": 2}, "must be at least 3"),
    ],
)
def test_what_cannot_be_read_is_refused(load, rows, flags, message):
    with pytest.raises(UsageError, match=message):
        load(rows, **flags)


def test_shares_that_exceed_the_whole_are_refused():
    with pytest.raises(UsageError, match="add up to more than 1"):
        MaskingOptions(mask_replace_prob=1.0)


@pytest.mark.parametrize("line_by_line", [False, True])
def test_a_stream_has_the_same_examples_and_restarts_at_any_of_them(load, line_by_line):
    content = "\n".join(LINES[:4])
    expected = ids_of(load(content, "lines.txt", line_by_line=line_by_line))
    (stream,) = load(content, "lines.txt", line_by_line=line_by_line, streaming=True).streams.sources.values()
    (shard,) = stream.shards
    positions = [position for _, position in shard.read(None, verify=True)]
    assert len(positions) == len(expected)
    for number, position in enumerate(positions):
        assert [each["input_ids"].tolist() for each, _ in shard.read(position, verify=True)] == expected[number:]


def trained(kind):
    backend = kind()
    backend.train_from_iterator([*LINES, "naïve"], vocab_size=300 if kind is ByteLevelBPETokenizer else 70)
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(backend.to_str()))


@pytest.mark.parametrize("kind", [None, ByteLevelBPETokenizer, SentencePieceBPETokenizer])
def test_words_are_found_in_any_tokenizers_notation(kind):
    tokenizer = trained(kind) if kind else TOKENIZER
    text = "The naïve chain skipped, because we straightened it." + ("" if kind else "中文")
    encoded, pieces = tokenizer(text, add_special_tokens=False), word_pieces(tokenizer)
    ids = np.array(encoded["input_ids"])
    starts = np.flatnonzero(~(pieces.joins_next[ids[:-1]] & pieces.joins_previous[ids[1:]])) + 1
    offsets = np.split(np.array(encoded.encodings[0].offsets), starts)
    words = [text[spans[0, 0] : spans[-1, 1]].strip() for spans in offsets]
    assert words == re.findall(r"[中文]|\w+|\S", text)
