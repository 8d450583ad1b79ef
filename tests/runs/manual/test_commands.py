"""Every command in the manual and in the recipes runs: with a tiny model, a little data and two steps.

Ranks are forked in place of a launcher, which tests/runs/launchers/test_launchers.py covers.
"""

import re
import shlex
import shutil
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

import pandas
import pytest

from finetune import cli
from tests.support import tiny
from tests.support.classifiers import save_base
from tests.support.clm_job import ROOT
from tests.support.hosts import free_port
from tests.support.images import save_class_folders, save_model
from tests.support.manual import PAGES
from tests.support.ranks import Ranks, run_command

LAUNCHERS = ("deepspeed", "torchrun", "accelerate", "srun")
JOBS = ("clm", "classify", "vision", "split")
DATA = {"clm": "chats.jsonl", "classify": "tickets.csv", "split": "tickets.csv", "vision": "pictures"}
SHORT = ["--max_steps", "2", "--max_train_samples", "8", "--max_eval_samples", "4", "--bf16", "false"]
EARLIER_RUNS = {
    "support": "clm",
    "my-run": "clm",
    "lora": "clm --use_peft",
    "tickets": "classify",
    "mrpc": "classify --task_name mrpc --data_dir glue/MRPC",
    "flowers": "vision",
}


def commands_in(path):
    text = path.read_text("utf-8")
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    shell = [block for language, block in blocks if language in ("", "bash")]
    lines = "\n".join(shell or re.findall(r"^#   (.*)", text, re.MULTILINE)).replace("\\\n", " ").splitlines()
    start = rf"(\$ )?(finetune |python finetune/|({'|'.join(LAUNCHERS)}) )"
    # The doctor takes a minute, and has its own tests.
    found = (line.removeprefix("$ ") for line in lines if re.match(start, line) and " doctor" not in line)
    return [shlex.split(line.partition(" > ")[0], comments=True) for line in found]


SOURCES = [path for path in (*PAGES, *sorted(ROOT.glob("recipes/*.yaml"))) if commands_in(path)]


@pytest.fixture(scope="module")
def files(tmp_path_factory, shared_data):
    """All that the pages name."""
    folder = tmp_path_factory.mktemp("files")
    tiny.save_causal_lm(folder / "tiny-clm", max_position_embeddings=4096)
    save_base(folder / "tiny-classify")
    save_model(folder / "tiny-vision", "resnet")
    (folder / "tiny-split").symlink_to("tiny-classify")
    for name in ("chats.jsonl", "held_out.jsonl"):
        shutil.copy(ROOT / "data/clm_validation.jsonl", folder / name)
    for name in ("tickets.csv", "new.csv", "march.csv"):
        shutil.copy(ROOT / "data/classify_validation.csv", folder / name)
    pandas.read_csv(folder / "new.csv").to_excel(folder / "new.xlsx", index=False)
    (folder / "inbox").mkdir()
    (folder / "inbox/monday.jsonl").write_text('{"text": "Where is my parcel?"}\n' * 3)
    shutil.copy(ROOT / "LICENSE", folder / "book.txt")
    images = save_class_folders(folder / "pictures")
    (folder / "photos").symlink_to("pictures")
    (folder / "train.txt").write_text("".join(f"{path.relative_to(folder)} {label}\n" for path, label in images))
    (folder / "support.yaml").write_text("model_name_or_path: tiny-clm\ntrain_file: chats.jsonl\n")
    for path in (*shared_data.iterdir(), ROOT / "recipes", ROOT / "ds_configs"):
        (folder / path.name).symlink_to(path)
    return folder


def without_launcher(words):
    """The ranks, and the words after `finetune`."""
    place, word = next((place, word) for place, word in enumerate(words) if word.startswith("finetune"))
    return 1 + (words[0] in LAUNCHERS), [*(job for job in JOBS if job in word), *words[place + 1 :]]


def tiny_run(job):
    return ["--model_name_or_path", f"tiny-{job}", "--data_dir" if job == "vision" else "--train_file", DATA[job]]


def shortened(words):
    command = words[0]
    job = next((word for word in words[:2] if word in JOBS), "clm")
    words = [word.removeprefix("/shared/").replace("checkpoint-500", "checkpoint-2") for word in words]
    if "…" in words:
        words[(place := words.index("…")) : place + 1] = tiny_run(job)
    if "--target_metric" in words:
        del words[(place := words.index("--target_metric")) : place + 2]
    if {"--task_name", "recipes/mrpc-bert.yaml"}.intersection(words) and "--data_dir" not in words:
        words += ["--data_dir", "glue/MRPC"]
    is_trained = any(word.startswith(("runs/", "checkpoints/")) for word in words[2:3])
    if command == "plan" or ({"--model_name_or_path", "--config"}.intersection(words) and not is_trained):
        words += ["--model_name_or_path", f"tiny-{job}"]
    if command in JOBS and "cloud" not in words:
        words += SHORT + ["--sample_answers", "0"] * (job == "clm")
    return words + ["--max_new_tokens", "2"] * (command == "generate")


def make_earlier_runs(words):
    for before, word in pairwise(words):
        run = Path(*Path(word).parts[:2])
        if word.startswith(("runs/", "checkpoints/")) and before != "--output_dir" and not run.exists():
            job, *more = EARLIER_RUNS[run.name].split()
            flags = tiny_run(job)[: 2 if "--task_name" in more else 4]
            assert run_command(1, job, *flags, *more, *SHORT, "--output_dir", run)[0] == [0]


@pytest.mark.parametrize("source", SOURCES, ids=lambda path: path.name)
def test_the_commands_run(source, files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "work", symlinks=True))
    address = ["--cloud_address", f"127.0.0.1:{free_port()}"]
    with ExitStack() as background:
        for typed in commands_in(source):
            ranks, words = without_launcher(typed)
            words = shortened(words) + address * ("--role" in words)
            make_earlier_runs(words)
            if "cloud" in words:
                background.enter_context(Ranks(1, cli.main, words))
            else:
                assert run_command(ranks, *words)[0] == [0] * ranks, shlex.join(typed)
