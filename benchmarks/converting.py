"""Counts how many of other tools' configs convert, and how many of those then take a step.

    python -m benchmarks.converting FOLDER

Each subfolder of FOLDER holds one project's YAML files. A config converts if nothing in it is marked TODO. It is then
run in this process, with a tiny model and made-up rows that have the columns it names. It keeps its template, adapters,
loss, optimizer and schedule. It loses what needs a GPU, several ranks or an account: see `_LEFT_OUT`.
"""

import argparse
import contextlib
import io
import json
import re
import shutil
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import yaml

from benchmarks.harness import print_table
from engines.errors import UsageError
from finetune import cli
from finetune.commands.convert import command, output
from finetune.commands.convert.flags import ConvertOptions
from tests.support import tiny

_LEFT_OUT = (
    *("deepspeed", "tensor_parallel_size", "sequence_parallel_size", "fp16", "torch_compile", "report_to"),
    *("push_to_hub", "hub_model_id", "hub_private_repo", "model_revision", "tokenizer_name", "ref_model_name_or_path"),
    "preprocessing_num_workers",
)
_MARKERS = ("<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>")
_ROWS = 6
_REASONS_SHOWN = 12


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--no_steps", action="store_true", help="Only convert.")
    parser.add_argument("--verbose", action="store_true", help="Print the outcome for each file.")
    arguments = parser.parse_args()
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    reasons: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    with tempfile.TemporaryDirectory() as scratch:
        _save_models(Path(scratch))
        for path in sorted(arguments.folder.glob("*/**/*.y*ml")):
            project = path.relative_to(arguments.folder).parts[0]
            outcome, causes = _try(path, None if arguments.no_steps else Path(scratch))
            counts[project][outcome] += 1
            reasons[project, outcome].update(causes)
            if arguments.verbose:
                print(path, outcome, *causes, sep=" | ", flush=True)
    outcomes = ("refused", "with TODO", "converted", "did not start", "started")
    rows = ([name, *map(str, (count.total(), *(count[each] for each in outcomes)))] for name, count in counts.items())
    print_table(["Project", "Configs", *outcomes], rows)
    for (project, outcome), tally in sorted(reasons.items()):
        if tally:
            print(
                f"\n{project}, {outcome}:",
                *(f"  {n} {cause}" for cause, n in tally.most_common(_REASONS_SHOWN)),
                sep="\n",
            )


def _try(path: Path, scratch: Path | None) -> tuple[str, set[str]]:
    try:
        conversion = command.convert(ConvertOptions(input_file=str(path)))
    except UsageError as error:
        return "refused", {str(error).replace(str(path), "").strip(": ")[:70]}
    if conversion.todo:
        return "with TODO", {re.sub(r"\[\d+\]|^.*(?=\.columns)", "", key) for key in conversion.todo}
    if scratch is None:
        return "converted", set()
    config = _with_stand_ins(yaml.load(output.as_yaml(conversion, str(path)), yaml.BaseLoader), conversion.job, scratch)
    (scratch / "run.json").write_text(json.dumps(config))
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(log := io.StringIO()):
        status = cli.main([conversion.job, "--config", str(scratch / "run.json")])
    shutil.rmtree(scratch / "run", ignore_errors=True)
    return (
        ("started", set())
        if status == 0
        else ("did not start", {log.getvalue().rpartition("error: ")[2][:200].strip()})
    )


def _save_models(scratch: Path) -> None:
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": list(_MARKERS)})
    tokenizer.chat_template = (Path(cli.__file__).parent / "inputs/chat/templates/chatml.jinja").read_text()
    for name in ("llama", "mixtral"):
        sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "max_position_embeddings": 2**21}
        tiny.causal_lm(name, **sizes).save_pretrained(scratch / name)
        tokenizer.save_pretrained(scratch / name)


def _with_stand_ins(config: dict[str, Any], job: str, scratch: Path) -> dict[str, Any]:
    config = {flag: value for flag, value in config.items() if flag not in _LEFT_OUT}
    has_experts = "gate_up_proj" in config.get("lora_target_modules", ())
    config |= {"model_name_or_path": str(scratch / ("mixtral" if has_experts else "llama")), "max_steps": 1}
    config |= {"output_dir": str(scratch / "run"), "cache_dir": str(scratch / "cache")}
    if "eos_token" in config:
        config["added_special_tokens"] = [*config.get("added_special_tokens", ()), config["eos_token"]]
    if job != "reward":
        config["sample_answers"] = 0
    if "validation_split_percentage" in config:
        config["validation_split_percentage"] = 34
    for number, source in enumerate(config.get("datasets", [config])):
        evaluates = source.keys() & {"validation_file", "dataset_validation_split"}
        for flag in [flag for flag in source if flag.startswith("dataset_")]:
            del source[flag]
        for flag in ("train_file", "validation_file") if evaluates else ("train_file",):
            rows = (_row({**config, **source}, job, f"{flag[0]}{number}{index}") for index in range(_ROWS))
            source[flag] = str(scratch / f"{flag}{number}.jsonl")
            Path(source[flag]).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return config


def _row(flags: dict[str, Any], job: str, text: str) -> dict[str, Any]:
    chat = [{"role": "user", "content": f"Say {text}."}, {"role": "assistant", "content": text}]
    if job != "clm":
        prompt = text if flags.get("chat_template") == "none" else chat[:1]
        parts = {"prompt": prompt, "chosen": text, "rejected": "No."}
        return {flags.get(f"{name}_column", name): value for name, value in parts.items()}
    if "text_column" in flags:
        return {flags["text_column"]: f"{text} is a text."}
    if "messages_column" in flags:
        return {flags["messages_column"]: chat}
    return {flags.get("prompt_column", "instruction"): f"Say {text}.", flags.get("completion_column", "output"): text}


if __name__ == "__main__":
    main()
