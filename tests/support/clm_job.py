"""The causal-LM job's flags for a tiny model, and ways to run commands and real launchers."""

import json
import os
import shlex
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from finetune import cli
from tests.support import tiny

ROOT = Path(__file__).parents[2]


def flags_for(folder):
    """Saves a tiny model in `folder`, to be trained on ten of the sample's chats."""
    return [
        *("--model_name_or_path", tiny.save_causal_lm(folder / "base")),
        *("--train_file", ROOT / "data/clm_train.jsonl", "--max_train_samples", 10, "--max_length", 256),
        *("--global_batch_size", 4, "--learning_rate", 1e-3, "--adam_epsilon", 1e-4, "--bf16", "false"),
    ]


@contextmanager
def launched(*command, env=None, cwd=ROOT):
    """A running command, on the CPU. Whatever it started is killed on the way out."""
    variables = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    variables |= {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": ""}
    # DeepSpeed and timm spend seconds importing these trackers wherever they are installed.
    variables["FINETUNE_TEST_ABSENT"] = "mlflow wandb"
    variables |= {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo", **(env or {})}
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(list(map(str, command)), cwd=cwd, env=variables, start_new_session=True, **output) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                for child in psutil.Process(process.pid).children(recursive=True):
                    with suppress(psutil.NoSuchProcess):
                        child.kill()
            process.kill()


def launch(*command, env=None, cwd=ROOT):
    """Its exit status, and all that it printed."""
    with launched(*command, env=env, cwd=cwd) as process:
        output = process.communicate(timeout=300)[0]
    print(output)
    return process.returncode, output


def plan_of(capsys, model, flags=""):
    cli.main(["plan", str(model), *shlex.split(flags), "--json"])
    return json.loads(capsys.readouterr().out)


def tool(folder, name, script):
    folder.mkdir(exist_ok=True)
    (folder / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / name).chmod(0o755)
