"""`finetune inspect` and `finetune prepare` on preference data, with a model folder that has no weights."""

import json

import pytest
from transformers import LlamaConfig

from finetune.commands import inspect, prepare
from tests.support.chats import tiny_tokenizer, user


@pytest.fixture
def flags(tmp_path):
    tiny_tokenizer("gemma").save_pretrained(tmp_path / "model")
    LlamaConfig().save_pretrained(tmp_path / "model")
    paths = {"--model_name_or_path": "model", "--train_file": "pairs.jsonl", "--cache_dir": "cache"}
    return [word for flag, name in paths.items() for word in (flag, str(tmp_path / name))]


@pytest.mark.parametrize(
    ("job", "keys", "facts"),
    [
        (["dpo"], ["prompt_ids", "chosen_ids", "rejected_ids"], ["[[Yes<end_of_turn>]]", "Train: 1 pair"]),
        (["dpo", "--loss_type", "kto"], ["prompt_ids", "completion_ids", "label"], ["1 desirable, 1 undesirable"]),
        (["reward"], ["chosen_ids", "rejected_ids", "margin"], ["--- margin: 0.5", "Left out: 1 of 2 rows"]),
    ],
)
def test_preference_data_is_shown_in_the_form_that_its_job_trains_on(flags, tmp_path, capsys, job, keys, facts):
    rows = [{"prompt": [user("Q")], "chosen": "Yes", "rejected": other, "margin": 0.5} for other in ("no", "Yes")]
    (tmp_path / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    inspect.main([*job, *flags, "--json"])
    assert list(json.loads(capsys.readouterr().out.splitlines()[0])) == keys
    inspect.main([*job, *flags])
    prepare.main([*job, *flags])
    out = capsys.readouterr().out
    assert all(fact in out for fact in [*facts, "cached in"])


def test_workers_do_not_change_the_examples(flags, tmp_path, capsys):
    rows = [{"prompt": str(number), "chosen": "Yes", "rejected": "no"} for number in range(600)]
    (tmp_path / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    outputs = []
    for workers in ("1", "2"):
        own_cache = ["--cache_dir", str(tmp_path / workers)]
        inspect.main(["dpo", *flags[:-2], *own_cache, "--json", "--preprocessing_num_workers", workers])
        outputs.append(capsys.readouterr().out.splitlines())
    assert outputs[0] == outputs[1]
    assert len(outputs[0]) == len(rows)
