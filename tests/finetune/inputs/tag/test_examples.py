"""From tagged files to windows of tokens: every word gets its tag once, on its first piece."""

import datasets
import pytest

from engines import UsageError
from finetune.inputs.tag.examples import load_tag_examples
from finetune.inputs.tag.options import TagDataOptions
from finetune.inputs.tag.words import WordEncoder
from tests.support import tagged

ROWS = tagged.sentences(12)
TOKENIZER = tagged.tokenizer()
TEXT = "Ada Lovelace saw  北京, in Oslo."


def load(path, tokenizer=TOKENIZER, model_tags=(), **flags):
    options = TagDataOptions(train_file=str(path), **flags)
    encoder = WordEncoder.of(tokenizer, options.max_length, options.doc_stride, None)
    return load_tag_examples(options, encoder, model_tags=model_tags, cache_dir=str(path.parent / "cache"))


def of_rows(folder, rows, **flags):
    return load(tagged.write_rows(folder / "rows.jsonl", rows), **flags)


def plain(examples):
    return [{key: example[key].tolist() for key in ("input_ids", "labels")} for example in examples.train]


def first_pieces(examples):
    """Each labelled token, with its tag."""
    pairs = (pair for example in plain(examples) for pair in zip(*example.values(), strict=True))
    tokenizer = examples.encoder.tokenizer
    return [(tokenizer.convert_ids_to_tokens(token), examples.tags[tag]) for token, tag in pairs if tag != -100]


@pytest.mark.parametrize("kind", ["wordpiece", "bytes", "sentencepiece"])
def test_tags_are_on_the_pieces_that_transformers_example_puts_them_on(kind, tmp_path):
    tokenizer = tagged.tokenizer(kind)
    assert plain(of_rows(tmp_path, ROWS, tokenizer=tokenizer)) == [tagged.plain_example(tokenizer, row) for row in ROWS]


@pytest.mark.parametrize(("max_length", "stride"), [(3, None), (8, 0), (8, 5), (16, None)])
def test_windows_label_every_word_once(max_length, stride, tmp_path):
    windows = of_rows(tmp_path, ROWS, max_length=max_length, doc_stride=stride)
    assert max(len(example["input_ids"]) for example in windows.train) == max_length
    assert first_pieces(windows) == first_pieces(of_rows(tmp_path, ROWS))
    assert sum(not example["continues"] for example in windows.train) == len(ROWS)


@pytest.mark.parametrize("kind", ["wordpiece", "bytes", "sentencepiece"])
def test_a_word_that_gives_no_token_is_kept(kind, tmp_path):
    row = {"tokens": ["\u200b", "Ada", " ", "", "saw"], "ner_tags": ["O", "B-PER", "O", "B-LOC", "O"]}
    assert [tag for _, tag in first_pieces(of_rows(tmp_path, [row], tokenizer=tagged.tokenizer(kind)))] == row[
        "ner_tags"
    ]


def test_label_all_tokens_continues_an_entity(tmp_path):
    row = {"tokens": ["Lovelace", "Bo", "at"], "ner_tags": ["B-PER", "I-PER", "O"]}
    tags = [tag for _, tag in first_pieces(of_rows(tmp_path, [row], label_all_tokens=True))]
    assert tags == ["B-PER", "I-PER", "I-PER", "I-PER", "O", "O"]


def test_every_way_of_saving_gives_the_same_examples(tmp_path):
    expected = plain(of_rows(tmp_path, ROWS))
    names = datasets.List(datasets.ClassLabel(names=tagged.TAGS))
    numbered = [row | {"ner_tags": list(map(tagged.TAGS.index, row["ner_tags"]))} for row in ROWS]
    datasets.Dataset.from_list(numbered).cast_column("ner_tags", names).to_parquet(tmp_path / "a.parquet")
    datasets.Dataset.from_list(ROWS).to_csv(tmp_path / "numpy.csv")
    (tmp_path / "a.txt").write_text(tagged.as_conll(ROWS).replace("\tB-", " b-").replace("\tO", "\to"))
    tagged.write_rows(tmp_path / "spaced.jsonl", [{"Words": " ".join(r["tokens"]), "NER": r["ner_tags"]} for r in ROWS])
    for name in ("a.parquet", "numpy.csv", "a.txt", "spaced.jsonl"):
        assert plain(load(tmp_path / name)) == expected, name
    (tmp_path / "tags.txt").write_text("\n".join(tagged.TAGS))
    assert plain(of_rows(tmp_path, numbered, class_file=str(tmp_path / "tags.txt"))) == expected


@pytest.mark.parametrize(
    "labels",
    [
        {"spans": [{"start": 18, "end": 20, "label": "LOC"}, {"start": 0, "end": 13, "label": "PER"}]},
        {"label": [[0, 12, "PER"], [18, 20, "LOC"]]},
        {"entities": {"start": [1, 18], "end": [6, 20], "type": ["PER", "LOC"]}},
    ],
)
def test_spans_tag_the_words_that_they_touch(labels, tmp_path):
    pieces = first_pieces(of_rows(tmp_path, [{"text": TEXT, **labels}]))
    assert pieces[:6] == [("A", "B-PER"), ("Love", "I-PER"), ("saw", "O"), ("北", "B-LOC"), ("京", "I-LOC"), (",", "O")]


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_spans_in_a_table_may_count_carriage_returns(line_end, tmp_path):
    text = f"Ada saw{line_end * 3}Oslo in Oslo."
    spans = [[text.index("Oslo"), text.index(" in"), "LOC"]]
    (tmp_path / "rows.csv").write_bytes(f'text,spans\r\n"{text}","{spans}"\r\n'.encode())
    expected = of_rows(tmp_path, [{"text": text, "spans": spans}])
    assert plain(load(tmp_path / "rows.csv")) == plain(expected)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"tokens": ["a", "b"], "ner_tags": ["O"]}, 'line 1: "tokens" has 2 words, but "ner_tags" has 1 tag'),
        ({"tokens": ["a", "b"], "ner_tags": [0, 1]}, "line 1: .* has numbers.*--class_file"),
        ({"tokens": ["a", "b"], "ner_tags": ["O", ""]}, 'line 1: tag 2 of "ner_tags" is empty'),
        ({"tokens": ["a", "b", "c"], "ner_tags": ["O", "B-PER", "B-per"]}, '"PER" and "per" differ only in case'),
        ({"tokens": ["a"], "ner_tags": ["O"]}, "nothing to learn"),
        ({"text": TEXT, "spans": [[0, 12, "PER"], [4, 12, "LOC"]]}, "line 1: the spans .* share a word"),
        ({"text": TEXT, "spans": [[0, 99, "PER"]]}, "line 1: span 1 .* no part of a text of 30 characters"),
        ({"text": TEXT, "spans": [{"start": 0, "end": 2, "label": "X", "text": "Ada"}]}, 'the text has "Ad"'),
        ({"text": "not good", "label": "bad"}, "for `finetune classify`"),
        ({"prompt": "a", "completion": "b"}, "for `finetune clm`"),
    ],
)
def test_bad_data_is_explained(row, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        of_rows(tmp_path, [row])


def test_a_table_with_a_row_for_each_word_is_refused_and_the_advice_works(tmp_path):
    (tmp_path / "a.csv").write_text("sentence_id,words,labels\n0,Ada,B-PER\n0,saw,O\n,,\n1,Bo,B-PER\n")
    with pytest.raises(UsageError, match="one word in each row"):
        load(tmp_path / "a.csv")
    examples = load(tmp_path / "a.csv", file_format="conll", delimiter=",")
    assert (len(examples.train), first_pieces(examples)) == (2, [("A", "B-PER"), ("saw", "O"), ("B", "B-PER")])


def test_a_title_that_reads_as_a_tagged_word_gets_a_warning(tmp_path, caplog):
    (tmp_path / "a.conll").write_text(f"Annual report\n\n{tagged.as_conll(ROWS)}")
    load(tmp_path / "a.conll")
    assert 'no prefix such as B-: "report"' in caplog.text


def test_the_head_has_the_training_tags_in_the_order_of_a_trained_model(tmp_path):
    validation = tagged.write_rows(tmp_path / "dev.jsonl", [{"tokens": ["a", "b"], "ner_tags": ["B-PER", "B-ORG"]}])
    examples = of_rows(tmp_path, ROWS, validation_file=str(validation))
    assert (examples.tags, examples.other_tags) == (tuple(tagged.TAGS), ("B-ORG",))
    trained = ("B-MISC", *reversed(tagged.TAGS))
    assert of_rows(tmp_path, ROWS, model_tags=trained).tags == trained
