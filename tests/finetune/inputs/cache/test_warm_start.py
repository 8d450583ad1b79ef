"""What needs all of a table's rows is computed once, in chunks, and equals what plain numpy gives in memory."""

import os
import pickle

import numpy as np
import pytest
import xxhash

from finetune.inputs.cache import arrays, folder
from finetune.inputs.cache import table as table_module
from finetune.inputs.cache.store import Cache
from finetune.inputs.cache.table import Chunk
from finetune.inputs.classify.examples import load_classify_examples
from finetune.inputs.clm.examples import load_clm_examples
from finetune.inputs.clm.options import ClmDataOptions
from finetune.inputs.labels.options import ClassifyDataOptions
from finetune.inputs.options import DataOptions
from finetune.inputs.pairs.examples import load_pair_examples
from finetune.inputs.pairs.options import PairDataOptions
from finetune.inputs.tokenising import overlap
from finetune.inputs.tokenising.hold_out import SAME_ROW, hold_out
from finetune.modeling.special_tokens import _used
from tests.support.tiny import byte_tokenizer


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(table_module, "_CHUNK_ROWS", 61)
    monkeypatch.setattr(arrays, "_CHUNK_BYTES", 200)
    monkeypatch.setattr(overlap, "_BATCH_DIGESTS", 20)


def random_table(cache_dir, size, *, has_halves=False):
    """A table in which many rows are equal, with its rows and their digests."""
    generator = np.random.default_rng(size)
    columns = {"ids": "<u2"} | ({SAME_ROW: "<u1"} if has_halves else {})
    rows = [{"ids": [token] * (token % 4), SAME_ROW: []} for token in generator.integers(size // 2, size=size).tolist()]
    for row in rows[1:] if has_halves else []:
        row[SAME_ROW] = [1] * int(generator.integers(2))
    chunk = Chunk.of(rows, columns)
    return Cache(str(cache_dir)).table({"size": size}, columns, lambda w: w.append(chunk) or {}), rows, chunk.digests


def released_hold_out(digests, is_first, percentage, seed):
    count = min(max(round(is_first.sum() * percentage / 100), 1), is_first.sum() - 1)
    order = np.argsort(digests[is_first] * np.uint64(xxhash.xxh3_64_intdigest(str(seed).encode()) | 1), kind="stable")
    is_held_out = np.isin(np.cumsum(is_first) - 1, order[:count])
    return np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)


@pytest.mark.parametrize("has_halves", [False, True])
def test_the_hold_out_its_counts_and_its_overlap_are_those_of_the_first_release(tmp_path, has_halves):
    table, rows, digests = random_table(tmp_path, 400, has_halves=has_halves)
    is_first = np.array([not row[SAME_ROW] for row in rows])
    for seed, (percentage, limit) in enumerate([(0.01, None), (30, None), (55, 100), (99.99, None)]):
        options = DataOptions(validation_split_percentage=percentage, max_train_samples=limit, max_eval_samples=limit)
        train, validation = hold_out(table, options, seed)
        expected = [indices[:limit] for indices in released_hold_out(digests, is_first, percentage, seed)]
        for ours, indices in zip((train, validation), expected, strict=True):
            assert [row["ids"].tolist() for row in ours] == [rows[index]["ids"] for index in indices]
            assert ours.fingerprint == xxhash.xxh3_128_hexdigest(digests[indices].tobytes())
            assert ours.total_length("ids") == sum(len(rows[index]["ids"]) for index in indices)
        assert overlap.count_overlap(table, [train]) == np.isin(digests, digests[expected[0]]).sum()
        assert overlap.count_overlap(train, [validation]) == np.isin(*(digests[each] for each in expected)).sum()


def test_a_warm_start_reads_no_array_and_a_worker_is_sent_only_paths(tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "_MAX_BYTES_CHECKED_ON_OPENING", -1)

    def start():
        train, validation = hold_out(random_table(tmp_path, 2000)[0], DataOptions(validation_split_percentage=5), 0)
        sent = pickle.dumps(train)
        assert len(sent) < 1000
        return pickle.loads(sent).fingerprint, train.total_length("ids"), overlap.count_overlap(validation, [train])

    first = start()
    monkeypatch.delattr(arrays.ArrayFile, "read")
    assert start() == first


def test_no_job_reads_an_array_or_keeps_a_list_of_rows_on_a_warm_start(tmp_path, monkeypatch, write):
    monkeypatch.setattr(folder, "_MAX_BYTES_CHECKED_ON_OPENING", -1)
    numbers = range(600)
    texts = write([{"text": f"row {number}", "label": "xy"[number % 2]} for number in numbers], "texts.jsonl")
    pairs = write([{"prompt": f"{number}?", "chosen": "a", "rejected": "b"} for number in numbers], "pairs.jsonl")
    half, common = {"validation_split_percentage": 50}, {"model_limit": 64, "cache_dir": str(tmp_path), "seed": 0}

    def start():
        tokenizer = byte_tokenizer()
        clm = load_clm_examples(ClmDataOptions(train_file=texts, **half), tokenizer, **common)
        kto = load_pair_examples(PairDataOptions(train_file=pairs, **half), tokenizer, form="unpaired", **common)
        classify = load_classify_examples(ClassifyDataOptions(train_file=texts, **half), tokenizer, **common)
        sizes = [(each.train.fingerprint, each.train.total_tokens) for each in (clm, kto, classify)]
        return sizes, clm.train.count_targets(), kto.train.count_desirable(), _used({3, 256}, clm.train.table)

    first = start()
    monkeypatch.delattr(arrays.ArrayFile, "read")
    assert start() == first
    assert max(path.read_text().count(",") for path in tmp_path.rglob("table.json")) < 100


def test_a_read_only_table_still_gives_a_hold_out_and_says_what_that_costs(tmp_path, monkeypatch, said):
    table, _, _ = random_table(tmp_path, 100)
    before = sorted(table.folder.iterdir())
    monkeypatch.setattr(os, "access", lambda path, mode: path != table.folder)
    train, validation = hold_out(table, DataOptions(validation_split_percentage=10), 0)
    assert (len(list(train)), len(list(validation))) == (90, 10)
    assert sorted(table.folder.iterdir()) == before
    assert said.text.count("finetune prepare") == 1
