"""The settings for a run's length, its learning rate, its optimizer and its precision."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from engines.options import option
from engines.settings.scheduler_kwargs import SchedulerType


@dataclass(frozen=True, kw_only=True)
class OptimizationSettings:
    num_train_epochs: float = option(
        3.0,
        "Number of training epochs; may be a fraction.",
        group="duration and learning rate",
        at_least=1e-9,
        at_most=10**9,
    )
    max_steps: int = option(
        -1,
        "Total number of optimizer steps. Overrides num_train_epochs; -1 turns it off.",
        group="duration and learning rate",
        at_least=-1,
    )
    learning_rate: float = option(
        2e-5,
        "The peak learning rate. Unless it is given, `dpo` uses 1e-6 and `reward` 1e-4.",
        group="duration and learning rate",
        at_least=0,
    )
    lr_scheduler_type: SchedulerType = option(
        "cosine", "The learning rate schedule after the warmup.", group="duration and learning rate"
    )
    lr_scheduler_kwargs: str | dict[str, Any] | None = option(
        None,
        """The schedule's own arguments, as JSON, by their names in transformers: '{"min_lr_rate": 0.1}'.""",
        group="duration and learning rate",
    )
    warmup_steps: int | None = option(
        None,
        "Number of learning rate warmup steps. Overrides warmup_ratio.",
        group="duration and learning rate",
        at_least=0,
    )
    warmup_ratio: float | None = option(
        None,
        "The fraction of all steps used for learning rate warmup. Default: 0.03, or 0 for the constant schedule.",
        group="duration and learning rate",
        at_least=0,
        below=1,
    )
    warmup_lr_init: float = option(
        0.0, "The learning rate at the start of the warmup.", group="duration and learning rate", at_least=0
    )
    min_lr: float = option(
        0.0, "The minimum learning rate, which the schedule decays to.", group="duration and learning rate", at_least=0
    )

    optim: Literal["adamw", "adamw_8bit", "paged_adamw_8bit", "paged_adamw_32bit", "adafactor", "sgd"] = option(
        "adamw", "The optimizer. Only with the 8-bit ones does the result depend on the layout.", group="optimizer"
    )
    weight_decay: float = option(
        0.0, "Weight decay. It is never applied to biases or normalization layers.", group="optimizer", at_least=0
    )
    adam_beta1: float = option(
        0.9, "Adam's beta1: the decay rate of the gradient's running average.", group="optimizer", at_least=0, below=1
    )
    adam_beta2: float = option(
        0.999,
        "Adam's beta2: the decay rate of the squared gradient's running average.",
        group="optimizer",
        at_least=0,
        below=1,
    )
    adam_epsilon: float = option(1e-8, "Adam's epsilon.", group="optimizer", above=0)
    max_grad_norm: float = option(
        1.0, "The maximum gradient norm, for gradient clipping; 0 turns clipping off.", group="optimizer", at_least=0
    )
    neftune_noise_alpha: float = option(
        0.0,
        "NEFTune, for clm, dpo and seq2seq: in training, add uniform noise to the token embeddings, of at most this "
        "divided by sqrt(the example's tokens * the hidden size). 5 is usual, and 0 turns it off.",
        group="optimizer",
        at_least=0,
    )
    max_skipped_steps: int = option(
        5,
        "Fail after this many consecutive steps are skipped because the loss or gradient is NaN or infinite.",
        group="optimizer",
        at_least=1,
    )
    seed: int = option(
        42,
        "The random seed for data order, dropout and weight initialization.",
        group="optimizer",
        at_least=0,
        at_most=math.inf,
    )
    bf16: bool | None = option(
        None,
        "Use bfloat16 mixed precision, with fp32 master weights. Default: on if the device supports bf16 natively.",
        group="optimizer",
    )
    fp16: bool = option(
        False, "Use float16 mixed precision, with fp32 master weights and loss scaling.", group="optimizer"
    )
    tf32: bool = option(
        False,
        "On a GPU, run fp32 matrix multiplications in TF32: much faster, and accurate to about three digits.",
        group="optimizer",
    )
    freeze_embeddings: bool = option(
        False,
        "Freeze the token embeddings, and the output layer if it is tied to them. With pipeline parallelism, their "
        "gradient then need not be sent from the last stage to the first.",
        group="optimizer",
    )
    gradient_checkpointing: bool = option(
        False,
        "Recompute activations in the backward pass, to save memory.",
        group="optimizer",
        aliases=("activation_checkpointing",),
    )
    offload_activations: bool = option(
        False,
        "Keep each block's input in host memory until the backward pass. Turns on gradient_checkpointing.",
        group="optimizer",
        aliases=("activation_offloading",),
    )
