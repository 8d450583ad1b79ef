"""Data that is given to the wrong job names the right one."""

import json

import pytest

from finetune import cli
from tests.support import classifiers, tiny
from tests.support.questions import ROWS

DATA = {
    "tag": {"tokens": ["Ada", "came"], "ner_tags": ["B-PER", "O"]},
    "qa": ROWS[0],
    "seq2seq": {"translation": {"en": "Yes", "de": "Ja"}},
    "dpo": {"prompt": "Hi", "chosen": "Hello", "rejected": "No"},
    "classify": {"sentence": "Good", "label": 1},
    "clm": {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]},
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    decoder, encoder = (tmp_path_factory.mktemp(name) for name in ("decoder", "encoder"))
    return tiny.save_causal_lm(decoder), classifiers.save_base(encoder)


@pytest.mark.parametrize(
    ("job", "meant_for", "flags"),
    [
        *(("qa", meant_for, ()) for meant_for in DATA if meant_for != "qa"),
        *(("clm", meant_for, ()) for meant_for in ("tag", "qa", "seq2seq", "classify")),
        *(("classify", meant_for, ()) for meant_for in ("tag", "qa", "clm")),
        ("classify", "tag", ("--text_columns", "tokens", "--label_column", "ner_tags", "--skip_bad_rows")),
        ("reward", "qa", ()),
    ],
)
def test_the_error_names_the_right_job(models, write, capsys, job, meant_for, flags):
    model, data = models[job != "clm"], write([DATA[meant_for]] * 3)
    assert cli.main(["inspect", job, "--model_name_or_path", str(model), "--train_file", str(data), *flags]) == 2
    assert f"such data is for `finetune {meant_for}`" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("job", "document"),
    [
        ("clm", {"version": "1.1", "data": [{"title": "Notes", "paragraphs": [{"context": "Ada came.", "qas": []}]}]}),
        ("tag", {"question": "Who?", "context": "Ada came.", "answer": "Ada"}),
    ],
)
def test_other_forms_of_questions_are_recognised(models, write, capsys, job, document):
    model, data = models[job != "clm"], write(json.dumps(document), "questions.json")
    assert cli.main(["inspect", job, "--model_name_or_path", str(model), "--train_file", str(data)]) == 2
    assert "such data is for `finetune qa`" in capsys.readouterr().err
