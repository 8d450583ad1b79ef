"""Rows become the sources and targets that the model's own tokenizer gives."""

import json

import pytest
import transformers

from engines import UsageError
from finetune.inputs.seq2seq.examples import MaxLengths, split_loader
from finetune.inputs.seq2seq.options import Seq2SeqDataOptions
from finetune.modeling.loading import load_tokenizer
from finetune.modeling.options import ModelOptions
from finetune.modeling.seq2seq import first_token_settings
from tests.support import tiny

BYTES = tiny.byte_tokenizer()
PAIR = {"en": "a cab", "de": "ab ba"}


@pytest.fixture
def load(tmp_path):
    def load(content, tokenizer=BYTES, name="rows.jsonl", lengths=(64, 64), **flags):
        text = content if isinstance(content, str) else "".join(f"{json.dumps(row)}\n" for row in content)
        (tmp_path / name).write_text(text)
        options = Seq2SeqDataOptions(train_file=(str(tmp_path / name),), preprocessing_num_workers=1, **flags)
        train, _, _ = split_loader(options, tokenizer, MaxLengths(*lengths), str(tmp_path / "cache")).for_training(0)
        return [(example["input_ids"].tolist(), example["labels"].tolist(), example["reference"]) for example in train]

    return load


def multilingual(name):
    letters = ["<s>", "<pad>", "</s>", "<unk>", "▁", "a", "b", "c"]
    if name == "NllbTokenizer":
        vocabulary = {letter: number for number, letter in enumerate(letters)}
        return transformers.NllbTokenizer(vocabulary, [], extra_special_tokens=["eng_Latn", "deu_Latn", "fra_Latn"])
    codes = ["ar_AR", "de_DE", "en_XX", "<mask>"]
    return getattr(transformers, name)(vocab=[(piece, -1.0) for piece in letters + codes])


@pytest.mark.parametrize(
    ("content", "flags"),
    [
        ([{"source": "a cab", "target": "ab ba"}], {}),
        ([{"id": 1, "article": "a cab", "highlights": "ab ba"}], {}),
        ([{"text": "no", "body": "a cab", "summary": "ab ba"}], {"source_column": "Body"}),
        ([PAIR], {"source_lang": "en", "target_lang": "de"}),
        ([{"translation": PAIR}], {"source_lang": "en_XX", "target_lang": "DE"}),
        ([{"translation": PAIR}], {"source_column": "translation.en", "target_column": "translation.de"}),
        ("\ufeffSource;Target\r\n\r\na cab;ab ba\r\n", {"name": "rows.csv"}),
        (f'id,translation\n1,"{PAIR}"\n', {"name": "rows.csv", "source_lang": "en", "target_lang": "de"}),
    ],
)
def test_every_shape_gives_the_same_example(load, content, flags):
    expected = BYTES.encode("say: a cab"), [*BYTES.encode("ab ba"), BYTES.eos_token_id], "ab ba"
    assert load(content, source_prefix="say: ", **flags) == [expected]


@pytest.mark.parametrize(
    ("name", "given", "codes", "setting"),
    [
        ("MBartTokenizer", ("en_XX", "de_DE"), ("en_XX", "de_DE"), "decoder_start_token_id"),
        ("MBart50Tokenizer", ("en", "de"), ("en_XX", "de_DE"), "forced_bos_token_id"),
        ("NllbTokenizer", ("eng", "deu_Latn"), ("eng_Latn", "deu_Latn"), "forced_bos_token_id"),
    ],
)
def test_language_tokens_and_truncation_are_the_tokenizers_own(load, name, given, codes, setting):
    tokenizer, plain = multilingual(name), multilingual(name)
    rows = [{"source": "a cab a cab", "target": "ab"}]
    (example,) = load(rows, tokenizer, lengths=(7, 7), source_lang=given[0], target_lang=given[1])
    plain.src_lang, plain.tgt_lang = codes
    expected = plain("a cab a cab", text_target="ab", truncation=True, max_length=7)
    assert example[:2] == (expected["input_ids"], expected["labels"])
    assert first_token_settings(tokenizer) == {setting: plain.convert_tokens_to_ids(codes[1])}


def test_what_is_truncated_or_left_out_is_reported_with_its_line(load, caplog):
    pairs = [("a", "b"), ("a" * 9, "b"), ("a", "b" * 9), (" ", "b"), ("a", "é")]
    rows = [{"source": source, "target": target} for source, target in pairs]
    examples = load(rows, multilingual("MBart50Tokenizer"), lengths=(6, 6), lang="en")
    assert [reference for _, _, reference in examples] == ["b", "b", "b" * 9, "é"]
    causes = ("source is truncated at 6 tokens", "target is truncated", "is empty", "the tokenizer lacks")
    for line, cause in enumerate(causes, 2):
        assert any(cause in message and f"line {line}." in message for message in caplog.messages), cause


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        ([{"source": "a", "target": "b"}] * 2 + [{"source": "a"}], {}, r'line 3: "target" is missing'),
        ([{"source": "a", "target": ["b"]}], {}, r'line 1: "target" must be text'),
        ([{"translation": PAIR}], {}, r'languages "en", "de"\. .*--source_lang'),
        ([{"translation": PAIR}], {"source_lang": "en", "target_lang": "fr"}, r'has no "fr", only "en", "de"'),
        ([PAIR], {}, "--source_lang and --target_lang"),
        ([{"tokens": ["a"], "ner_tags": ["O"]}], {}, "`finetune tag`"),
        ([{"source": "a", "target": "b"}], {"source_prefix": "a" * 64}, "leaves no room"),
    ],
)
def test_an_error_names_the_cause(load, rows, flags, message):
    with pytest.raises(UsageError, match=message):
        load(rows, **flags)


def test_a_multilingual_model_needs_languages_that_it_knows(load):
    rows, tokenizer = [{"source": "a", "target": "b"}], multilingual("NllbTokenizer")
    with pytest.raises(UsageError, match="must be told its languages"):
        load(rows, tokenizer)
    with pytest.raises(UsageError, match=r"--target_lang de is not one of .* such as deu_Latn"):
        load(rows, tokenizer, source_lang="eng_Latn", target_lang="de")


def test_a_tokenizer_that_fails_without_sentencepiece_gives_the_command_that_installs_it(tmp_path, monkeypatch):
    transformers.MarianConfig().save_pretrained(tmp_path)
    (tmp_path / "source.spm").touch()
    monkeypatch.setattr("finetune.modeling.loading.find_spec", lambda _: None)
    with pytest.raises(UsageError, match="Run: pip install sentencepiece"):
        load_tokenizer(ModelOptions(model_name_or_path=str(tmp_path)))


def test_lengths_must_fit_the_models_positions():
    assert MaxLengths.of(None, 9, transformers.MarianConfig(max_position_embeddings=512)) == (512, 9)
    assert MaxLengths.of(4096, None, transformers.T5Config()) == (4096, 1024)
    with pytest.raises(UsageError, match="--max_target_length 2000 is more than the model's 1024"):
        MaxLengths.of(8192, 2000, transformers.LEDConfig())
