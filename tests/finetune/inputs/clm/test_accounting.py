"""No row is truncated, left out or refused without the user being told which and why."""

import json
import pickle

import numpy as np
import pytest

from engines.errors import UsageError
from finetune.inputs.clm.options import ClmDataOptions
from tests.support.chats import assistant, chat, system, tiny_tokenizer, trained, user

GOOD = chat(user("a"), assistant("b"))


def numbered(count):
    return [{"text": f"the cat {number}"} for number in range(count)]


def texts(dataset, tokenizer):
    return [tokenizer.decode(example["input_ids"], skip_special_tokens=True) for example in dataset]


def test_long_rows_are_truncated_or_left_out_and_counted(load, said):
    tokenizer = tiny_tokenizer("mistral")
    rows = [GOOD, chat(user("a"), assistant("cat " * 50)), chat(user("cat " * 50), assistant("b")), GOOD]
    train = load(rows, tokenizer, max_length=20).train
    assert len(train) == 3
    assert train[1]["input_ids"].tolist() == tokenizer.apply_chat_template(rows[1]["messages"])["input_ids"][:20]
    truncated, left_out = said.messages[-2:]
    assert "1 of 4 rows (25%), the end is truncated at 20 tokens" in truncated and "line 2" in truncated
    assert "left out" in left_out and "line 3" in left_out


@pytest.mark.parametrize(
    ("good", "empty"),
    [
        (GOOD, chat(user("a"), assistant(" "))),
        (GOOD, chat(user("a"), assistant("b", weight=0))),
        ({"prompt": "a", "completion": "b"}, {"prompt": "a", "completion": ""}),
        ({"text": "a"}, {"text": "\n", "id": 2}),
        ({"input_ids": [20, 21]}, {"input_ids": [20]}),
        ({"input_ids": [20, 21]}, {"input_ids": [20, 21], "labels": [20, -100]}),
    ],
)
def test_a_row_with_no_target_is_left_out_and_only_such_rows_stop_the_run(load, said, good, empty):
    assert len(load([good, empty], tiny_tokenizer()).train) == 1
    assert any("left out" in message and "line 2" in message for message in said.messages)
    with pytest.raises(UsageError, match="has no row with a token to train on"):
        load([empty], tiny_tokenizer())


@pytest.mark.parametrize("header", ["question,answer", "prompt,completion"])
def test_cells_that_lost_their_text_are_kept_and_reported(load, write, said, header):
    assert len(load(write(f"{header}\nWho?,Me\n,You\nWhy?,#NAME?\n", "rows.csv"), tiny_tokenizer()).train) == 3
    assert any("a prompt is empty" in message and "line 3" in message for message in said.messages)
    assert any("a spreadsheet's error" in message and "line 4" in message for message in said.messages)


@pytest.mark.parametrize(
    ("good", "bad", "cause"),
    [
        (GOOD, chat(user("a")), '"messages" has no assistant turn'),
        (GOOD, {"messages": "Hello"}, '"messages" must be a list, not "Hello"'),
        (GOOD, {"text": "Hello"}, '"messages" is missing'),
        (GOOD, chat("Hello"), 'message 1 of "messages" must be an object'),
        (GOOD, chat({"content": "a"}), 'message 1 of "messages" has no "role"'),
        (GOOD, chat({"role": "usr", "content": "a"}), 'message 1 of "messages" has "role" "usr"'),
        (GOOD, chat(user("a"), assistant(None)), 'message 2 of "messages" has no "content"'),
        (GOOD, chat(user([{"type": "image_url"}])), 'message 1 of "messages" has a "content" part of type "image_url"'),
        (GOOD, chat(assistant("b", weight=0.5)), 'message 1 of "messages" has "weight" 0.5'),
        (GOOD, chat(assistant("", function_call={"name": "f", "arguments": "{x"})), '"arguments" are not a JSON'),
        (GOOD, chat(*GOOD["messages"], tools=[{"type": "function"}]), 'tool 1 of "tools" has no "name"'),
        (GOOD, chat(system("s"), *GOOD["messages"]), "cannot render it: There is no system role"),
        (GOOD, chat(system("s"), *GOOD["messages"], system="t"), "different system prompts"),
        (GOOD, {"messages": json.dumps([user("\ud83d"), assistant("b")])}, "half of a character"),
        ({"instruction": "a", "output": "b"}, {"instruction": "a", "text": "b"}, '"output" is missing'),
        ({"question": "a", "answer": "b"}, {"question": "a", "answer": {"x": 1}}, '"answer" must be text'),
        ({"question": "a", "answer": "b"}, {"question": "a", "answer": "b", "history": ["c"]}, '"history" must hold'),
        ({"input_ids": [20, 21]}, {"input_ids": [20, 99999]}, '"input_ids" holds 99999'),
        ({"input_ids": [20, 21]}, {"input_ids": [20, 2.5]}, '"input_ids" must be a list of integers'),
        ({"input_ids": [20, 21]}, {"input_ids": [20, 21], "labels": [21]}, '"labels" has 1 items'),
        ({"input_ids": [20, 21]}, {"input_ids": [20, 21], "labels": [21, -100]}, "unshifted"),
    ],
)
def test_a_bad_row_is_named_by_file_line_and_field_even_if_it_comes_first(load, good, bad, cause):
    with pytest.raises(UsageError) as error:
        load([bad, good, good], tiny_tokenizer("gemma"))
    first, way_out = str(error.value).splitlines()
    assert "rows.jsonl, line 1: " in first and cause in first
    assert "--skip_bad_rows" in way_out


def test_faults_of_every_kind_are_listed_together_in_file_order_and_can_be_skipped(load, write, said):
    refused = chat(system("s"), *GOOD["messages"])
    lines = [json.dumps(GOOD), json.dumps(refused), '{"messages": ]', json.dumps(chat(user("a"))), json.dumps(GOOD)]
    path = write("\n".join(lines))
    with pytest.raises(UsageError, match=r"(?s)3 rows cannot be used.*line 2.*line 3.*line 4"):
        load(path, tiny_tokenizer("gemma"))
    assert len(load(path, tiny_tokenizer("gemma"), skip_bad_rows=True).train) == 2
    assert "Skipped 3 bad rows" in said.text


def test_sample_limits_take_the_first_examples_and_ignore_what_follows(load, write):
    tokenizer = tiny_tokenizer()
    path = write([*numbered(5), {"text": None, "id": 1}])
    examples = load(path, tokenizer, validation_file=path, test_file=path, max_train_samples=3, max_eval_samples=2)
    assert texts(examples.train, tokenizer) == ["the cat 0", "the cat 1", "the cat 2"]
    assert texts(examples.validation, tokenizer) == texts(examples.test, tokenizer) == ["the cat 0", "the cat 1"]


def test_validation_rows_that_are_also_trained_on_are_reported(load, write, said):
    load(numbered(5), tiny_tokenizer(), validation_file=write(numbered(7)[3:], "validation.jsonl"))
    assert "2 of 4 validation examples are also in the training set" in said.text


def test_a_held_out_fraction_is_apart_from_the_rest_and_depends_only_on_the_seed(load):
    tokenizer = tiny_tokenizer()
    first, again, other = (load(numbered(50), tokenizer, validation_split_percentage=10, seed=s) for s in (1, 1, 2))
    train, validation = texts(first.train, tokenizer), texts(first.validation, tokenizer)
    assert len(validation) == 5
    assert sorted(train + validation) == sorted(row["text"] for row in numbered(50))
    assert first.train.fingerprint == again.train.fingerprint != other.train.fingerprint
    assert first.train.fingerprint == load([{"text": text} for text in train], tokenizer).train.fingerprint
    assert first.train.count_targets() == sum((example["labels"] != -100).sum() for example in first.train)


def test_max_length_follows_the_model(load):
    assert [load([GOOD], tiny_tokenizer(), model_limit=limit).max_length for limit in (99, 10**6)] == [99, 4096]
    with pytest.raises(UsageError, match="--max_length 100 is more than the model's 99 positions"):
        load([GOOD], tiny_tokenizer(), model_limit=99, max_length=100)


def test_column_flags_that_contradict_each_other_are_refused():
    with pytest.raises(UsageError, match="go together"):
        ClmDataOptions(prompt_column="a")
    with pytest.raises(UsageError, match="different shapes"):
        ClmDataOptions(text_column="a", messages_column="b")


def test_a_data_set_pickles_small_and_comes_back_the_same(load):
    train = load(numbered(300), tiny_tokenizer()).train
    copy = pickle.loads(pickled := pickle.dumps(train))
    assert len(pickled) < 1000
    assert copy[299]["input_ids"].dtype == copy[299]["labels"].dtype == np.int64
    assert list(copy.lengths) == [len(example["input_ids"]) for example in train]


def test_workers_change_nothing(load, write, said):
    rows = [chat(user(f"a {number}"), assistant("b" * (number % 9))) for number in range(1100)]
    outcomes = []
    for workers in (1, 2):
        said.clear()
        # The extra line end keeps the second run from finding the first one's table.
        path = write("\n".join(map(json.dumps, rows)) + "\n" * workers)
        train = load(path, tiny_tokenizer("chatml"), preprocessing_num_workers=workers).train
        outcomes.append((train.fingerprint, said.messages))
    assert outcomes[0] == outcomes[1]


def test_a_cached_run_reads_no_row_and_is_told_the_same(load, write, said, monkeypatch):
    rows = [GOOD, chat(user("a")), chat(user("a"), assistant("cat " * 50))]
    flags = {"max_length": 50, "skip_bad_rows": True}
    first = load(write(rows, "here.jsonl"), tiny_tokenizer(), **flags)
    told = [message.replace("here.jsonl", "moved.jsonl") for message in said.messages]
    said.clear()

    monkeypatch.delattr("finetune.inputs.readers.FileSplit.rows")
    tokenizer = tiny_tokenizer()
    second = load(write(rows, "moved.jsonl"), tokenizer, **flags)
    assert said.messages == told and len(told) == 4
    assert (second.train.fingerprint, second.stop_token_ids) == (first.train.fingerprint, first.stop_token_ids)
    assert trained(second.train[0], tokenizer) == ["b</s>"]
    assert "### Assistant:" in tokenizer.chat_template


def test_whatever_changes_the_examples_changes_the_cache_key(load):
    extended = tiny_tokenizer("chatml")
    extended.add_tokens(["brief"])
    variants = [
        load([GOOD], tiny_tokenizer("chatml")),
        load([chat(user("a"), assistant("c"))], tiny_tokenizer("chatml")),
        load([GOOD], extended),
        load([GOOD], tiny_tokenizer("gemma")),
        load([GOOD], tiny_tokenizer("chatml"), train_on_prompt=True),
        load([GOOD], tiny_tokenizer("chatml"), train_on_prompt=True, max_length=5),
    ]
    assert len({examples.train.fingerprint for examples in variants}) == len(variants)
