"""What users' data says stays text, on a terminal and in a model card."""

import ast
import io
import json
import re
import sys

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from finetune import cli
from finetune.commands.export.card import model_card
from finetune.commands.export.origin import Origin
from finetune.console.table_output import table_writer
from tests.support.reading import write

ESCAPES = "\x1b]0;title\x07\x9b2J\u202e"
ESCAPED = r"\x1b]0;title\x07\x9b2J\u202e"
MARKUP = [
    "a` [link](https://example.com) `b",
    "`<img src=x>``",
    "x\n\n# Heading\n```\n---\nlicense: mit\n---",
    'a|b", __import__("os"), "',
    "**bold** www.example.com",
]


@pytest.mark.parametrize("flags", [[], ["--label_column", "absent"]])
def test_escape_codes_in_names_labels_and_texts_do_not_reach_the_terminal(tmp_path, capsys, flags):
    rows = [{f"note{ESCAPES}": 1, "text": f"Row {ESCAPES}", "label": f"{label}{ESCAPES}"} for label in "ab"]
    path = write(tmp_path, f"rows{ESCAPES}.jsonl", "\n".join(map(json.dumps, rows)))
    assert cli.main(["inspect", "classify", "--train_file", str(path), *flags]) == (2 if flags else 0)
    shown = "".join(capsys.readouterr())
    assert ESCAPED in shown
    assert shown.replace("\n", "").isprintable()


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_commands_rows_are_escaped_on_a_terminal_and_exact_in_a_pipe(monkeypatch, is_terminal):
    class Output(io.StringIO):
        def isatty(self):
            return is_terminal

    monkeypatch.setattr(sys, "stdout", output := Output())
    with table_writer(None, "csv", ["label"]) as write_row:
        write_row({"label": ESCAPES})
    assert output.getvalue() == f"label\r\n{ESCAPED if is_terminal else ESCAPES}\r\n"


@pytest.mark.parametrize("text", MARKUP)
def test_labels_and_names_are_only_text_in_the_model_card(tmp_path, text):
    config = {"architectures": ["BertForSequenceClassification"], "id2label": {"0": text, "1": "plain"}}
    write(tmp_path, "config.json", json.dumps(config))
    record = {"base_model": {"name_or_path": text, "revision": text}, "identity": {"optim": text}}
    origin = Origin(tmp_path, None, None, record, {f"eval_{text}": 0.5}, is_checkpoint=False)
    card = ModelCard(model_card(origin, text, is_merged=False))
    assert set(card.data.to_dict()) == {"library_name", "pipeline_tag", "tags"}

    blocks = MarkdownIt().enable("table").parse(card.text)
    inline = [token for block in blocks for token in block.children or ()]
    assert {token.type for token in inline} == {"text", "code_inline"}
    assert not any(re.search("example|license", token.content) for token in inline if token.type == "text")
    assert text.replace("\n", r"\n") in [token.content for token in inline]
    assert sum(block.type == "heading_open" for block in blocks) == 4
    (code,) = [block.content for block in blocks if block.type == "fence"]
    assert [node.value for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Constant)] == [text, text]
