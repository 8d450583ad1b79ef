"""The settings for how a model is placed on the ranks, and for what they send each other."""

from dataclasses import dataclass
from typing import Any, Literal

from engines.options import option

DEFAULT_DDP_TIMEOUT = 1800
MAX_TIMEOUT = 5 * 10**9
"""In seconds. torch stores a deadline as a 64-bit count of nanoseconds."""


@dataclass(frozen=True, kw_only=True)
class ParallelismSettings:
    deepspeed: str | dict[str, Any] | None = option(
        None,
        "The path of a DeepSpeed JSON config, or the name of a bundled one: zero1, zero2, zero3, zero2_offload, "
        "zero3_offload.",
        group="parallelism",
    )
    ddp_timeout: int = option(
        DEFAULT_DDP_TIMEOUT,
        "The timeout of distributed operations: how many seconds a rank waits for the others.",
        group="parallelism",
        at_least=1,
        at_most=MAX_TIMEOUT,
    )
    tensor_parallel_size: int = option(
        1,
        "Tensor parallelism: partition each layer's attention heads and MLP columns across this many ranks.",
        group="parallelism",
        at_least=1,
    )
    sequence_parallel_size: int = option(
        1,
        "Sequence parallelism, for clm and dpo: partition each micro-batch's tokens across this many ranks.",
        group="parallelism",
        at_least=1,
    )
    pipeline_parallel_size: int = option(
        1,
        "Pipeline parallelism: partition the layers into this many stages, of one rank each.",
        group="parallelism",
        at_least=1,
    )
    pipeline_layers: tuple[int, ...] = option(
        (),
        "The number of layers in each pipeline stage. Default: balanced by compute cost.",
        group="parallelism",
        at_least=1,
    )

    activation_compression: Literal["none", "direct", "delta"] = option(
        "none",
        "Quantize the activations sent between stages, for slow networks: the activations themselves (direct), or "
        "their change since the example was last seen (delta, as in AQ-SGD). Both also quantize the gradients sent "
        "back.",
        group="activation compression",
    )
    forward_bits: int = option(
        4, "Bits per quantized activation value.", group="activation compression", at_least=1, at_most=8
    )
    backward_bits: int = option(
        8, "Bits per quantized gradient value.", group="activation compression", at_least=1, at_most=8
    )
    compression_warmup_epochs: int = option(
        1,
        "For delta compression: the number of initial epochs in which activations are sent uncompressed.",
        group="activation compression",
        at_least=0,
    )
    compression_memory_bits: int = option(
        16,
        "For delta compression: bits per value in the activation buffer, 16 or from 2 to 8.",
        group="activation compression",
        at_least=2,
    )
    compression_memory_dir: str | None = option(
        None,
        "For delta compression: the folder for the activation buffer, ideally on each machine's local disk. Default: "
        "the temporary folder.",
        group="activation compression",
    )
