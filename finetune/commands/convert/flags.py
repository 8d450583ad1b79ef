"""The flags of `finetune convert`."""

from dataclasses import dataclass
from typing import Literal

from engines.errors import UsageError
from engines.options import check_options, option
from finetune.flags.other_tools import Tool

USAGE = "finetune convert CONFIG"

TrlTrainer = Literal["sft", "dpo", "kto", "orpo", "cpo", "reward"]


@dataclass(frozen=True, kw_only=True)
class ConvertOptions:
    """Print a job's YAML config for a config of Axolotl, LLaMA-Factory, TRL or the alignment handbook.

    The other tool's defaults are written out. What cannot be converted is marked TODO, and named on stderr.
    """

    examples = """
        finetune convert qlora.yml > run.yaml
        finetune convert config_full.yaml --trainer orpo --num_gpus 8 > run.yaml
    """

    input_file: str | None = option(None, "CONFIG: the other tool's YAML or JSON file.", group="convert")
    tool: Tool | None = option(None, "The tool that it is for. Default: recognised by its keys.", group="convert")
    trainer: TrlTrainer | None = option(
        None,
        "For TRL and the handbook, whose configs do not say so: the trainer that runs it. Default: inferred from its "
        "keys and its path.",
        group="convert",
    )
    num_gpus: int | None = option(
        None,
        "The number of GPUs that it ran on, to write its batch as a global_batch_size. Default: keep the batch per "
        "device.",
        group="convert",
        at_least=1,
    )
    example_length: int = option(
        512, "The mean tokens in an example, to turn packed rows into examples.", group="convert", at_least=1
    )

    def __post_init__(self) -> None:
        check_options(self)
        if not self.input_file:
            raise UsageError(f"name the file to convert: {USAGE}")
