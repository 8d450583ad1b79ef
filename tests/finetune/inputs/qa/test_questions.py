"""Questions in any of their usual forms give run_qa.py's windows, and no answer is lost."""

import json
import re
import string

import datasets
import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from engines import UsageError
from engines.objectives.question_answering.answers import best_answers, best_spans
from finetune.inputs.qa.examples import qa_loader
from finetune.inputs.qa.options import QaDataOptions
from finetune.inputs.readers import decoding, json_rows
from tests.support.questions import ROWS, character_tokenizer, plain_windows, row

TOKENIZER = character_tokenizer()


@pytest.fixture
def splits(tmp_path, write):
    def splits(data, tokenizer=TOKENIZER, **flags):
        flags = {"max_length": 40, "doc_stride": 12, **flags}
        options = QaDataOptions(train_file=write(data) if isinstance(data, list) else data, **flags)
        return qa_loader(options, tokenizer, options.window_sizes(None), str(tmp_path)).for_training(seed=0)

    return splits


def flat(each):
    answers = each["answers"]
    return {**each, "answers": "".join(answers["text"]), "answer_start": next(iter(answers["answer_start"]), None)}


def article(each):
    answers = [{"text": text, "answer_start": start} for text, start in zip(*each["answers"].values(), strict=True)]
    question = {"question": each["question"], "answers": answers, "is_impossible": not answers}
    return {"title": "Notes", "paragraphs": [{"context": each["context"], "qas": [question]}]}


def trained_answers(dataset):
    """The text between the labels of each window that has an answer."""
    offsets = [(question.context, own) for question in dataset.questions() for own in question.offsets]
    for example, (context, own) in zip(dataset, offsets, strict=True):
        if example["start_positions"] != example["null_position"]:
            first, last = (example[f"{end}_positions"] - example["context_range"][0] for end in ("start", "end"))
            yield context[own[first, 0] : own[last, 1]]


@pytest.mark.parametrize(("max_length", "stride"), [(40, 12), (33, 9), (200, 0)])
def test_windows_are_those_of_the_tokenizers_own_overflow(splits, max_length, stride):
    dataset, *_ = splits(ROWS, max_length=max_length, doc_stride=stride)
    expected = [window for each in ROWS for window, _ in plain_windows(TOKENIZER, each, max_length, stride)]
    assert [{key: np.asarray(example[key]).tolist() for key in expected[0]} for example in dataset] == expected
    assert [question.references for question in dataset.questions()] == [each["answers"]["text"] for each in ROWS]


def test_every_usual_form_gives_the_same_examples(splits, write, tmp_path):
    nested = {"version": "v2.0", "data": list(map(article, ROWS))}
    files = [write(json.dumps(nested), "line.json"), write(json.dumps(nested, indent=2), "indented.json")]
    files.append(write([each["paragraphs"][0] for each in nested["data"]], "paragraphs.jsonl"))
    files.append(write([{**each, "answers": each["answers"]["text"]} for each in ROWS], "no_offsets.jsonl"))
    for name, rows in (("hub", ROWS), ("flat", list(map(flat, ROWS))), ("nested", nested["data"])):
        files.append(tmp_path / f"{name}.parquet")
        datasets.Dataset.from_list(rows).to_parquet(files[-1])
        if name != "nested":
            files.append(tmp_path / f"{name}.csv")
            datasets.Dataset.from_list(rows).to_csv(files[-1])
    expected = splits(ROWS)[0].fingerprint
    assert [path.name for path in files if splits(path)[0].fingerprint != expected] == []


@pytest.mark.parametrize("indent", [None, 1])
def test_a_squad_file_may_be_larger_than_a_row(splits, write, monkeypatch, indent):
    expected = splits(ROWS * 3)[0].fingerprint
    monkeypatch.setattr(decoding, "_CHUNK_BYTES", 100)
    for module in (decoding, json_rows):
        monkeypatch.setattr(module, "MAX_ROW_CHARACTERS", 1000)
    articles = list(map(article, ROWS * 3))
    for document in ({"version": "v2.0", "data": articles}, {"data": articles, "version": "1.1"}):
        assert splits(write(json.dumps(document, indent=indent), "squad.json"))[0].fingerprint == expected
    with_notes = {"data": articles, "authors": [{"name": "Ada"}]}
    assert splits(write(json.dumps(with_notes, indent=indent), "notes.json"))[0].fingerprint == expected
    with pytest.raises(UsageError, match="rows under 'more' as well"):
        splits(write(json.dumps({"data": articles, "more": articles[:1]}, indent=indent), "two.json"))
    with pytest.raises(UsageError, match="must end with the brace"):
        splits(write(json.dumps({"data": articles}, indent=indent) * 2, "joined.json"))


def test_an_answer_that_no_window_holds_is_trained_in_part_and_scored_whole(splits, said):
    answer = "spare tubes and the small spanners are"
    dataset, *_ = splits([row("What?", ROWS[3]["context"], answer)], doc_stride=2)
    assert list(trained_answers(dataset)) == ["spare tubes and the small"]
    assert dataset.questions()[0].references == [answer]
    assert re.search(r"no window holds the whole answer.*rows.jsonl, line 1\. Raise --doc_stride", said.text)


def test_a_long_question_gets_less_overlap_and_keeps_its_answer(splits, said):
    dataset, *_ = splits([{**ROWS[3], "question": "Where are all of these kept now?"}])
    assert set(trained_answers(dataset)) == {"shed"}
    assert "overlap by less than --doc_stride" in said.text


def test_answers_are_found_with_space_around_them_in_brackets_and_before_the_question(splits):
    rows = [row("Who?", "It was  Ada again.", " Ada "), flat(row("Which?", "See note [12] there.", "[12]"))]
    for tokenizer in (TOKENIZER, character_tokenizer(padding_side="left")):
        dataset, *_ = splits(rows, tokenizer)
        assert list(trained_answers(dataset)) == ["Ada", "[12]"]
    assert dataset[0]["context_range"][0] == 1


def test_an_offset_is_read_under_its_other_names_and_may_count_the_carriage_returns_of_a_cell(splits, write):
    texts = {"question": "Who?", "context": "Ada.\nBen.\nAda."}
    files = {
        write([texts | {"answers": [{"text": "Ada", "start": 10}]}], "start.jsonl"): None,
        write([texts | {"answers.text": ["Ada"], "answers.answer_start": [10]}], "flat.jsonl"): "answers.text",
        write('question,context,answer,answer_start\r\nWho?,"Ada.\r\nBen.\r\nAda.",Ada,12\r\n', "crlf.csv"): None,
    }
    for path, column in files.items():
        (example,) = splits(path, answer_column=column)[0]
        assert example["start_positions"] - example["context_range"][0] == len("Ada.Ben."), path.name


def test_a_space_that_sentencepiece_counts_as_part_of_a_word_is_not_part_of_the_answer(splits):
    pieces = ["<cls>", "<sep>", "▁", "▁Ada", *string.ascii_letters, *string.digits, *string.punctuation]
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.post_processor = processors.BertProcessing(("<sep>", 1), ("<cls>", 0))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, cls_token="<cls>", sep_token="<sep>")
    context = "So Ada came in 1969."
    for answer, tokens in (("Ada", ["▁Ada"]), ("1969", list("1969")), ("Ada came", ["▁Ada", *"▁came"])):
        dataset, *_ = splits([row("Who?", context, answer)], tokenizer)
        (example,) = dataset
        first, last = example["start_positions"], example["end_positions"]
        assert tokenizer.convert_ids_to_tokens(example["input_ids"][first : last + 1].tolist()) == tokens
        logits = torch.eye(len(example["input_ids"]))[None, [first, last]]
        spans = best_spans(logits, torch.tensor([example["context_range"]]), torch.tensor([0]), 30, 1)
        assert best_answers(dataset.questions(), [spans])[0][:2] == (answer, context.index(answer))


def test_limits_and_holding_out_keep_a_questions_windows_together(splits, write):
    def windows(dataset):
        return [(question.context, len(question.offsets)) for question in dataset.questions()]

    whole = windows(splits(ROWS)[0])
    assert windows(splits(ROWS, max_train_samples=2)[0]) == whole[:2]
    assert windows(splits(ROWS, test_file=write(ROWS), max_predict_samples=3)[2]) == whole[:3]
    train, validation, _ = splits(ROWS, validation_split_percentage=50)
    assert sorted(windows(train) + windows(validation)) == sorted(whole)
    assert windows(splits(ROWS, validation_split_percentage=50, max_eval_samples=2)[1]) == windows(validation)[:2]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"answers": {"text": ["Ada"], "answer_start": [2]}}, 'not at its "answer_start" of 2, .* "a c". It is at 0'),
        ({"answers": {"text": ["Ada"], "answer_start": []}, "context": "Ben came."}, '"Ada" is not in the context'),
        ({"answers": {"text": ["Ada", "came"], "answer_start": [0]}}, '2 of "text", but 1 of "answer_start"'),
        ({"answers": {"text": ["Ada"], "answer_start": ["x"]}}, '"answer_start" must be the number of characters'),
        ({"answers": {"value": "Ada"}}, 'must have "text" and "answer_start"'),
        ({"answers": None}, '"answers" is missing'),
        ({"is_impossible": True}, 'is true, but "answers" has an answer'),
        ({"context": " "}, '"context" is empty'),
        ({"question": "Who? " * 9}, "leaves too little of --max_length 40"),
    ],
    ids=range(9),
)
def test_a_bad_row_is_named_or_skipped(splits, change, message):
    rows = [ROWS[1], ROWS[0] | change, ROWS[2]]
    with pytest.raises(UsageError, match=f"rows.jsonl, line 2: .*{message}"):
        splits(rows)
    assert len(splits(rows, skip_bad_rows=True)[0].questions()) == 2


def test_a_bad_question_in_an_article_is_named_and_costs_no_other(splits, write):
    articles = list(map(article, ROWS))
    articles[1]["paragraphs"][0]["qas"].append({"question": "Who?", "answers": [{"text": "Ada", "answer_start": 9}]})
    path = write(json.dumps({"data": articles}), "squad.json")
    with pytest.raises(UsageError, match=r"squad\.json, item 2, paragraph 1, question 2: the answer"):
        splits(path)
    assert splits(path, skip_bad_rows=True)[0].fingerprint == splits(ROWS)[0].fingerprint
