"""The examples of a mixture, compared with those of each of its sources alone."""

import json

import pytest
from transformers import BertTokenizer

from engines.data.mixture import Mixture
from engines.errors import UsageError
from finetune.inputs.classify.examples import load_classify_examples
from finetune.inputs.images.corpus import load_corpus
from finetune.inputs.images.options import ImageDataOptions
from finetune.inputs.labels.options import ClassifyDataOptions
from finetune.inputs.mixing import members
from finetune.jobs.classifier_flags import ClassifierOptions
from tests.support.chats import assistant, chat, tiny_tokenizer, user
from tests.support.images import save_class_folders


def texts(numbers):
    return [{"text": f"text {number}"} for number in numbers]


def ids(dataset):
    return [tuple(dataset[index]["input_ids"]) for index in range(len(dataset))]


@pytest.fixture(scope="module")
def tokenizer():
    return tiny_tokenizer("gemma")


def test_each_source_is_read_as_it_would_be_alone_and_all_give_stop_tokens(load, write, tokenizer):
    files = write(texts(range(5)), "texts.jsonl"), write([chat(user("a"), assistant("b"))], "chats.jsonl")
    alone = [load(path, tokenizer, max_train_samples=3) for path in files]
    examples = load(files, tokenizer, train_weights=(3, 1), max_train_samples=3)
    assert examples.train.shares == (0.75, 0.25)
    assert {name: ids(source) for name, source in examples.train.sources.items()} == {
        "texts": ids(alone[0].train),
        "chats": ids(alone[1].train),
    }
    assert set(examples.stop_token_ids) == {token for each in alone for token in each.stop_token_ids}
    assert not isinstance(load(files, tokenizer).train, Mixture)
    with pytest.raises(UsageError, match=r"texts.jsonl is in the two sources"):
        load((files[0], files[0].parent / "t*.jsonl"), tokenizer, train_weights=(1, 1))


def test_no_source_trains_on_what_another_holds_out(load, write, tokenizer):
    entries = [
        {"train_file": str(write(texts(range(10)), "a.jsonl")), "validation_split_percentage": 50},
        {"train_file": str(write(texts(range(20)), "b.jsonl")), "validation_split_percentage": 10},
    ]
    examples = load((), tokenizer, datasets=tuple(map(json.dumps, entries)))
    assert {name: len(part) for name, part in examples.validation.parts.items()} == {"a": 5, "b": 2}
    assert set(ids(examples.train)).isdisjoint(ids(examples.validation))
    assert len({*ids(examples.train), *ids(examples.validation)}) == 20


@pytest.mark.parametrize(("cap", "sizes"), [(None, {"a": 3, "folder": 4}), (4, {"a": 3, "folder": 1}), (2, {"a": 2})])
def test_validation_files_keep_their_examples_and_fingerprint(load, write, tokenizer, tmp_path, said, cap, sizes):
    (tmp_path / "folder").mkdir()
    for name, numbers in (("a", range(3)), ("folder/1", range(3, 5)), ("folder/2", range(5, 7)), ("all", range(7))):
        write(texts(numbers), f"{name}.jsonl")
    apart, together = (
        load(texts([9]), tokenizer, validation_file=[tmp_path / name for name in names], max_eval_samples=cap)
        for names in (("a.jsonl", "folder"), ("all.jsonl",))
    )
    assert apart.validation.fingerprint == together.validation.fingerprint
    assert {name: len(part) for name, part in apart.validation.parts.items()} == sizes
    assert ("no loss for folder" in said.text) == (len(sizes) == 1)


@pytest.fixture
def classify(tmp_path, write):
    """Each source is its labels, or those and the lines of the class.txt beside it."""
    words = BertTokenizer(vocab={word: number for number, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]"])})

    def save(name, source):
        labels, classes = source if isinstance(source, tuple) else (source, None)
        (tmp_path / name).mkdir(exist_ok=True)
        if classes:
            write("\n".join(classes), f"{name}/class.txt")
        return write(
            [{"text": "a " * (n + 1), "label": label} for n, label in enumerate(labels)], f"{name}/{name}.jsonl"
        )

    def classify(*sources, weights=None, validation=None, **flags):
        files = [save(f"s{number}", source) for number, source in enumerate(sources)]
        flags["validation_file"] = save("dev", validation) if validation else ()
        options = ClassifyDataOptions(train_file=files, train_weights=weights or [1] * len(files), **flags)
        return load_classify_examples(options, words, model_limit=64, cache_dir=str(tmp_path), seed=0)

    return classify


def labels_of(examples, dataset):
    return [[examples.label_names[example["labels"]] for example in source] for source in members(dataset)]


@pytest.mark.parametrize(
    ("sources", "classes", "labels"),
    [
        ((["spam"], ["ham", "ham"]), ("ham", "spam"), [["spam"], ["ham", "ham"]]),
        ((([0, 1], "ab"), ([0, 1, 2], "cba")), ("a", "b", "c"), [["a", "b"], ["c", "b", "a"]]),
        ((["x", "b"], ([1, 0], "ba"), [1]), ("b", "a", "x"), [["x", "b"], ["a", "b"], ["a"]]),
    ],
)
def test_classes_are_matched_by_name_however_each_source_numbers_them(classify, sources, classes, labels):
    examples = classify(*sources, validation=list(classes))
    assert (examples.label_names, labels_of(examples, examples.train)) == (classes, labels)
    assert labels_of(examples, examples.eval_data) == [list(classes)]


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        (([0, 1], ["no", "yes"]), "numbers its classes, but .* names them"),
        ((([0, 1], "ab"), ([0, 1], "ba"), [0]), "number their classes differently"),
        ((([0, 1], "ab"), [0.5, 1.5]), "another source has classes"),
    ],
)
def test_labels_that_could_mean_two_things_are_refused(classify, sources, message):
    with pytest.raises(UsageError, match=message):
        classify(*sources)


def test_balanced_class_weights_follow_the_shares_and_a_warm_start_reads_no_row(classify, monkeypatch):
    sources = ["a"] * 8, ["b"] * 4
    examples = classify(*sources, weights=(1, 3), validation_split_percentage=25)
    assert ClassifierOptions(class_weights=("balanced",)).weights(examples.class_counts) == pytest.approx([2, 2 / 3])
    monkeypatch.delattr("finetune.inputs.readers.FileSplit.rows")
    assert list(classify(*sources, weights=(2, 3), validation_split_percentage=25).eval_data.parts) == ["s0", "s1"]


def test_image_sources_share_their_classes_and_train_on_no_held_out_image(tmp_path):
    save_class_folders(tmp_path / "one", classes="ab", each=4)
    save_class_folders(tmp_path / "two", classes="abc", each=4)
    entries = [
        {"train_file": str(tmp_path / "one"), "validation_split_percentage": 25},
        {"train_file": str(tmp_path / "two")},
    ]
    options = ImageDataOptions(datasets=tuple(map(json.dumps, entries)), preprocessing_num_workers=1)
    corpus = load_corpus(options, trains=True, cache_dir=str(tmp_path), seed=0)
    assert (corpus.counts("train"), corpus.counts("validation")) == ({"a": 6, "b": 6, "c": 4}, {"a": 1, "b": 1, "c": 0})
    assert set(corpus.sets["train"].contents).isdisjoint(corpus.sets["validation"].contents)


def test_a_source_that_is_too_small_to_hold_out_of_is_named(load, write, tokenizer):
    files = write(texts(range(5)), "large.jsonl"), write(texts([9]), "small.jsonl")
    with pytest.raises(UsageError, match="the source small: --validation_split_percentage needs at least two"):
        load(files, tokenizer, train_weights=(1, 1), validation_split_percentage=20)
