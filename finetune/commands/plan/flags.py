"""The flags of `finetune plan` that are its own. It also takes those of the job."""

from dataclasses import dataclass
from typing import Literal

from engines.options import check_options, option

_HARDWARE = "hardware (this machine's unless given)"


@dataclass(frozen=True, kw_only=True)
class PlanOptions:
    """Estimate each layout's memory and longest example, and recommend a command. No weights are downloaded.

    Any of the job's flags may follow. They are passed on to the command, and those that change the memory affect the
    plan, such as --max_length, --global_batch_size, --use_peft, --load_in_4bit, --optim, --bf16 and --deepspeed.
    """

    examples = "finetune plan Qwen/Qwen3-8B --devices 8 --device_memory 80GB"

    devices: int | None = option(
        None, "The number of GPUs, or CPU ranks, on all machines.", group=_HARDWARE, at_least=1, at_most=10**6
    )
    device_memory: str | None = option(None, "The memory of each GPU, such as 80GB.", group=_HARDWARE)
    device_type: Literal["cuda", "cpu"] | None = option(
        None, "The kind of device. Default: cuda if --device_memory is given.", group=_HARDWARE
    )
    machines: int | None = option(
        None, "The number of machines. Default: one for every 8 GPUs.", group=_HARDWARE, at_least=1
    )
    host_memory: str | None = option(
        None,
        "The memory of each machine, such as 512GB. With --device_memory, the default is twice that of its GPUs.",
        group=_HARDWARE,
    )
    disk_space: str | None = option(
        None,
        "The free disk space for checkpoints, such as 2TB. With --device_memory, it is checked only if given.",
        group=_HARDWARE,
    )
    json: bool = option(False, "Print JSON, with sizes in bytes.", group="output")

    def __post_init__(self) -> None:
        check_options(self)
