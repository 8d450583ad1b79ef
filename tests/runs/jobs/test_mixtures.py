"""Every job trains on a mixture, and gives each validation file the loss that plain PyTorch gives it."""

import json
from pathlib import Path

import datasets
import pandas
import pytest
import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM

from finetune import cli
from tests.support import stand_ins
from tests.support.clm_job import ROOT
from tests.support.images import save_class_folders
from tests.support.ranks import on_ranks

# The split job loads its data as the classify job does.
JOBS = ("clm", "dpo", "reward", "classify", "vision")
SHORT = "--max_steps 2 --global_batch_size 4 --bf16 false --learning_rate 1e-3"
BEST = "--metric_for_best_model eval_second_loss --load_best_model_at_end false"
SIZES = {"big": 5, "small": 2, "first": 3, "second": 2}
CONFIG = """
model_name_or_path: tiny-clm
max_length: 256
validation_file: [clm/first.jsonl, clm/second.jsonl]
datasets:
  - {train_file: clm/big.jsonl, weight: 1}
  - {dataset_name: small, split: extra, text_column: body, weight: 3}
"""


def flags_of(job):
    if job == "clm":
        return ["--config", "clm.yaml"]
    folder = "dpo" if job == "reward" else job
    big, small, first, second = (f"{folder}/{name}{'' if job == 'vision' else '.jsonl'}" for name in SIZES)
    data = f"--train_file {big} {small} --train_weights 1 3 --validation_file {first} {second}"
    return f"--model_name_or_path tiny-{job} {data}".split()


def train(folder, jobs):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for job in jobs:
            own = {"clm": "--sample_answers 2", "dpo": "--sample_answers 0 --loss_type kto"}
            own |= dict.fromkeys(("classify", "vision"), "--class_weights balanced")
            flags = f"{SHORT} {BEST} {own.get(job, '')} --output_dir runs/{job}".split()
            assert cli.main([job, *flags_of(job), *flags]) == 0


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixtures")
    stand_ins.save_models(folder)
    tables = {job: pandas.read_json(ROOT / f"data/{job}_train.jsonl", lines=True) for job in ("clm", "dpo")}
    tables["classify"] = pandas.read_csv(ROOT / "data/classify_train.csv").set_axis(["text", "label"], axis=1)
    tables["classify"]["label"] = ["ab"[number % 2] for number in range(len(tables["classify"]))]
    for number, (name, size) in enumerate(SIZES.items()):
        save_class_folders(folder / "vision" / name, classes="ab", each=size, seed=number)
        for job, table in tables.items():
            (folder / job).mkdir(exist_ok=True)
            table[5 * number :][:size].to_json(folder / job / f"{name}.jsonl", orient="records", lines=True)
    datasets.DatasetDict(extra=datasets.Dataset.from_dict({"body": ["one", "two"]})).save_to_disk(folder / "small")
    (folder / "clm.yaml").write_text(CONFIG)
    on_ranks(2, train, folder, JOBS[:1])
    on_ranks(1, train, folder, JOBS[1:])
    return folder


@pytest.fixture(autouse=True)
def _in_the_folder(trained, monkeypatch):
    monkeypatch.chdir(trained)


def results_of(job):
    return json.loads(Path("runs", job, "all_results.json").read_text())


def printed(capsys, *words):
    capsys.readouterr()
    assert cli.main(list(words)) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize("job", JOBS)
def test_a_job_takes_its_shares_and_evaluates_each_example_once(job):
    results, per_row = results_of(job), 2 if job in ("dpo", "vision") else 1
    assert list(results["train_sources"]) == ["big", "small"]
    assert [source["share"] for source in results["train_sources"].values()] == [0.25, 0.75]
    assert results["eval_samples"] == 5 * per_row
    assert results["best_metric"] == results["eval_second_loss"]
    if job in ("reward", "classify"):
        assert results["eval_loss"] == pytest.approx(
            (3 * results["eval_first_loss"] + 2 * results["eval_second_loss"]) / 5
        )


@torch.no_grad()
def test_each_files_loss_is_plain_pytorchs(capsys):
    model, results, losses = AutoModelForCausalLM.from_pretrained("runs/clm"), results_of("clm"), {}
    for name in ("first", "second"):
        flags = f"--model_name_or_path tiny-clm --max_length 256 --train_file clm/{name}.jsonl --json"
        rows = [json.loads(line) for line in printed(capsys, "inspect", "clm", *flags.split()).splitlines()]
        logits = torch.cat([model(torch.tensor([row["input_ids"]])).logits[0, :-1] for row in rows])
        labels = torch.tensor([label for row in rows for label in row["labels"][1:]])
        losses[name] = cross_entropy(logits, labels, reduction="none")[labels != -100]
        assert results[f"eval_{name}_loss"] == pytest.approx(losses[name].mean().item(), rel=1e-5)
    assert results["eval_loss"] == pytest.approx(torch.cat(list(losses.values())).mean().item(), rel=1e-5)


@pytest.mark.parametrize("job", JOBS)
def test_inspect_foresees_what_the_run_took_from_each_source(job, capsys):
    flags = [*flags_of(job), *SHORT.split(), *(["--loss_type", "kto"] if job == "dpo" else [])]
    rows = [line.split() for line in printed(capsys, "inspect", job, *flags).splitlines()]
    lines = [json.loads(line) for line in printed(capsys, "inspect", job, *flags, "--json").splitlines()]
    for name, source in results_of(job)["train_sources"].items():
        (row,) = (row for row in rows if row[:2] == [name, str(source["size"])])
        assert row[-3:] == [f"{source['share']:.1%}", str(source["examples"]), f"{source['epochs']:.2f}"]
        assert sum(line["source"] == name for line in lines) == source["size"]
    assert "train" in printed(capsys, "prepare", job, *flags)
