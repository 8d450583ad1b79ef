"""From flags and YAML to named, weighted sources, and back to a command."""

import json
import shlex

import pytest

from engines.errors import UsageError
from finetune.flags import parsing
from finetune.inputs.source_names import named_parts
from finetune.inputs.sources import all_sources, training_sources
from finetune.jobs.clm.flags import ClmJob
from finetune.jobs.recorded_run import parsed_job

CONFIG = """
text_column: body
max_train_samples: 9
dataset_revision: v1
validation_split_percentage: 5
datasets:
  - {path: org/chats, name: main, split: sft, field_messages: turns, cap: null, validation_split: test, weight: 3}
  - {path: json, data_files: ["it's a.jsonl", b.jsonl], source_name: own, skip_bad_rows: yes, weight: 1e-1}
"""


@pytest.fixture
def job(tmp_path):
    def job(flags="", config=None):
        if config is not None:
            (tmp_path / "run.yaml").write_text(config)
            flags += f" --config {tmp_path / 'run.yaml'}"
        return ClmJob.parse(["--model_name_or_path", "m", *shlex.split(flags)], "finetune clm")

    return job


def test_weights_go_to_the_files_and_then_to_the_datasets(job):
    data = job("--dataset_name org/x --train_file a/train.csv 'b/train.*' --train_weights 1 2 3").data
    assert [(s.name, s.weight, s.options.train_file, s.options.dataset_name) for s in training_sources(data)] == [
        ("a_train", 1, ("a/train.csv",), ()),
        ("b_train", 2, ("b/train.*",), ()),
        ("x", 3, (), ("org/x",)),
    ]
    assert [source.weight for source in training_sources(job("--dataset_name x y").data)] == [None, None]


@pytest.mark.parametrize("flags", ["--train_file a b a", "--train_file a --train_weights 7", "--dataset_name x"])
def test_flags_that_mix_nothing_give_one_source_with_those_very_options(job, flags):
    data = job(flags).data
    (source,) = all_sources(data)
    assert source.options is data


def test_an_entry_overrides_the_top_level_flags_and_inherits_no_alternative_to_its_own(job):
    hub, own = training_sources(job(config=CONFIG).data)
    assert (hub.name, hub.weight, own.name, own.weight) == ("chats", 3, "own", 0.1)
    same_as = "--dataset_name org/chats --dataset_config_name main --dataset_train_split sft --dataset_revision v1"
    assert hub.options == job(f"{same_as} --messages_column turns --dataset_validation_split test").data
    same_as = """--train_file "it's a.jsonl" b.jsonl --text_column body --max_train_samples 9 --skip_bad_rows"""
    assert own.options == job(f"{same_as} --validation_split_percentage 5").data
    assert [source.weight for source in training_sources(job("--train_weights 1 2", CONFIG).data)] == [1, 2]


def test_the_recorded_command_names_the_same_sources_without_the_file(job):
    first = job(config=CONFIG)
    words = shlex.split(first.training.command)
    assert "--config" not in words
    assert parsing.parse(ClmJob, words[words.index("--datasets") :], prog="x").data.datasets == first.data.datasets


def test_a_resume_from_another_directory_keeps_the_paths_of_new_entries(tmp_path, monkeypatch):
    (tmp_path / "run").mkdir()
    command = """finetune clm --model_name_or_path m --datasets '{"train_file": ["old.txt"]}'"""
    (tmp_path / "run/run.json").write_text(json.dumps({"command": command, "directory": str(tmp_path / "run")}))
    monkeypatch.chdir(tmp_path)
    resume = ["--output_dir", "run", "--resume_from_checkpoint", "auto"]
    for given, expected in (([], "old.txt"), (["--datasets", '{"file": "a.txt", "cap": 2}'], str(tmp_path / "a.txt"))):
        with parsed_job(ClmJob, [*resume, *given], "finetune clm") as resumed:
            assert training_sources(resumed.data)[0].options.train_file == (expected,)


@pytest.mark.parametrize(
    ("flags", "entries", "message"),
    [
        ("--train_file a b --train_weights 1", None, "has 1 weight for 2 sources"),
        ("--train_file a --train_weights 1 2", None, "has 2 weights for 1 source"),
        ("--train_file a b --train_weights 1 0", None, "weight 2 of --train_weights .* not 0. .* leave it out"),
        ("--train_file a b --train_weights -1 1", None, "weight 1 of --train_weights .* above 0, not -1"),
        ("--train_file a b --train_weights nan 1", None, "finite number above 0, not nan"),
        ("--train_file a ./a --train_weights 1 1", None, "./a is named twice"),
        ("--dataset_name x x", None, "x is named twice"),
        ("--train_file a", "[b.txt]", "--train_file and datasets both"),
        ("", "[{file: a, cap: 1}, {file: a}]", "a is named twice"),
        ("", "[{file: a, weight: 1}, {file: b}]", "entry 2 of datasets has no weight"),
        ("", "[{file: a, weight: inf}]", "weight of entry 1 of datasets must be a finite"),
        ("", "[{file: a, weight: heavy}]", "weight in entry 1 of datasets in .* must be a number"),
        ("", "[{file: a, wieght: 1}]", "unknown setting 'wieght'. Did you mean weight?"),
        ("", "[{file: a, max_length: 9}]", "max_length is the same for the whole run"),
        ("", "[{file: a, split: x, train_split: y}]", "dataset_train_split twice"),
        ("", "[{file: a, split: x}]", "entry 1 of datasets: dataset_train_split needs dataset_name"),
        ("", "[{file: a, cap: 0}]", "entry 1 of datasets: --max_train_samples must be at least 1"),
        ("", "[{weight: 1}]", "must name its data"),
        ("", "[{file: a, dataset: x}]", "must name its data"),
        ("", "[[a]]", "must be a mapping"),
        ("", "[{file: a, source_name: x}, {file: b, source_name: x}]", "two entries"),
        ("--datasets '{file: a}'", None, "not a JSON object"),
    ],
)
def test_a_mistake_is_named_before_any_data_is_read(job, flags, entries, message):
    with pytest.raises(UsageError, match=message):
        job(flags, entries and f"datasets: {entries}")


@pytest.mark.parametrize(
    ("flags", "splits", "validated"),
    [
        ("", ("train[:5]", "train[5:]"), [True, False]),
        ("", ("train", "validation[:5]"), [False, False]),
        ("--validation_split_percentage 5", ("train[:5]", "train[5:]"), [True, True]),
        ("--validation_file v", ("train[:5]", "train[5:]"), [True, False, False]),
    ],
)
def test_a_datasets_validation_split_is_evaluated_once_and_never_if_it_is_trained_on(job, flags, splits, validated):
    entries = [{"dataset": "x", "split": split} for split in splits]
    sources = all_sources(job(flags, f"datasets: {json.dumps(entries)}").data)
    assert ["validation" in source.splits for source in sources] == validated


def test_parts_get_the_shortest_names_that_differ():
    paths = ["d/math/dev.jsonl.gz", "d/code/dev.jsonl", "d/a b.csv", "d/x.csv", "d/x.json", "web/*.parquet"]
    names = named_parts([("", dict.fromkeys(paths, 1)), ("chats", {"any": 1})])
    assert list(names) == ["math_dev", "code_dev", "a_b", "x_4", "x_5", "web", "chats"]
