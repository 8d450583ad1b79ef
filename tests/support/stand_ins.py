"""Rewrites a command of the manual to take two steps with a tiny model, and makes the files and runs that it reads.

All paths are relative to the working directory.
"""

import json
import shutil
from pathlib import Path

import pandas
import yaml

from tests.support import encoder_decoders, questions, tagged, tiny
from tests.support.classifiers import save_base
from tests.support.clm_job import ROOT
from tests.support.images import save_class_folders, save_model
from tests.support.masked_lms import save_masked_lm
from tests.support.ranks import run_command

DATA = {
    "clm": ["--train_file", "chats.jsonl"],
    "dpo": ["--train_file", "pairs.jsonl"],
    "reward": ["--train_file", "pairs.jsonl"],
    "classify": ["--train_file", "tickets.csv"],
    "tag": ["--train_file", "words.conll"],
    "qa": ["--train_file", "questions.json"],
    "mlm": ["--train_file", "corpus.txt"],
    "seq2seq": ["--train_file", "articles.jsonl"],
    "split": ["--train_file", "tickets.csv"],
    "vision": ["--data_dir", "images"],
}
JOBS = tuple(DATA)

_SHORT = ["--max_steps", "2", "--max_train_samples", "8", "--max_eval_samples", "4", "--bf16", "false"]
_GLUE = ["--task_name", "mrpc", "--data_dir", "glue/MRPC"]
_DATA_FLAGS = ("--train_file", "--validation_file", "--test_file", "--data_dir", "--prompt_file", "--input_file")
_RUN_FOLDERS = ("runs/", "checkpoints/")


def save_models(folder):
    tiny.save_causal_lm(folder / "tiny-clm", max_position_embeddings=4096)
    save_base(folder / "tiny-classify")
    save_model(folder / "tiny-vision", "resnet")
    (folder / "tiny-dpo").symlink_to("tiny-clm")
    (folder / "tiny-reward").symlink_to("tiny-clm")
    save_base(folder / "tiny-qa", "modernbert")
    (folder / "tiny-tag").symlink_to("tiny-qa")
    save_masked_lm(folder / "tiny-mlm")
    encoder_decoders.save(folder / "tiny-seq2seq")
    (folder / "tiny-split").symlink_to("tiny-classify")


def runnable(words):
    """`words` are those after `finetune`."""
    if "--help" in words or words[0] == "cache":
        return words
    words = [word.removeprefix("/shared/").replace("checkpoint-500", "checkpoint-2") for word in words]
    command, job = words[0], _job_of(words)
    for placeholder in {"…", "..."}.intersection(words):
        place = words.index(placeholder)
        words[place : place + 1] = [*_model(job), *DATA[job]]
    if targets := _values(words, "--target_metric"):
        words = [word for word in words if word not in ("--target_metric", *targets)]

    config = _config_of(words, job)
    is_glue = "--task_name" in words or "task_name" in config
    if is_glue:
        words += _GLUE
        _write_mrpc()
    inputs = [path for flag in _DATA_FLAGS for path in (*_values(words, flag), config.get(flag[2:])) if path]
    inputs += [entry["train_file"] for entry in config.get("datasets", ())]
    if command == "predict":
        inputs += _values(words, command)[1:]
    for path in inputs:
        _write_data(path, job)

    named = [*_values(words, "--model_name_or_path"), config.get("model_name_or_path")]
    if command not in JOBS:
        named += [word for word in _values(words, command) if word not in (*JOBS, *inputs)]
    runs = [name for name in named if name and name.startswith(_RUN_FOLDERS)]
    if any(named) and not runs:
        words += _model(job)
    if not any(named) and "--resume_from_checkpoint" in words:
        runs += _values(words, "--output_dir")
    for run in runs:
        _train_earlier_run(Path(*Path(run).parts[:2]), job, is_glue=is_glue, has_adapter="--merge" in words)

    if "--ref_model_name_or_path" in words:
        words += ["--ref_model_name_or_path", f"tiny-{job}"]
    if command in JOBS and "cloud" not in words:
        words += _short(job)
    if command == "generate":
        words += ["--max_new_tokens", "2"]
    return words


def _values(words, flag):
    """The words between `flag` and the next flag."""
    values = []
    if flag in words:
        for word in words[words.index(flag) + 1 :]:
            if word.startswith("--"):
                break
            values.append(word)
    return values


def _job_of(words):
    """The job that a command runs, or whose run it reads."""
    if words[0] == "predict" and (named := words[1].removeprefix("runs/")) in JOBS:
        return named
    if words[0] == "predict":
        reads_a_folder = not all(Path(path).suffix for path in _values(words, "predict")[1:])
        return "vision" if reads_a_folder else "classify"
    return next((word for word in words[:2] if word in JOBS), "clm")


def _model(job):
    return ["--model_name_or_path", f"tiny-{job}"]


def _short(job):
    if job == "seq2seq":
        return [*_SHORT, "--sample_answers", "0", "--generation_max_length", "3"]
    return [*_SHORT, "--sample_answers", "0"] if job in ("clm", "dpo") else _SHORT


def _config_of(words, job):
    if "--config" not in words:
        return {}
    path = Path(*_values(words, "--config"))
    if not path.exists():
        flag, data = DATA[job]
        path.write_text(json.dumps({"model_name_or_path": f"tiny-{job}", flag[2:]: data}))
    return yaml.safe_load(path.read_text())


def _train_earlier_run(folder, job, *, is_glue, has_adapter):
    if folder.exists():
        return
    _write_data(DATA[job][1], job)
    flags = [*_model(job), *(_GLUE if is_glue else DATA[job]), *_short(job), "--use_peft", has_adapter]
    assert run_command(1, job, *flags, "--output_dir", folder)[0] == [0]


def _write_mrpc():
    folder = Path(_GLUE[-1])
    folder.mkdir(parents=True, exist_ok=True)
    pairs = "".join(f"{n % 2}\t{n}\t{n}\t{'so ' * n}good\tnot bad\n" for n in range(8))
    for name in ("train.tsv", "dev.tsv"):
        (folder / name).write_text(f"Quality\t#1 ID\t#2 ID\t#1 String\t#2 String\n{pairs}")


def _write_data(pattern, job):
    """Chats, pairs, labelled texts or images, in the format that the name's suffix stands for."""
    path = Path(pattern.replace("*", "1"))
    if path.exists():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    if job == "vision" and not path.suffix:
        save_class_folders(path)
    elif job == "vision":
        path.write_text("".join(f"{file} {label}\n" for file, label in save_class_folders(path.parent / "listed")))
    elif job == "clm" and path.suffix in (".txt", ".raw"):
        shutil.copy(ROOT / "LICENSE", path)
    elif job == "clm":
        _write_table(pandas.read_json(ROOT / "data/clm_validation.jsonl", lines=True), path)
    elif job == "mlm":
        path.write_text((ROOT / "data/mlm_train.txt").read_text().replace(".\n", " [MASK].\n") * 2)
    elif path.suffix == ".conll":
        path.write_text(tagged.as_conll(tagged.sentences(8)))
    elif job == "qa":
        _write_table(pandas.DataFrame(questions.ROWS), path)
    elif job == "seq2seq":
        _write_table(pandas.read_json(ROOT / "data/seq2seq_validation.jsonl", lines=True), path)
    elif job in ("dpo", "reward"):
        _write_table(pandas.read_json(ROOT / "data/dpo_train.jsonl", lines=True), path)
    else:
        _write_table(pandas.read_csv(ROOT / "data/classify_validation.csv"), path)


def _write_table(table, path):
    if path.suffix in (".json", ".jsonl"):
        table.to_json(path, orient="records", lines=path.suffix == ".jsonl")
    elif path.suffix in (".csv", ".tsv", ".txt"):
        table.to_csv(path, index=False, sep="," if path.suffix == ".csv" else "\t")
    elif path.suffix == ".xlsx":
        table.to_excel(path, index=False)
    elif path.suffix == ".parquet":
        table.to_parquet(path)
    else:
        raise ValueError(f"the manual's tests have no stand-in for {path}")
