"""Texts and labels, as `finetune inspect classify --json` prints them."""

import json
import logging
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from engines.errors import UsageError
from finetune.inputs.labels.holdout import held_out_rows
from finetune.jobs.classify import inspect
from tests.support.corpora import labelled, labels_of, load
from tests.support.reading import write

TEXTS = ["The parcel never came.", "I was charged twice.", "It crashes on start.", "Where is my order?"]
SINGLE, MULTI = "single_label_classification", "multi_label_classification"


@pytest.fixture(autouse=True)
def _show_guesses(caplog):
    caplog.set_level(logging.INFO, "finetune")


@pytest.mark.parametrize(
    ("header", "line", "flags", "text"),
    [
        ("label,text", "{y},{a}", {}, ["{a}"]),
        ("id,Review,Sentiment", "{n},{a},{y}", {}, ["{a}"]),
        (",Anfrage,Team", "{n},{a},{y}", {}, ["{a}"]),
        ("title,text,label,score", "T,{a},{y},0.5", {}, ["{a}"]),
        ("hypothesis,premise,label", "H,{a},{y}", {}, ["{a}", "H"]),
        ("", "{a},{y}", {}, ["{a}"]),
        ("", "{y},{a}", {}, ["{a}"]),
        ("", "{n},{a},{y}", {}, ["{a}"]),
        ("", "{a},Not {a},{y}", {}, ["{a}", "Not {a}"]),
        ("", "x,{y},Not {a},{a}", {"text_columns": "4", "label_column": "2"}, ["{a}"]),
        ("A b,c,d,Y", "{a},C,,{y}", {"text_columns": ["c", "a b"], "label_column": "y"}, ["C", "{a}"]),
        ("a,c,d,label", "{a},C,,{y}", {"text_columns": ["c,a"]}, ["C", "{a}"]),
        ("a,c,d,label", "{a},C,,{y}", {"text_columns": ["c+a"]}, ["C {a}"]),
        ("a,c,d,label", "{a},C,,{y}", {"text_columns": ["c", "d", "a"]}, ["C {a}"]),
        ("a,c,d,label", "{a},C,D,{y}", {"text_columns": ["c+d", "a"]}, ["C D", "{a}"]),
    ],
)
def test_the_text_and_label_columns_are_found_or_named(tmp_path, header, line, flags, text):
    values = [{"n": n, "a": a, "y": y} for n, (a, y) in enumerate(zip(TEXTS, "pqpq", strict=True))]
    path = write(tmp_path, "a.csv", "\n".join([header, *(line.format(**row) for row in values)]))
    expected = [([side.format(**row) for side in text], row["y"]) for row in values]
    assert load(train_file=path, **flags)[1]["train"] == expected


@pytest.mark.parametrize(
    ("header", "flags", "message"),
    [
        ("title,body,label", {}, 'could be "title" or "body". Pass --text_columns .* title\\+body'),
        ("text,topic,sentiment", {}, 'could be "topic" or "sentiment". Pass --label_column'),
        ("id,sentence2,label", {}, "only half of the pair"),
        ("text,x,label", {"text_columns": "txet"}, 'no column "txet". Did you mean "text"'),
        ("text,x,label", {"text_columns": "text", "label_column": "text"}, "named by both"),
        ("text,x,label", {"task_name": "mrpc"}, "does not look like MRPC"),
    ],
)
def test_columns_are_never_picked_at_random(tmp_path, header, flags, message):
    with pytest.raises(UsageError, match=message):
        load(train_file=write(tmp_path, "a.csv", f"{header}\nOne.,Two.,p\nThree.,Four.,q\n"), **flags)


@pytest.mark.parametrize(
    ("labels", "flags", "problem_type", "names", "shown"),
    [
        (["b", "NA", "null", "007"], {}, SINGLE, ("007", "NA", "b", "null"), ["b", "NA", "null", "007"]),
        (["007", "010", "7"], {}, SINGLE, ("007", "010", "7"), ["007", "010", "7"]),
        ([10, "2", 1.0, "2.0"], {}, SINGLE, ("1", "2", "10"), ["10", "2", "1", "2"]),
        ([-1, 1], {}, SINGLE, ("-1", "1"), ["-1", "1"]),
        ([True, "FALSE", "True"], {}, SINGLE, ("false", "true"), ["true", "false", "true"]),
        ([0.5, 1.5], {"problem_type": SINGLE}, SINGLE, ("0.5", "1.5"), ["0.5", "1.5"]),
        ([0.5, 2, "-1e-1", "1,200.5"], {}, "regression", (), [0.5, 2.0, -0.1, 1200.5]),
        (["0,5", "2", "1,250", "1.200,5"], {}, "regression", (), [0.5, 2.0, 1.25, 1200.5]),
        (["1,250", "2,500"], {"decimal_comma": True}, "regression", (), [1.25, 2.5]),
        ([1, 5], {"problem_type": "regression"}, "regression", (), [1.0, 5.0]),
        ([["b", "a"], [], "b"], {}, MULTI, ("a", "b"), [["a", "b"], [], ["b"]]),
        (["['b', \"a's\"]", "[]", "['b' 'c']"], {}, MULTI, ("a's", "b", "c"), [["a's", "b"], [], ["b", "c"]]),
        ([[3, 1], [1]], {}, MULTI, ("1", "3"), [["1", "3"], ["1"]]),
        ([[0, 1, 1], [1.0, 0.0, 0.0]], {}, MULTI, ("0", "1", "2"), [["1", "2"], ["0"]]),
        (["a, b", "", "b"], {"problem_type": MULTI}, MULTI, ("a", "b"), [["a", "b"], [], ["b"]]),
        (["a,x/b", "b"], {"label_delimiter": "/"}, MULTI, ("a,x", "b"), [["a,x", "b"], ["b"]]),
        (["[bug]", "[idea]"], {}, SINGLE, ("[bug]", "[idea]"), ["[bug]", "[idea]"]),
    ],
)
def test_labels_mean_what_they_say(tmp_path, labels, flags, problem_type, names, shown):
    space, sets = load(train_file=labelled(tmp_path, labels), **flags)
    assert (space.problem_type, space.names, labels_of(sets["train"])) == (problem_type, names, shown)


def test_each_label_may_have_a_column_of_its_own(tmp_path):
    path = write(tmp_path, "a.csv", "text,Toxic,threat\nOne.,1,TRUE\nTwo.,0,0\nThree.,0,1.0\n")
    _, sets = load(train_file=path, label_column=["Toxic", "threat"])
    assert labels_of(sets["train"]) == [["Toxic", "threat"], [], ["threat"]]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["1,250", "2,500"], "--decimal_comma true or --decimal_comma false"),
        (range(30), "could be classes or values. Pass --problem_type"),
        (["a", "a"], 'only the class "a"'),
        ([0.5, 1.5, 2.5, "n/a"], 'line 4: "label" is "n/a", and regression needs a number'),
        (["0.5", "(1.5)", "(2.5)"], r'line 2: "label" is "\(1.5\)"'),
        ([0, 1] * 5 + ["?"], 'line 11: "label" is "\\?", which is not a class .*--problem_type'),
        (["a", "b", None, " ", float("nan")], '3 rows cannot be used:\n.*line 3: "label" is empty'),
        (["a", "b", "#N/A"], "line 3: .* a spreadsheet's error"),
        (["a", "b", {"name": "c"}], "line 3: .* must be a name, a number or a list"),
    ],
)
def test_labels_that_could_be_misread_stop_the_run(tmp_path, labels, message):
    with pytest.raises(UsageError, match=message):
        load(train_file=labelled(tmp_path, labels))


def test_labels_that_differ_only_in_case_or_spaces_get_a_warning(tmp_path, caplog):
    space, _ = load(train_file=labelled(tmp_path, ["Spam", "spam", "ham", "ham ", "ham"]))
    assert space.names == ("Spam", "ham", "spam")
    assert '"Spam" (1) and "spam" (1), which differ only in case or spaces. They count as different' in caplog.text
    assert '"ham" (2) and "ham " (1), which differ only in case or spaces. They count as one' in caplog.text


def test_a_label_that_looks_like_a_list_gets_a_warning(tmp_path, caplog):
    load(train_file=labelled(tmp_path, ["a", "b", "a|b"]))
    assert "--label_delimiter '|'" in caplog.text


def test_a_validation_label_unseen_in_training_is_named(tmp_path):
    files = {
        "train_file": labelled(tmp_path, ["ham", "spam"]),
        "validation_file": labelled(tmp_path, ["ham", "Spam"], "v.json"),
    }
    with pytest.raises(UsageError, match=r'v.json, line 2: "label" is "Spam", .* training data \(it has "spam"\)'):
        load(**files)
    assert labels_of(load(**files, skip_bad_rows=True)[1]["validation"]) == ["ham"]


def test_skipped_rows_are_counted_once(tmp_path, caplog):
    path = write(tmp_path, "a.csv", "text,label\nOne.,0.5\n,1.5\nThree.,1.5\nFour.,n/a\nFive.,2.5\nSix,a,b\nSeven.,3\n")
    assert labels_of(load(train_file=path, skip_bad_rows=True)[1]["train"]) == [0.5, 1.5, 2.5, 3.0]
    assert caplog.text.count("Skipped") == caplog.text.count("Skipped 3 bad rows") == 1


@pytest.mark.parametrize(
    ("classes", "labels", "shown"),
    [
        ("z\r\ny\r\nx", "2010", "xzyz"),
        ("z\ny\nx\n", "3121", "xzyz"),
        ("z\ny\nx\n", "xzyz", "xzyz"),
        ("3\n2\n1\n", "3121", "3121"),
        ("1\n2\n3\n", "2010", "3121"),
    ],
    ids=["from 0", "from 1", "names", "numerals as names", "numerals by position"],
)
def test_class_txt_names_and_orders_the_classes(tmp_path, classes, labels, shown):
    write(tmp_path, "class.txt", classes)
    path = write(tmp_path, "train.txt", "".join(f"{a}\t{y}\n" for a, y in zip(TEXTS, labels, strict=True)))
    space, sets = load(train_file=path)
    assert space.names == tuple(classes.split())
    assert sets["train"] == [([text], label) for text, label in zip(TEXTS, shown, strict=True)]


def test_a_number_that_the_class_file_lacks_is_named(tmp_path):
    with pytest.raises(UsageError, match=r'line 3: "label" is "5", which is not a class in .*names.json'):
        load(train_file=labelled(tmp_path, [0, 1, 5]), class_file=write(tmp_path, "names.json", '["no", "yes"]'))


def test_the_classes_come_from_the_whole_file_whatever_the_sample_limit(tmp_path):
    space, sets = load(train_file=labelled(tmp_path, "aabbc"), max_train_samples=2)
    assert (space.names, labels_of(sets["train"])) == (("a", "b", "c"), ["a", "a"])


def test_with_no_training_data_the_models_classes_number_the_labels(tmp_path):
    space, sets = load(["z", "y", "x"], validation_file=labelled(tmp_path, ["x", 1]))
    assert (space.names, labels_of(sets["validation"]), "train" in sets) == (("z", "y", "x"), ["x", "y"], False)


@pytest.mark.parametrize("content", ['{"text": "a"}', '{"text": "a", "label": -1}', '{"text": "a", "label": null}'])
def test_a_test_set_with_no_labels_is_reported_and_not_scored(tmp_path, caplog, content):
    _, sets = load(train_file=labelled(tmp_path, [0, 1]), test_file=write(tmp_path, "test.json", content))
    assert "test" not in sets
    assert "test.json has no labels" in caplog.text


def test_a_hold_out_is_stratified_disjoint_and_taken_before_the_sample_limit(tmp_path):
    path = labelled(tmp_path, "a" * 70 + "b" * 20 + "c" * 10)
    _, sets = load(train_file=path, validation_split_percentage=20)
    assert Counter(labels_of(sets["validation"])) == {"a": 14, "b": 4, "c": 2}
    assert sorted(text for text, _ in sets["train"] + sets["validation"]) == sorted([f"Row {n}."] for n in range(100))
    _, limited = load(train_file=path, validation_split_percentage=20, max_train_samples=5)
    assert limited == {"train": sets["train"][:5], "validation": sets["validation"]}


def test_the_rows_that_a_seed_holds_out_never_change():
    assert held_out_rows([0, 1] * 10, 20, seed=42).tolist() == [2, 3, 11, 14]
    assert held_out_rows([0, 1] * 10, 20, seed=43).tolist() != [2, 3, 11, 14]


def test_a_hold_out_that_is_sorted_on_disk_is_the_same(monkeypatch):
    targets = [number * number % 11 for number in range(2000)]
    in_memory = held_out_rows(targets, 10, seed=0).tolist()
    monkeypatch.setattr("finetune.inputs.labels.holdout._RUN_ROWS", 600)
    monkeypatch.setattr("finetune.inputs.labels.holdout._MAX_BYTES_IN_MEMORY", 1)
    assert held_out_rows(targets, 10, seed=0).tolist() == in_memory


def test_a_hold_out_leaves_every_class_a_training_row_and_spans_a_range_of_values():
    assert set(held_out_rows([0] * 4 + [1, 2, 3, 4], 50, seed=0)) < {0, 1, 2, 3}
    assert held_out_rows([float(value) for value in range(100)], 4, seed=0).tolist() == [12, 37, 62, 87]


# The header and a row of each task's train.tsv, as GLUE's download script leaves them, and the example they give.
GLUE = {
    "CoLA": (None, 'gj04\t0\t*\t"A', ['"A'], "unacceptable"),
    "SST-2": ("sentence\tlabel", '"A\t1', ['"A'], "positive"),
    "MRPC": ("\ufeffQuality\t#1 ID\t#2 ID\t#1 String\t#2 String", '1\t7\t8\t"A"\t"B"', ['"A"', '"B"'], "equivalent"),
    "STS-B": ("index\tgenre\tsentence1\tsentence2\tscore", "0\tnews\tA\tB\t5.000", ["A", "B"], 5.0),
    "QQP": ("id\tqid1\tqid2\tquestion1\tquestion2\tis_duplicate", "0\t1\t2\tA\t\t0", ["A", ""], "not_duplicate"),
    "MNLI": (
        "index\tsentence1\tsentence2\tlabel1\tgold_label",
        "0\tA\tn/a\tentailment\tneutral",
        ["A", "n/a"],
        "neutral",
    ),
    "QNLI": ("index\tquestion\tsentence\tlabel", "0\tA\tB\tnot_entailment", ["A", "B"], "not_entailment"),
    "RTE": ("index\tsentence1\tsentence2\tlabel", "0\tA\tB\tentailment", ["A", "B"], "entailment"),
    "WNLI": ("index\tsentence1\tsentence2\tlabel", "0\tA\tB\t1", ["A", "B"], "entailment"),
}


@pytest.mark.parametrize("task", GLUE)
def test_every_glue_task_is_read_from_its_original_folder(tmp_path, task):
    header, row, text, label = GLUE[task]
    files = {"matched": "dev_matched", "mismatched": "dev_mismatched"} if task == "MNLI" else {"validation": "dev"}
    for file in ("train", *files.values()):
        write(tmp_path, f"{task}/{file}.tsv", "\n".join(filter(None, [header, row])))
    expected = {name: [(text, label)] for name in ("train", *files)}
    assert load(task_name=task, data_dir=tmp_path)[1] == load(task_name=task, data_dir=tmp_path / task)[1] == expected


def test_mnli_is_read_as_the_hub_lays_it_out(tmp_path):
    labels = {"train": 2, "validation_matched": 1, "validation_mismatched": 0, "test_matched": -1}
    card = "".join(f"  - split: {split}\n    path: mnli/{split}.parquet\n" for split in labels)
    write(tmp_path, "README.md", f"---\nconfigs:\n- config_name: mnli\n  data_files:\n{card}---\n")
    (tmp_path / "mnli").mkdir()
    for split, label in labels.items():
        table = pa.Table.from_pylist([{"premise": "A", "hypothesis": "B", "label": label, "idx": 0}])
        pq.write_table(table, tmp_path / "mnli" / f"{split}.parquet")
    _, sets = load(task_name="mnli", dataset_name=tmp_path, dataset_test_split="test_matched")
    shown = {"train": "contradiction", "matched": "neutral", "mismatched": "entailment"}
    assert sets == {name: [(["A", "B"], label)] for name, label in shown.items()}


def test_a_data_sets_own_class_names_are_used_and_must_agree_between_splits(tmp_path):
    def parquet(name, classes):
        features = {"info": {"features": {"label": {"names": classes, "_type": "ClassLabel"}}}}
        table = pa.table({"text": ["A", "B"], "label": [1, 0]}, metadata={"huggingface": json.dumps(features)})
        pq.write_table(table, tmp_path / name)
        return tmp_path / name

    train = parquet("train.parquet", ["2", "1"])
    assert labels_of(load(train_file=train)[1]["train"]) == ["1", "2"]
    with pytest.raises(UsageError, match="numbers its classes as 1, 2, but"):
        load(train_file=train, validation_file=parquet("dev.parquet", ["1", "2"]))


@pytest.mark.parametrize(
    ("task", "sizes"),
    {
        "mrpc": [3668, 408],
        "cola": [8551, 1043],
        "sst2": [67349, 872],
        "stsb": [5749, 1500],
        "qnli": [32, 5463],
        "mnli": [48, 1, 1],
        "qqp": [32, 32],
    }.items(),
)
def test_glue_has_its_published_sizes(shared_data, task, sizes):
    assert list(map(len, load(task_name=task, data_dir=shared_data / "glue")[1].values())) == sizes


def test_thucnews_and_banking77_need_no_flags(shared_data):
    space, sets = load(train_file=shared_data / "thucnews/dev.txt")
    assert space.names == tuple((shared_data / "thucnews/class.txt").read_text().split())
    assert Counter(labels_of(sets["train"])) == dict.fromkeys(space.names, 1000)
    space, sets = load(train_file=shared_data / "banking77/train.csv", test_file=shared_data / "banking77/test.csv")
    assert (len(space.names), len(sets["train"]), len(sets["test"])) == (77, 10003, 3080)


def test_inspect_takes_the_jobs_flags_and_prints_json_with_no_model(tmp_path, capsys):
    path = write(tmp_path, "a.csv", "text,label\nOne.,b\nTwo.,a\n")
    inspect.main(["--json", "--train_file", str(path), "--model_name_or_path", "./absent", "--learning_rate", "1e-5"])
    assert capsys.readouterr().out == '{"text": ["One."], "label": "b"}\n{"text": ["Two."], "label": "a"}\n'


def test_with_no_flags_inspect_shows_the_sample(capsys):
    inspect.main(["--json"])
    labels = Counter(json.loads(line)["label"] for line in capsys.readouterr().out.splitlines())
    assert labels == dict.fromkeys(["account", "billing", "bug", "shipping"], 38)


def test_a_list_that_makes_the_data_multi_label_is_pointed_out(tmp_path, caplog):
    labels, _ = load(train_file=labelled(tmp_path, ["spam", "ham", "[]"]))
    assert labels.problem_type == MULTI
    assert "has lists, so a row may be in several classes (--problem_type)" in caplog.text
