import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from engines.errors import UsageError
from finetune.inputs.clm.examples import load_clm_examples
from finetune.inputs.clm.options import ClmDataOptions
from tests.support.chats import assistant, system, tiny_tokenizer, user

Q, GOOD, BAD = user("Q"), assistant("Yes"), assistant("no")
PROMPT = "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"
PAIR = (PROMPT, "Yes<|im_end|>", "no<|im_end|>")
SHAREGPT = {"from": "human", "value": "Q"}, {"from": "gpt", "value": "Yes"}, {"from": "gpt", "value": "no"}
ROWS = {
    "messages": {"prompt": [Q], "chosen": [GOOD], "rejected": [BAD]},
    "implicit": {"chosen": [Q, GOOD], "rejected": [Q, BAD]},
    "repeated prompt": {"prompt": [Q], "chosen": [Q, GOOD], "rejected": [Q, BAD]},
    "text answers": {"prompt": [Q], "chosen": "Yes", "rejected": "no"},
    "text prompt": {"prompt": "Q", "chosen": [GOOD], "rejected": [BAD]},
    "ultrafeedback": {"prompt": "Q", "chosen": [Q, GOOD], "rejected": [Q, BAD], "messages": [Q, GOOD], "score": 8},
    "copy of the chosen chat": {"messages": [Q, GOOD], "chosen": [Q, GOOD], "rejected": [Q, BAD]},
    "copy of the chosen answer": {"messages": [Q, GOOD], "chosen": "Yes", "rejected": "no"},
    "argilla": {"instruction": "Q", "chosen_response": "Yes", "rejected_response": "no"},
    "orca": {"system": "", "question": "Q", "chosen": "Yes", "rejected": "no"},
    "alpaca": {"instruction": "Q", "input": "", "chosen": "Yes", "rejected": "no"},
    "sharegpt": {"conversations": [SHAREGPT[0]], "chosen": SHAREGPT[1], "rejected": SHAREGPT[2]},
}


@pytest.mark.parametrize("row", ROWS.values(), ids=ROWS)
def test_every_shape_gives_the_same_pair(texts, said, row):
    assert texts([row]) == [PAIR]
    assert "WARNING" not in said.text


@pytest.mark.parametrize("shape", ["ultrafeedback", "orca", "sharegpt"])
def test_a_table_gives_the_same_pair(texts, tmp_path, said, shape):
    row = ROWS[shape]
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "rows.parquet")
    with (tmp_path / "rows.csv").open("w") as file:
        csv.writer(file).writerows([row, row.values()])
    for data in (tmp_path / "rows.parquet", tmp_path / "rows.csv"):
        assert texts(data) == [PAIR]
    assert "WARNING" not in said.text


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [Q], "completion": [BAD], "label": False},
        {"messages": [Q, BAD], "label": "FALSE"},
        {"conversations": [SHAREGPT[0], SHAREGPT[2]], "kto_tag": False},
        {"instruction": "Q", "input": "", "output": "no", "kto_tag": 0},
    ],
)
def test_every_labelled_shape_gives_the_same_example(texts, row):
    assert texts([row], "unpaired") == [(PROMPT, "no<|im_end|>", False)]


def test_kto_takes_a_pair_apart(texts, load):
    assert texts([ROWS["implicit"]], "unpaired") == [(PROMPT, PAIR[1], True), (PROMPT, PAIR[2], False)]
    assert [example["label"] for example in load([ROWS["implicit"]], "unpaired").train] == [True, False]


def test_flags_name_other_columns(texts):
    row = {"ask": [Q], "answers": {"best": "Yes", "worst": "no"}, "liked": True, "gap": "0.5"}
    pair = {"prompt_column": "ask", "chosen_column": "answers.best", "rejected_column": "answers.worst"}
    assert texts([row], **pair) == [PAIR]
    assert texts([row], "texts", margin_column="gap", **pair)[0][2] == 0.5
    labelled = {"prompt_column": "ask", "completion_column": "answers.best", "label_column": "liked"}
    assert texts([row], "unpaired", **labelled) == [(PROMPT, PAIR[1], True)]
    with pytest.raises(UsageError, match='has no column "lead"'):
        texts([row], "texts", margin_column="lead", **pair)
    with pytest.raises(UsageError, match="--margin_column is for `finetune reward`"):
        texts([row], margin_column="gap", **pair)


def test_the_columns_beside_a_prompt_are_read_as_clm_reads_them(load, write, tmp_path):
    tokenizer = tiny_tokenizer("qwen3")
    row = {"instruction": "Q", "input": "more", "system": "S", "history": [["a", "b"]], "tools": [{"name": "f"}]}
    row |= {"chat_template_kwargs": {"enable_thinking": False}, "chosen": "Yes", "rejected": "no"}
    [pair] = load([row], tokenizer=tokenizer).train
    options = ClmDataOptions(train_file=write([row]), prompt_column="instruction", completion_column="chosen")
    [tuned] = load_clm_examples(options, tokenizer, model_limit=None, cache_dir=str(tmp_path), seed=0).train
    ids = [*pair["prompt_ids"], *pair["chosen_ids"]]
    assert tuned["input_ids"][: len(ids)].tolist() == ids
    assert tuned["labels"][len(pair["prompt_ids"]) - 1 : len(ids)].tolist() == [-100, *pair["chosen_ids"]]
    assert set(tuned["labels"][len(ids) :]) <= {-100}


def test_a_system_message_of_the_prompt_is_kept_when_the_answers_repeat_the_rest(texts):
    [(prompt, *_)] = texts([{"prompt": [system("S"), Q], "chosen": [Q, GOOD], "rejected": [Q, BAD]}])
    assert prompt == PROMPT.replace("Be brief.", "S")


def test_a_row_keeps_its_own_prompt_among_implicit_ones(texts):
    assert texts([ROWS["implicit"], ROWS["implicit"], ROWS["messages"]]) == [PAIR] * 3


def test_texts_get_the_models_template_with_a_note_on_how_to_join_them(texts, said):
    rows = [{"prompt": "Q", "chosen": "Yes", "rejected": "no"}]
    assert texts(rows, chat_template="model") == [PAIR]
    assert "as TRL does" not in said.text
    assert texts(rows) == [PAIR]
    assert "as TRL does, pass --chat_template none" in said.text
    assert texts(rows, chat_template="none") == [("<s>Q", "Yes</s>", "no</s>")]


@pytest.mark.parametrize("own", [None, "chatml"])
@pytest.mark.parametrize("flag", [None, "none", "plain"])
@pytest.mark.parametrize("columns", [("prompt", "completion"), ("instruction", "output")])
def test_a_pair_is_formatted_as_its_prompt_was_in_supervised_training(load, write, tmp_path, own, flag, columns):
    tokenizer, (prompt, completion) = tiny_tokenizer(own), columns
    options = ClmDataOptions(train_file=write([{prompt: "Q", completion: "Yes"}]), chat_template=flag)
    [tuned] = load_clm_examples(options, tokenizer, model_limit=None, cache_dir=str(tmp_path), seed=0).train
    [pair] = load([{prompt: "Q", "chosen": "Yes", "rejected": "no"}], tokenizer=tokenizer).train
    ids = [*pair["prompt_ids"], *pair["chosen_ids"]]
    assert tuned["input_ids"][: len(ids)].tolist() == ids


def test_a_missing_margin_counts_as_zero_and_is_reported(texts, said):
    assert [len(example) for example in texts([ROWS["messages"]], "texts")] == [2]
    assert "WARNING" not in said.text
    rows = [ROWS["messages"] | {"margin": 1.25}, ROWS["messages"]]
    assert [example[2] for example in texts(rows, "texts")] == [1.25, 0.0]
    assert "In 1 of 2 rows (50%), the margin is missing" in said.text


@pytest.mark.parametrize(
    ("row", "form", "cause"),
    [
        ({"prompt": "Q", "completion": "A", "label": True}, "pairs", "`finetune dpo --loss_type kto`"),
        ({"messages": [Q, GOOD]}, "texts", "no rejected answer. Such data is for `finetune clm`"),
        ({"messages": [Q, GOOD]}, "unpaired", "no label"),
        ({"messages": [Q, GOOD], "rejected_response": "no"}, "pairs", "no column with the chosen answer alone"),
        ({"a": "Q", "b": "A"}, "pairs", "not a known shape.*--chosen_column"),
        ({"prompt": "Q", "completion": "A", "label": 2}, "unpaired", 'line 1: "label" must be true or false'),
        (ROWS["messages"] | {"margin": "1,5"}, "texts", 'line 1: "margin" must be a number'),
        (ROWS["messages"] | {"rejected": []}, "pairs", '"rejected" has no messages'),
        (ROWS["messages"] | {"rejected": [BAD, Q]}, "pairs", '"rejected" ends with a user message'),
        (ROWS["messages"] | {"rejected": [user("other"), BAD]}, "pairs", "not the row's prompt"),
        (ROWS["messages"] | {"chosen": [assistant("Yes", weight=0)]}, "pairs", "as not trained"),
        (ROWS["messages"] | {"chosen": json.dumps([GOOD])[:-3]}, "pairs", "is not a valid one"),
        ({"chosen": [Q, GOOD], "rejected": [user("other"), BAD]}, "pairs", "would start with a user message"),
        ({"chosen": "Q Yes", "rejected": "Q no", "system": "S"}, "pairs", '"system" has no place to go'),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_cause(load, row, form, cause):
    with pytest.raises(UsageError, match=cause):
        load([row], form)


@pytest.mark.parametrize(
    ("row", "job"),
    [
        (ROWS["messages"], "`finetune dpo` and `finetune reward`"),
        (ROWS["sharegpt"], "`finetune dpo` and `finetune reward`"),
        ({"prompt": "Q", "completion": "no", "label": False}, "`finetune dpo --loss_type kto`"),
    ],
)
def test_clm_names_the_job_for_preference_data(write, tokenizer, tmp_path, row, job):
    options = ClmDataOptions(train_file=write([row]))
    with pytest.raises(UsageError, match=job):
        load_clm_examples(options, tokenizer, model_limit=None, cache_dir=str(tmp_path), seed=0)
