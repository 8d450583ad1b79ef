"""Every way of writing a data set gives exactly the examples that it means."""

import csv
import json
import random
from math import nan

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from engines.errors import UsageError
from tests.support.chats import assistant, chat, system, tiny_tokenizer, trained, user

SIMPLE = [user("Q"), assistant("A")]
WITH_SYSTEM = [system("S"), *SIMPLE]
TWO_ROUNDS = [user("Q1"), assistant("A1"), *SIMPLE]
FUNCTION = {"name": "f", "parameters": {}}
CALL = {"name": "f", "arguments": {"x": 1}}
QUOTED_CALL = {"name": "f", "arguments": '{"x": 1}'}


def sharegpt(*turns, **columns):
    return {"conversations": [{"from": speaker, "value": value} for speaker, value in turns], **columns}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


@pytest.mark.parametrize(
    ("row", "messages"),
    [
        ({"prompt": "Q", "completion": "A"}, SIMPLE),
        ({"prompt": [user("Q")], "completion": [assistant("A")]}, SIMPLE),
        ({"prompt": WITH_SYSTEM[:2], "completion": "A"}, WITH_SYSTEM),
        ({"Question ": "Q", "ANSWER": "A", "id": 7}, SIMPLE),
        ({"question": "Q", "answer": 42}, [user("Q"), assistant("42")]),
        ({"system_prompt": "S", "question": "Q", "response": "A"}, WITH_SYSTEM),
        ({"instruction": "Q", "input": "", "output": "A", "text": "unused"}, SIMPLE),
        ({"instruction": "Q", "input": "C", "output": "A"}, [user("Q\n\nC"), assistant("A")]),
        ({"instruction": "Q", "context": "C", "response": "A"}, [user("Q\n\nC"), assistant("A")]),
        ({"instruction": "Q", "output": "A", "system": "S", "history": []}, WITH_SYSTEM),
        ({"instruction": "Q", "output": "A", "history": [["Q1", "A1"]]}, TWO_ROUNDS),
        ({"instruction": "Q", "output": "A", "history": "[('Q1', 'A1')]"}, TWO_ROUNDS),
        ({"instruction": "Q", "input": nan, "output": "A", "system": nan, "history": nan}, SIMPLE),
        ({"instruction": "", "input": "Q", "output": "A"}, SIMPLE),
        ({"input": "Q", "output": "A"}, SIMPLE),
        (sharegpt(("system", "S"), ("human", "Q"), ("gpt", "A")), WITH_SYSTEM),
        (sharegpt(("human", "Q"), ("gpt", "A"), system="S"), WITH_SYSTEM),
        (chat({"role": "developer", "content": "S"}, *SIMPLE, prompt="unused", completion="unused"), WITH_SYSTEM),
        (chat(user(parts("Q", "1")), assistant(parts("A1")), *SIMPLE), TWO_ROUNDS),
        (chat(user("Q"), assistant("A", tool_calls=None, function_call=None, weight=1), tools=None), SIMPLE),
    ],
)
def test_a_row_gives_the_chat_that_it_means(load, row, messages):
    tokenizer = tiny_tokenizer("chatml")
    [example] = load([row], tokenizer).train
    assert example["input_ids"].tolist() == tokenizer.apply_chat_template(messages)["input_ids"]
    assert trained(example, tokenizer) == [m["content"] + "<|im_end|>" for m in messages if m["role"] == "assistant"]


@pytest.mark.parametrize(
    "row",
    [
        chat(user("Q1"), assistant("A1", weight=0), *SIMPLE),
        chat(user("Q1"), assistant("A1", loss=False), user("Q"), assistant("A", loss=True)),
        {"prompt": TWO_ROUNDS[:3], "completion": TWO_ROUNDS[3:]},
    ],
)
def test_an_answer_of_weight_zero_or_in_the_prompt_is_context(load, row):
    tokenizer = tiny_tokenizer("chatml")
    [example] = load([row], tokenizer).train
    assert example["input_ids"].tolist() == tokenizer.apply_chat_template(TWO_ROUNDS)["input_ids"]
    assert trained(example, tokenizer) == ["A<|im_end|>"]


@pytest.mark.parametrize(
    "row",
    [
        chat(
            *(user("Q"), assistant(None, tool_calls=[{"id": "1", "type": "function", "function": QUOTED_CALL}])),
            *({"role": "tool", "tool_call_id": "1", "content": {"y": 2}}, assistant("A")),
            tools=[{"type": "function", "function": FUNCTION}],
        ),
        chat(
            *(user("Q"), {"role": "assistant", "function_call": QUOTED_CALL}),
            *({"role": "function", "name": "f", "content": '{"y": 2}'}, assistant("A")),
            functions=[FUNCTION],
        ),
        sharegpt(
            *(("human", "Q"), ("function_call", json.dumps(CALL)), ("observation", '{"y": 2}'), ("gpt", "A")),
            tools=json.dumps([FUNCTION]),
        ),
    ],
    ids=["current", "older", "sharegpt"],
)
def test_every_form_of_tool_call_gives_the_same_example(load, row):
    tokenizer = tiny_tokenizer("qwen3")
    calling = assistant("", tool_calls=[{"type": "function", "function": CALL}])
    messages = [user("Q"), calling, {"role": "tool", "content": '{"y": 2}'}, assistant("A")]
    reference = tokenizer.apply_chat_template(messages, tools=[{"type": "function", "function": FUNCTION}])
    assert load([row], tokenizer).train[0]["input_ids"].tolist() == reference["input_ids"]


def test_a_call_and_its_result_need_no_words(load):
    tokenizer = tiny_tokenizer("qwen3")
    null, empty = (
        load([chat(user("Q"), assistant(said, function_call=CALL), {"role": "tool", "content": result})], tokenizer)
        for said, result in [([], None), ("", "")]
    )
    assert null.train.fingerprint == empty.train.fingerprint


def as_numpy(items):
    return str(np.array(items))


@pytest.mark.parametrize("spell", [json.dumps, repr, as_numpy], ids=["json", "pandas", "datasets"])
def test_messages_survive_a_csv_cell(load, tmp_path, spell):
    tokenizer = tiny_tokenizer("chatml")
    turns = [user("It's 1 2"), assistant("'{a} {b}' \"[1] [2]\"")]
    tokens = {"input_ids": [20, 21, 22], "labels": [-100, -100, 22]}
    for row in (chat(*turns), {"prompt": turns[:1], "completion": turns[1:]}, tokens):
        reference = load([row], tokenizer).train.fingerprint
        with (tmp_path / "rows.csv").open("w", newline="") as file:
            csv.writer(file).writerows([row.keys(), map(spell, row.values())])
        assert load(tmp_path / "rows.csv", tokenizer).train.fingerprint == reference


def test_parquet_does_not_lend_one_tool_the_arguments_of_another(load, tmp_path):
    rows = [
        chat(
            *(user("Q"), assistant("", function_call={"name": "f", "arguments": {name: 1}})),
            functions=[{"name": "f", "parameters": {name: "number"}}],
        )
        for name in "xy"
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    tokenizer = tiny_tokenizer("qwen3")
    assert load(tmp_path / "rows.parquet", tokenizer).train.fingerprint == load(rows, tokenizer).train.fingerprint


def test_any_pairs_give_the_same_examples_in_every_shape(load):
    generator, tokenizer = random.Random(0), tiny_tokenizer("llama3")
    words = ["NA", "null", "007", '"', ",", "é猫", "\n", " ", "[", "{x}", "the cat"]
    pairs = [["".join(generator.choices(words, k=4)) + "." for _ in "qa"] for _ in range(30)]
    forms = [
        lambda q, a: chat(user(q), assistant(a)),
        lambda q, a: sharegpt(("human", q), ("gpt", a)),
        lambda q, a: {"prompt": q, "completion": a},
        lambda q, a: {"instruction": q, "input": None, "output": a},
    ]
    reference = [tokenizer.apply_chat_template([user(q), assistant(a)])["input_ids"] for q, a in pairs]
    sets = [load([form(*pair) for pair in pairs], tokenizer).train for form in forms]
    assert [example["input_ids"].tolist() for example in sets[0]] == reference
    assert len({dataset.fingerprint for dataset in sets}) == 1


@pytest.mark.parametrize(("template", "flags"), [(None, {}), ("chatml", {"chat_template": "none"})])
def test_without_a_template_a_prompt_is_joined_to_its_completion(load, said, template, flags):
    tokenizer = tiny_tokenizer(template)
    before = tokenizer.chat_template
    examples = load([{"prompt": "the cat", "completion": " sat"}], tokenizer, **flags)
    assert examples.train[0]["input_ids"].tolist() == tokenizer("the cat sat</s>")["input_ids"]
    assert trained(examples.train[0], tokenizer) == [" sat</s>"]
    assert examples.stop_token_ids == (tokenizer.eos_token_id,)
    assert "with no chat template" in said.text
    assert tokenizer.chat_template == before


def test_flags_name_other_columns(load):
    tokenizer = tiny_tokenizer("chatml")
    row = {"My Text": "A", "dialogue": SIMPLE, "ask": "Q", "text": "unused"}
    for flags, spans in [
        ({"text_column": "My Text"}, ["A</s>"]),
        ({"messages_column": "dialogue"}, ["A<|im_end|>"]),
        ({"prompt_column": "ask", "completion_column": "my_text"}, ["A<|im_end|>"]),
    ]:
        assert trained(load([row], tokenizer, **flags).train[0], tokenizer) == spans


@pytest.mark.parametrize("columns", [("question", "answer"), ("prompt", "completion")])
def test_naming_the_columns_that_would_be_recognised_changes_nothing(load, columns):
    rows = [dict(zip(columns, "QA", strict=True))]
    named = load(rows, tiny_tokenizer(), prompt_column=columns[0], completion_column=columns[1])
    assert named.train.fingerprint == load(rows, tiny_tokenizer()).train.fingerprint


def test_each_file_has_its_own_shape_and_the_guess_is_said(load, write, said):
    files = write([chat(*SIMPLE, id=1)], "a.jsonl"), write([{"text": "the cat"}], "b.jsonl")
    assert len(load(files, tiny_tokenizer("chatml")).train) == 2
    assert 'a.jsonl: the shape is chat, from "messages" (not used: "id")' in said.text
    assert 'b.jsonl: the shape is plain text, from "text"' in said.text


def test_unknown_columns_are_listed_with_the_flags_that_settle_them(load):
    with pytest.raises(UsageError, match=r'"ask", "reply" are not a known shape.*--prompt_column'):
        load([{"ask": "Q", "reply": "A"}], tiny_tokenizer())
    with pytest.raises(UsageError, match=r'has no column "body"\. Its columns are "text"'):
        load([{"text": "a"}], tiny_tokenizer(), text_column="body")


@pytest.mark.parametrize(
    ("row", "labels"),
    [
        ({"input_ids": [20, 21, 1]}, [-100, 21, 1]),
        ({"input_ids": [20, 21, 1], "labels": [-100, -100, 1]}, [-100, -100, 1]),
        ({"input_ids": [20, 21, 1], "completion_mask": [0, 1, 0]}, [-100, 21, -100]),
        ({"input_ids": [1, 20, 21, 1, 1], "attention_mask": [0, 1, 1, 1, 0]}, [-100, 21, 1]),
    ],
)
def test_tokenised_rows_keep_their_ids_and_lose_their_padding(load, row, labels):
    [example] = load([row], tiny_tokenizer()).train
    assert example["input_ids"].tolist() == [20, 21, 1]
    assert example["labels"].tolist() == labels


@pytest.mark.parametrize("adds", ["$A", "<s> $A", "<s> $A </s>"])
def test_a_document_has_at_most_one_bos_and_exactly_one_eos(load, adds):
    tokenizer = tiny_tokenizer(adds=adds)
    bare, spelled = load([{"text": "the cat"}, {"text": "<s>the cat</s>"}], tokenizer).train
    assert tokenizer.decode(bare["input_ids"]) == ("<s>" if "<s>" in adds else "") + "the cat</s>"
    assert tokenizer.decode(spelled["input_ids"]) == "<s>the cat</s>"


@pytest.mark.parametrize("max_length", [3, 4, 7])
def test_long_text_is_cut_into_blocks_that_lose_nothing_and_never_span_two_documents(load, said, max_length):
    tokenizer = tiny_tokenizer()
    texts = [" cat" * count for count in range(1, 16)]
    blocks = iter(load([{"text": text} for text in texts], tokenizer, max_length=max_length).train)
    for text in texts:
        ids = []
        while tokenizer.eos_token_id not in ids:
            block = next(blocks)
            assert 2 <= len(block["input_ids"]) <= max_length
            assert block["labels"].tolist() == [-100, *block["input_ids"][1:]]
            ids += block["input_ids"].tolist()
        assert ids == tokenizer(text + "</s>")["input_ids"]
    assert next(blocks, None) is None
    assert "truncated" not in said.text


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
def test_a_text_file_read_in_pieces_has_the_tokens_of_the_whole(load, write, kind):
    tokenizer = tiny_tokenizer(kind=kind)
    text = "".join(random.Random(0).choices(["the cat", " sat", "\n", "\n\n", "mat\n", " "], k=110_000))
    train = load(write(text, "book.txt"), tokenizer, max_length=1000).train
    assert [token for block in train for token in block["input_ids"].tolist()] == tokenizer(text + "</s>")["input_ids"]
    assert set(list(train.lengths)[:-2]) == {1000}


@pytest.mark.parametrize(
    ("pattern", "rows"),
    [
        ("chat/dummy_conversation.json", 500),
        ("chat/toy_chat_fine_tuning.jsonl", 10),
        ("chat/weather_chat_fine_tuning.jsonl", 10),
        ("dolly/train_*.json", 4480),
        ("dolly/test.json", 80),
        ("dolly/bench_64.jsonl", 64),
        ("gsm8k/test.jsonl", 1319),
    ],
)
def test_public_data_gives_an_example_for_each_row(load, shared_data, pattern, rows):
    assert len(load(shared_data / pattern, tiny_tokenizer("qwen3"), max_length=100_000).train) == rows
