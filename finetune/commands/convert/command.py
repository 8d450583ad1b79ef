"""`finetune convert CONFIG`."""

import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from engines.errors import UsageError
from engines.system.terminal import printable, say
from finetune.commands.convert import axolotl, data, handbook, layout, llama_factory, output, trainer, trl
from finetune.commands.convert.conversion import Conversion
from finetune.commands.convert.flags import USAGE, ConvertOptions
from finetune.commands.convert.keys import Keys
from finetune.flags import parsing
from finetune.flags.config_file import read_config_file
from finetune.flags.other_tools import TOOL_NAMES, Tool, tool_of
from finetune.inputs.rows import counted


def main(argv: Sequence[str]) -> None:
    options = parsing.parse(ConvertOptions, parsing.name_positionals(argv, "input_file"), prog=USAGE)
    conversion = convert(options)
    print(printable(output.as_yaml(conversion, str(options.input_file))), end="", flush=True)
    lines = [f"warning: not converted: {output.finding(key, text)}" for key, text in conversion.todo.items()]
    lines += [f"warning: {conversion.guess}"] if conversion.guess else []
    if conversion.packs:
        lines.append(
            "warning: the batch size rests on an assumed length of the examples. Its comment says how to check."
        )
    differences = counted(len(conversion.differences), "difference")
    lines.append(f"Converted for `finetune {conversion.job}`, with {differences} listed at the end of the config.")
    say("\n".join(lines), sys.stderr)


def convert(options: ConvertOptions) -> Conversion:
    file = str(options.input_file)
    keys = Keys(read_config_file(Path(file), "cannot read"), file)
    tool = options.tool or _tool_of(keys)
    if tool in ("trl", "handbook"):
        conversion = (trl if tool == "trl" else handbook).convert(keys, options.trainer)
    elif options.trainer:
        raise UsageError(f"--trainer is for TRL and the handbook, and {file} is for {TOOL_NAMES[tool]}. Leave it out.")
    else:
        conversion = (axolotl if tool == "axolotl" else llama_factory).convert(keys)
    conversion.num_gpus = options.num_gpus or conversion.num_gpus
    trainer.settle(conversion)
    layout.settle_parallelism(conversion)
    layout.set_batch(conversion, options.example_length)
    data.set_sources(conversion)
    _check(conversion, file)
    return conversion


def _tool_of(keys: Keys) -> Tool:
    if "model" in keys and "train_dataset" in keys:
        raise UsageError(f"{keys.file} is in LLaMA-Factory's v1 format, which is not read. Those with `stage` are.")
    tool = tool_of(keys)
    if tool is None and ("train_file" in keys or "global_batch_size" in keys):
        raise UsageError(f"{keys.file} needs no converting. Pass it to a job with --config.")
    if tool is None and "model_name_or_path" not in keys:
        raise UsageError(
            f"{keys.file} has neither base_model nor model_name_or_path, so it is not a training config of "
            f"{', '.join(TOOL_NAMES.values())}."
        )
    if tool is None and "template" in keys:
        return "llama-factory"
    # The handbook's scripts add this key to TRL's.
    return "handbook" if tool in (None, "trl") and "chat_template" in keys else tool or "trl"


def _check(conversion: Conversion, file: str) -> None:
    """Have the job read the result, so that a value which it would refuse is reported now."""
    if conversion.has_refused_value:
        return
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "converted.yaml")
        path.write_text(output.as_yaml(conversion, file), encoding="utf-8")
        try:
            conversion.job_flags.parse(["--config", str(path)], f"finetune {conversion.job}")
        except UsageError as error:
            conversion.todo[f"`finetune {conversion.job}` refuses this"] = str(error).replace(str(path), "this config")
