"""Running a job's commands in this process or on each rank, and reading their results."""

import json

from finetune import cli
from tests.support.layouts import deepspeed_config

LAYOUTS = ("ddp", "zero1", "zero2", "zero3", "tensor", "pipeline")


def run(*words):
    assert cli.main(list(map(str, words))) == 0


def run_all(commands):
    for words in commands:
        run(*words)


def layout_flags(layout, folder):
    if layout in ("tensor", "pipeline"):
        return {f"{layout}_parallel_size": 2}
    if layout == "ddp":
        return {}
    (folder / f"{layout}.json").write_text(json.dumps(deepspeed_config(layout)))
    return {"deepspeed": folder / f"{layout}.json"}


def evaluation(folder):
    results = json.loads((folder / "all_results.json").read_text())
    return {name: value for name, value in results.items() if name.startswith("eval_")}
