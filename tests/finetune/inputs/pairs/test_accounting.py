import re

import pytest

from engines.errors import UsageError
from finetune.inputs.pairs.building import PairTableBuilder
from finetune.inputs.pairs.examples import load_scored_pairs
from finetune.inputs.pairs.options import PairDataOptions
from tests.support.chats import assistant, tiny_tokenizer, user

Q, GOOD, BAD = user("Q"), assistant("Yes"), assistant("no")


@pytest.fixture
def tokenizer():
    return tiny_tokenizer()


def pair(prompt="Q", chosen="1", rejected="2", **columns):
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected, **columns}


# Each digit is a token, and so are the BOS and the EOS.
LENGTHS = [
    pair(),
    pair(chosen="2"),
    pair(prompt="1234567"),
    pair(chosen="12345678", rejected="12345679"),
    pair(chosen="123456"),
    pair(chosen="12345"),
]


@pytest.mark.parametrize(
    ("form", "kept"),
    [
        ("pairs", [("<s>Q", chosen, "2</s>") for chosen in ("1</s>", "123456", "12345</s>")]),
        (
            "unpaired",
            [
                example
                for chosen in ("1</s>", "123456", "12345</s>")
                for example in (("<s>Q", chosen, True), ("<s>Q", "2</s>", False))
            ],
        ),
    ],
)
def test_answers_are_cut_and_every_row_is_accounted_for(texts, said, form, kept):
    assert texts(LENGTHS, form, max_length=8) == kept
    for line, cause in enumerate(["are equal", "prompt alone fills", "differ only after", "truncated at 8"], start=2):
        assert re.search(rf"In 1 of 6 rows.*{cause}.*rows.jsonl, line {line}", said.text)


def test_a_reward_model_gets_no_text_that_is_cut(texts, said):
    assert texts(LENGTHS, "texts", max_length=8) == [("<s>Q1</s>", "<s>Q2</s>"), ("<s>Q12345</s>", "<s>Q2</s>")]
    assert re.search(r"In 3 of 6 rows.*more than 8 tokens.*line 3", said.text)


def test_data_with_nothing_left_says_why(load):
    with pytest.raises(UsageError, match=r"no usable row:\n.*are equal"):
        load([pair(chosen="2")])


def test_max_length_defaults_to_1024_within_the_models_limit(load):
    assert [load([pair()], model_limit=limit).train.max_length for limit in (None, 4096, 512)] == [1024, 1024, 512]


@pytest.mark.parametrize(
    ("row", "form", "notice"),
    [
        (pair([Q], [GOOD, Q, GOOD], [BAD]), "pairs", "holds a user's or a tool's message"),
        (pair([Q], [assistant("Yes", rating=5)], [BAD]), "pairs", 'unknown key, which has no effect: "rating"'),
        (pair([Q], [assistant("Yes", rating=5)], [BAD]), "texts", 'unknown key, which has no effect: "rating"'),
        (pair([Q, assistant("A", weight=1), Q], [GOOD], [BAD]), "pairs", "a mark that says what to train"),
        (pair([Q], [assistant("Yes", weight=0)], [BAD]), "texts", "a mark that says what to train"),
        (pair([Q | {"train": True}], [GOOD], [BAD]), "pairs", "not the assistant's is marked"),
        (pair(weight=0.5), "pairs", 'has no effect: "weight"'),
        (pair("other", [Q, GOOD], [Q, BAD]), "pairs", "do not contain the row's prompt"),
        (pair(rejected=""), "pairs", "an answer is empty"),
        (pair(rejected="#NAME?"), "pairs", "a spreadsheet's error"),
        ({"problem": "Q", "chosen": "1", "rejected": "2"}, "texts", "name it with --prompt_column"),
        ({"chosen": [Q, GOOD], "rejected": [user("other"), BAD]}, "texts", "the two chats differ"),
    ],
)
def test_what_may_not_be_meant_is_kept_and_reported(load, said, row, form, notice):
    assert len(load([row], form).train) == 1
    assert re.search(f"{re.escape(notice)}.*line 1|line 1.*{re.escape(notice)}", said.text)


def test_bad_rows_are_skipped_only_on_request(load, said):
    rows = [pair(), pair(rejected=None), pair(chosen="3")]
    with pytest.raises(UsageError, match='line 2: "rejected" is missing'):
        load(rows)
    assert len(load(rows, skip_bad_rows=True).train) == 2
    assert "Skipped 1 bad row" in said.text


def test_the_cache_repeats_the_warnings_and_keeps_forms_apart(load, said, monkeypatch):
    first = load(LENGTHS, chat_template="none").train
    assert load(LENGTHS, "texts", chat_template="none").train.fingerprint != first.fingerprint
    said.clear()
    monkeypatch.delattr(PairTableBuilder, "build")
    assert load(LENGTHS, chat_template="none").train.fingerprint == first.fingerprint
    assert "are equal" in said.text
    assert list(first.lengths) == [sum(map(len, example.values())) for example in first]


def test_hold_out_limits_and_overlap(load, write, said, tokenizer, tmp_path):
    path = write([pair(prompt=str(number)) for number in range(10)])
    held = load(path, "texts", validation_split_percentage=20)
    assert (len(held.train), len(held.validation)) == (8, 2)
    assert "also in the training set" not in said.text

    options = PairDataOptions(train_file=path, validation_split_percentage=20)
    scored, _ = load_scored_pairs(options, tokenizer, model_limit=None, cache_dir=str(tmp_path), seed=0)
    assert scored.fingerprint == held.validation.fingerprint

    limited = load(path, validation_file=path, max_train_samples=3, max_eval_samples=4)
    assert (len(limited.train), len(limited.validation)) == (3, 4)
    assert "3 of 4 validation examples are also in the training set" in said.text


def test_the_halves_of_a_pair_are_held_out_together(load):
    examples = load([pair(prompt=f"{number}:") for number in range(20)], "unpaired", validation_split_percentage=25)
    train, validation = ({tuple(example["prompt_ids"]) for example in data} for data in examples.by_split().values())
    assert [example["label"] for example in examples.validation] == [True, False] * 5
    assert examples.validation.count_desirable() == 5
    assert (len(train), len(validation), len(train | validation)) == (15, 5, 20)
