"""Tables that invite a wrong guess. Each is read rightly, or stops with advice that leads to the right reading."""

import json
import logging

import datasets
import pytest

from engines.errors import UsageError
from finetune.inputs.images.corpus import load_corpus
from finetune.inputs.images.options import ImageDataOptions
from tests.support.corpora import labelled, labels_of, load
from tests.support.images import save_image
from tests.support.reading import read, write


@pytest.fixture(autouse=True)
def _show_guesses(caplog):
    caplog.set_level(logging.INFO, "finetune")


def table(folder, labels, line="Row {n} has words.\t{label}", header="text\tlabel\n"):
    lines = (line.format(n=n, label=label) + "\n" for n, label in enumerate(labels))
    return write(folder, "train.tsv", header + "".join(lines))


def refusal(**flags):
    with pytest.raises(UsageError) as raised:
        load(**flags)
    return str(raised.value)


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]


@pytest.mark.parametrize("header", ["v1,v2,,,\n", ""])
@pytest.mark.parametrize("place", [3, 250])
def test_cells_in_unnamed_last_columns_are_read_wherever_they_first_come(tmp_path, caplog, header, place):
    lines = [f"{'ham' if n % 3 else 'spam'},Note {n} is here,,,\n" for n in range(260)]
    lines[place] = "spam,A note that,was,split,up\n"
    path = write(tmp_path, "a.csv", header + "".join(lines))
    _, sets = load(train_file=path, text_columns="v2" if header else "2", label_column="v1" if header else "1")
    assert len(sets["train"]) == 260
    assert sets["train"][place] == (["A note that"], "spam")
    assert f"line {place + 1 + bool(header)} has cells in columns with no name" in caplog.text


def test_a_row_that_is_wider_than_the_unnamed_columns_is_still_bad(tmp_path):
    with pytest.raises(UsageError, match="line 252: the row has 3 cells"):
        read(write(tmp_path, "a.csv", "text,label,\n" + "a,b,\n" * 250 + "one, two,b,\n"))


@pytest.mark.parametrize(
    ("labels", "delimiter"),
    [
        (["3", "4,27", "27", "2,14", "14", "0"], ","),
        (["3", "4,27", "2,14,27", "0"], ","),
        (["0", "1", "0,1"], ","),
        (["1", "2"] * 20 + ["1|2"], "|"),
        (["1", "2", "1; 2"], ";"),
        (["1", "2 3", "3"], " "),
    ],
)
def test_lists_of_ids_are_not_taken_for_decimals_or_for_bad_rows(tmp_path, labels, delimiter):
    path = table(tmp_path, labels)
    message = refusal(train_file=path)
    assert f"--label_delimiter '{delimiter}'" in message
    assert "--skip_bad_rows" not in message
    _, sets = load(train_file=path, label_delimiter=delimiter)
    assert labels_of(sets["train"]) == [[part.strip() for part in label.split(delimiter)] for label in labels]


def test_skipping_bad_rows_does_not_turn_lists_of_ids_into_a_regression(tmp_path):
    path = table(tmp_path, ["3", "4,27", "2,14,27", "0"])
    assert "--label_delimiter" in refusal(train_file=path, skip_bad_rows=True)


def test_lists_of_a_class_files_names_are_not_taken_for_bad_rows(tmp_path):
    flags = {"train_file": table(tmp_path, ["a", "b", "a|b"]), "class_file": write(tmp_path, "names.txt", "a\nb\n")}
    assert "--label_delimiter '|'" in refusal(**flags)


@pytest.mark.parametrize(
    "labels", [["1", "2,5", "4,5", "5"], ["0,1", "0,25", "0,7"], ["3,8", "2,2", "8", "3"], ["1,05", "5,1", "1"]]
)
def test_decimals_with_commas_stay_decimals(tmp_path, labels):
    _, sets = load(train_file=table(tmp_path, labels))
    assert labels_of(sets["train"]) == [float(label.replace(",", ".")) for label in labels]


def test_an_unnamed_column_of_ids_is_not_the_second_text_of_a_pair(tmp_path):
    _, sets = load(train_file=table(tmp_path, "010101", "Row {n} has words.\t{label}\tee{n}kq", header=""))
    assert sets["train"][0] == (["Row 0 has words."], "0")


def test_a_title_that_would_pass_for_a_row_with_no_labels_is_named(tmp_path, caplog):
    path = table(tmp_path, ["3", "4,27", "27"] * 3, header="Weekly report\t\n\t\n")
    load(train_file=path, label_delimiter=",", text_columns="1", label_column="2")
    assert "line 1 fills only its first cell" in caplog.text


@pytest.mark.parametrize("mark", ["-1", "-1.0", "-100"])
def test_a_rare_minus_one_below_classes_that_count_from_zero_is_no_label(tmp_path, mark):
    path = table(tmp_path, ["0", "1", "2", mark, *"012012"])
    assert f'line 5: "label" is {mark}, which stands for no label' in refusal(train_file=path)
    space, sets = load(train_file=path, skip_bad_rows=True)
    assert (space.names, labels_of(sets["train"])) == (("0", "1", "2"), ["0", "1", "2"] * 3)


def test_a_class_file_makes_minus_one_a_class(tmp_path):
    names = write(tmp_path, "names.txt", "-1\n0\n1\n2\n")
    _, sets = load(train_file=table(tmp_path, [0, 1, 2] * 3 + [-1]), class_file=names)
    assert labels_of(sets["train"]) == ["0", "1", "2"] * 3 + ["-1"]


@pytest.mark.parametrize(
    ("labels", "warns"),
    [
        ([-1, 1], False),
        ([-2, -1, 0, 1, 2], False),
        ([-1, 0, 1], True),
        ([-1, 0, 1, 2], True),
        ([-1, 1, 2, 2, 1, 2], True),
        (["yes", "no", "-"], True),
        (["+", "-"], False),
        ([0.5, 4.5, -1.0], True),
    ],
)
def test_a_value_that_may_be_a_label_is_kept_and_a_doubtful_one_is_named(tmp_path, caplog, labels, warns):
    _, sets = load(train_file=labelled(tmp_path, labels))
    assert list(map(str, labels_of(sets["train"]))) == list(map(str, labels))
    assert ("stands for no label" in caplog.text) == warns


def test_unused_columns_that_look_like_a_mask_a_weight_or_a_label_are_named(tmp_path, caplog):
    rows = [{"text": f"Row {n}.", "label": n % 2, "sampleWeight": 2, "label2": 0, "author": "me"} for n in range(300)]
    rows[-1]["loss_mask"] = 0
    load(train_file=write(tmp_path, "a.jsonl", "\n".join(map(json.dumps, rows))))
    first, second = warnings(caplog)
    assert 'not using "sample_weight" (a weight?), "label2" (a label?).' in first
    assert 'not using "loss_mask" (a mask?)' in second


def test_a_list_of_images_follows_the_same_rules_and_a_folder_is_always_a_class(tmp_path, caplog):
    def classes(**flags):
        return load_corpus(ImageDataOptions(**flags), trains=True, cache_dir=None, seed=0).class_names

    rows = [{"file": {"path": f"images/{label}/a.png"}, "label": label, "weight": 1} for label in (0, 1, 2) * 3 + (-1,)]
    for row in rows:
        save_image(tmp_path / row["file"]["path"])
    path = write(tmp_path, "list.jsonl", "\n".join(map(json.dumps, rows)))
    assert classes(train_file=path, image_column="file.path", skip_bad_rows=True) == ("0", "1", "2")
    assert 'not using "weight" (a weight?)' in caplog.text
    assert classes(train_file=tmp_path / "images") == ("-1", "0", "1", "2")


def test_column_flags_take_dotted_paths_and_an_error_lists_them(tmp_path):
    features = {"post": {"body": datasets.Value("string")}, "gold": {"kind": datasets.ClassLabel(names=["ok", "spam"])}}
    rows = [{"post": {"body": f"Row {n}."}, "gold": {"kind": n}} for n in range(2)]
    path = tmp_path / "a.parquet"
    datasets.Dataset.from_list(rows, datasets.Features(features)).to_parquet(path)
    assert '"post.body", "gold.kind"' in refusal(train_file=path, text_columns="words")
    _, sets = load(train_file=path, text_columns="post.body", label_column="gold.kind")
    assert sets["train"] == [(["Row 0."], "ok"), (["Row 1."], "spam")]


def test_skipping_is_advised_for_a_few_bad_rows_and_for_any_number_of_blank_ones(tmp_path):
    assert "--skip_bad_rows" in refusal(train_file=table(tmp_path, ["a", "b"] * 20 + ["a\tb"] * 5))
    assert "--skip_bad_rows" in refusal(train_file=table(tmp_path, ["a", "b"] + [""] * 20))


def test_skipping_is_not_advised_where_a_file_as_a_whole_is_misread(tmp_path):
    good = labelled(tmp_path, "ab" * 300)
    other_columns = write(tmp_path, "other.jsonl", '{"body": "Row.", "class": "a"}\n' * 3)
    messages = [
        refusal(train_file=table(tmp_path, ["a", "b", "a\tb"] * 5), header_row=1, column_names=("text", "label")),
        refusal(train_file=write(tmp_path, "repr.jsonl", "{'text': 'Row.', 'label': 'a'}\n" * 150)),
        refusal(train_file=[good, other_columns]),
        refusal(train_file=write(tmp_path, "small.jsonl", '{"text": "Row.", "label": "a"}\n' + "{broken}\n" * 4)),
        refusal(train_file=good, validation_file=labelled(tmp_path, [0, 1], "numbered.jsonl")),
        refusal(train_file=good, problem_type="regression"),
    ]
    for message in messages:
        assert "may be misread" in message
        assert "--skip_bad_rows" not in message


def test_a_weight_beside_a_dotted_path_is_named(tmp_path, caplog):
    rows = [{"train": {"text": f"Row {n}.", "label": n % 2, "weight": 0, "author": "me"}} for n in range(4)]
    path = write(tmp_path, "a.jsonl", "\n".join(map(json.dumps, rows)))
    load(train_file=path, text_columns="train.text", label_column="train.label")
    [warning] = warnings(caplog)
    assert 'not using "train.weight" (a weight?).' in warning


@pytest.mark.parametrize(
    ("labels", "flags", "warns"),
    [
        ("0 1 2 3 0,3 1,4 2,6 0,7", {}, True),
        ("0 1 2 3 0,3 1,4 2,6 0,7", {"problem_type": "regression"}, False),
        ("0 1 2 3 0,05 1,4", {}, False),
        ("0 0,3 1,4 2,6", {}, False),
    ],
)
def test_decimals_among_ids_that_could_be_lists_get_a_warning(tmp_path, caplog, labels, flags, warns):
    space, _ = load(train_file=table(tmp_path, labels.split()), **flags)
    assert space.problem_type == "regression"
    assert any("--label_delimiter ','" in warning for warning in warnings(caplog)) == warns


def test_a_partition_column_that_looks_like_a_weight_is_named(tmp_path, caplog):
    for weight in (0, 1):
        write(tmp_path, f"year=2020/weight={weight}/part-0.csv", "text,label\nOne row.,a\nAnother.,b\n")
    load(train_file=tmp_path)
    assert warnings(caplog)
    assert all('not using "weight" (a weight?).' in warning for warning in warnings(caplog))
