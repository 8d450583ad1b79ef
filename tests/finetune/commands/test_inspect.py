"""`finetune inspect clm` and `finetune prepare clm`, on a model folder that has no weights."""

import json
import subprocess
import sys

import pytest
from transformers import LlamaConfig

from engines.errors import UsageError
from finetune.commands import inspect, prepare
from finetune.console.histogram import length_histogram
from tests.support.chats import assistant, chat, tiny_tokenizer, user

CHATS = [[user("Hello \x1b[2J"), assistant("Yes")], [user("a"), assistant("cat " * 900)]]


@pytest.fixture
def flags(tmp_path):
    tiny_tokenizer("gemma").save_pretrained(tmp_path / "model")
    LlamaConfig(max_position_embeddings=500).save_pretrained(tmp_path / "model")
    (tmp_path / "chats.jsonl").write_text("".join(json.dumps(chat(*messages)) + "\n" for messages in CHATS))
    paths = {"--model_name_or_path": "model", "--train_file": "chats.jsonl", "--cache_dir": "cache"}
    return ["clm", *(word for flag, name in paths.items() for word in (flag, str(tmp_path / name)))]


def test_json_is_a_line_for_each_example_in_file_order_and_nothing_else(flags, capsys):
    inspect.main([*flags, "--json"])
    tokenizer = tiny_tokenizer("gemma")
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [line["input_ids"] for line in lines] == [tokenizer.apply_chat_template(c)["input_ids"][:500] for c in CHATS]
    assert [list(line) for line in lines] == [["input_ids", "labels"]] * 2
    assert tokenizer.decode([label for label in lines[0]["labels"] if label != -100]) == "Yes<end_of_turn>"


def test_json_takes_a_value_like_any_other_switch(flags, capsys):
    for value, start in (("true", '{"input_ids"'), ("False", "Example 1")):
        inspect.main([*flags, "--json", value])
        assert capsys.readouterr().out.startswith(start)


def test_the_report_is_readable_without_colour_and_safe_for_a_terminal(flags, capsys):
    inspect.main(flags)
    out = capsys.readouterr().out
    assert "Hello \\x1b[2J<end_of_turn>\n<start_of_turn>model\n[[Yes<end_of_turn>]]" in out
    assert "\x1b" not in out
    for fact in ("more tokens) ...", "Shape: chat", "Train: 2 examples", "1 of 2 rows (50%)", "longest 500"):
        assert fact in out


def test_prepare_fills_the_cache_that_later_commands_use(flags, capsys, monkeypatch):
    prepare.main(flags)
    assert "train: 2 examples" in capsys.readouterr().out
    monkeypatch.delattr("finetune.inputs.readers.FileSplit.rows")
    inspect.main([*flags, "--show", "1", "--learning_rate", "1e-3"])
    assert capsys.readouterr().out.count("Example ") == 1


@pytest.mark.parametrize(
    ("argv", "message"),
    [([], "name the job first"), (["clm", "--show", "x"], "--show"), (["clm", "--jsno"], "unknown flag --jsno")],
)
def test_a_mistake_is_a_usage_error(argv, message):
    with pytest.raises(UsageError, match=message):
        inspect.main(argv)


def test_help_lists_both_sets_of_flags_without_importing_a_framework():
    code = "import sys; sys.modules.update(torch=None, transformers=None); from finetune.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", code, "inspect", "clm", "--help"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "--json" in done.stdout and "--chat_template" in done.stdout


def test_the_histogram_counts_every_length_once():
    summary, *bars = length_histogram([1, 1, 2, 10, 20])
    assert summary == "Length in tokens: shortest 1, median 2, longest 20"
    counts = {label: int(count) for label, count, *_ in map(str.split, bars) if count != "0"}
    assert counts == {"1-2": 3, "9-10": 1, "19-20": 1}
