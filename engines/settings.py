"""Everything that a caller or a flag can say about a run."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from engines.errors import UsageError
from engines.options import check_options, option, options_of

DEFAULT_GLOBAL_BATCH_SIZE = 32
DEFAULT_DDP_TIMEOUT = 1800
MAX_TIMEOUT = 5 * 10**9
"""In seconds. A deadline is kept as 64 bits of nanoseconds."""
MAX_DATALOADER_WORKERS = 1024
MIN_SHARD_MEGABYTES = 0.001
OUTPUT_DIR_SETTINGS = ("output_dir", "overwrite_output_dir", "resume_from_checkpoint", "resume_with_changes")
"""The settings that a repetition of a run leaves out."""
TRAINER_OPTIMIZERS = {
    **dict.fromkeys(("adamw_torch", "adamw_torch_fused", "adamw_hf", "adamw_apex_fused"), "adamw"),
    "adamw_bnb_8bit": "adamw_8bit",
}
"""The names that transformers' Trainer has for ours."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The settings of a run. Each keyword is also a flag of the jobs; docs/flags.md describes them."""

    global_batch_size: int | None = option(
        None,
        f"Examples in an optimizer step, on any number of ranks. Default: {DEFAULT_GLOBAL_BATCH_SIZE}.",
        group="batch",
        at_least=1,
    )
    per_device_train_batch_size: int | None = option(
        None,
        "The most examples in one forward pass. Without global_batch_size, a step has this many, times "
        "gradient_accumulation_steps, times the number of copies of the model.",
        group="batch",
        at_least=1,
    )
    gradient_accumulation_steps: int | None = option(
        None, "See per_device_train_batch_size, which is 8 if only this is given.", group="batch", at_least=1
    )
    per_device_eval_batch_size: int | None = option(
        None, "The most examples in one forward pass of evaluation. Default: as in training.", group="batch", at_least=1
    )
    max_tokens_per_microbatch: int | None = option(
        None,
        "The most tokens in one forward pass; a longer example runs alone. It changes memory and speed, not the "
        "result. Default: 1024 on a CPU; on a GPU 4096, and up to 16384 once two steps have shown that there is room.",
        group="batch",
        at_least=1,
    )
    packing: bool | None = option(
        None,
        "Join a forward pass's examples with no padding. Default: on where the model passes a check at the start; "
        "if asked for, a failed check is an error.",
        group="batch",
    )
    fused_loss: bool | None = option(
        None,
        "Run a language model's output layer in chunks with the loss, on labelled positions only. "
        "Default: as for packing.",
        group="batch",
    )
    fused_layers: bool | None = option(
        None,
        "Run norms, RoPE, SwiGLU, LoRA, linear and dropout layers by kernels that need less time and memory, Liger's "
        "on a GPU. Default: on, unless there is a loss_fn.",
        group="batch",
    )
    torch_compile: bool = option(
        False,
        "Compile the model's repeated block with torch.compile, once for all layers and lengths. Where that cannot "
        "be done, the run says why and goes on.",
        group="batch",
    )
    shuffle: bool = option(True, "Take the examples in a new order each epoch.", group="batch")
    dataloader_drop_last: bool = option(False, "Leave out each epoch's last step if it is short.", group="batch")
    dataloader_num_workers: int = option(
        0,
        "Processes that read examples ahead, per rank. On a GPU, `vision` starts up to 8 unless this is given.",
        group="batch",
        at_least=0,
        at_most=MAX_DATALOADER_WORKERS,
    )

    num_train_epochs: float = option(
        3.0, "Passes over the data; may be a fraction.", group="length and rate", at_least=1e-9, at_most=10**9
    )
    max_steps: int = option(
        -1, "Optimizer steps to take, in place of num_train_epochs; -1 is off.", group="length and rate", at_least=-1
    )
    learning_rate: float = option(2e-5, "The peak rate.", group="length and rate", at_least=0)
    lr_scheduler_type: Literal["cosine", "linear", "constant", "constant_with_warmup"] = option(
        "cosine", "How the rate falls after the warm-up.", group="length and rate"
    )
    warmup_steps: int | None = option(
        None, "Steps of warm-up, in place of warmup_ratio.", group="length and rate", at_least=0
    )
    warmup_ratio: float | None = option(
        None,
        "The share of the steps that warm up. Default: 0.03, and 0 for the constant schedule.",
        group="length and rate",
        at_least=0,
        below=1,
    )
    warmup_lr_init: float = option(0.0, "The rate that the warm-up starts from.", group="length and rate", at_least=0)
    min_lr: float = option(0.0, "The rate that the schedule falls to.", group="length and rate", at_least=0)

    optim: Literal["adamw", "adamw_8bit", "sgd"] = option("adamw", "The optimizer.", group="optimizer")
    weight_decay: float = option(0.0, "Weight decay; never on biases and norms.", group="optimizer", at_least=0)
    adam_beta1: float = option(0.9, "Decay of Adam's first moment.", group="optimizer", at_least=0, below=1)
    adam_beta2: float = option(0.999, "Decay of Adam's second moment.", group="optimizer", at_least=0, below=1)
    adam_epsilon: float = option(1e-8, "Adam's epsilon.", group="optimizer", above=0)
    max_grad_norm: float = option(1.0, "Clip the gradient to this norm; 0 is off.", group="optimizer", at_least=0)
    max_skipped_steps: int = option(
        5,
        "Fail when this many steps in a row are skipped for a non-finite loss or gradient.",
        group="optimizer",
        at_least=1,
    )
    seed: int = option(
        42, "Decides the order of examples, dropout and new weights.", group="optimizer", at_least=0, at_most=math.inf
    )
    bf16: bool | None = option(
        None,
        "Compute in bfloat16, with fp32 master weights. Default: on where the device has bf16 instructions.",
        group="optimizer",
    )
    fp16: bool = option(False, "Compute in float16, with fp32 master weights and loss scaling.", group="optimizer")
    tf32: bool = option(
        False, "On a GPU, run fp32 matrix products in TF32: much faster, and exact to three digits.", group="optimizer"
    )
    freeze_embeddings: bool = option(
        False,
        "Do not train the token embeddings, nor an output layer that is tied to them. In a pipeline, their gradient "
        "then need not cross from the last stage to the first.",
        group="optimizer",
    )
    gradient_checkpointing: bool = option(
        False,
        "Recompute activations in the backward pass, to save memory.",
        group="optimizer",
        aliases=("activation_checkpointing",),
    )

    eval_strategy: Literal["steps", "epoch", "no"] = option(
        "steps",
        "Whether to evaluate by eval_steps, at the end of each epoch too, or only at the end of the run.",
        group="evaluation",
        aliases=("evaluation_strategy",),
    )
    eval_steps: int | None = option(
        None, "Evaluate every this many steps. A run always ends with an evaluation.", group="evaluation", at_least=1
    )
    metric_for_best_model: str | None = option(
        None,
        "Keep a checkpoint of the model that is best by this metric. Default: loss, if load_best_model_at_end or "
        "early_stopping_patience is set.",
        group="evaluation",
    )
    greater_is_better: bool | None = option(
        None, "Which way that metric improves. Default: up, except for losses and errors.", group="evaluation"
    )
    load_best_model_at_end: bool = option(False, "Make the best model the final one.", group="evaluation")
    early_stopping_patience: int | None = option(
        None, "Finish after this many evaluations in a row with no improvement.", group="evaluation", at_least=1
    )
    early_stopping_threshold: float = option(
        0.0, "The least improvement that renews the patience.", group="evaluation", at_least=0
    )

    output_dir: str | None = option(
        None, "The run's folder. Default: a new one under checkpoints/.", group="output and checkpoints"
    )
    overwrite_output_dir: bool = option(
        False,
        "Start anew in a folder that holds another run. That run moves to set-aside/, and is not deleted.",
        group="output and checkpoints",
    )
    logging_steps: int = option(
        10, "Steps between printed lines and trackers' points.", group="output and checkpoints", at_least=1
    )
    report_to: tuple[Literal["none", "tensorboard", "wandb", "mlflow"], ...] = option(
        (), "Trackers to send the figures to. Default: none.", group="output and checkpoints"
    )
    run_name: str | None = option(
        None, "The run's name in trackers and reports. Default: its folder's.", group="output and checkpoints"
    )
    save_strategy: Literal["steps", "epoch", "no"] = option(
        "steps",
        "Whether to save by save_steps, at the end of each epoch, or only a best model and on being stopped.",
        group="output and checkpoints",
    )
    save_steps: int = option(
        500,
        "Save a checkpoint every this many steps, and at the last; 0 is off.",
        group="output and checkpoints",
        at_least=0,
    )
    save_minutes: float = option(
        30.0,
        "Also save when this long has passed with no checkpoint; 0 is off. The next checkpoint replaces such a one.",
        group="output and checkpoints",
        at_least=0,
    )
    save_total_limit: int | None = option(
        None,
        "Keep only this many checkpoints; the newest and the best always stay.",
        group="output and checkpoints",
        at_least=1,
    )
    save_only_model: bool = option(
        False,
        "Leave the optimizer out of checkpoints, except those saved by the clock or on being stopped.",
        group="output and checkpoints",
    )
    max_shard_megabytes: float = option(
        1000.0,
        "The size of a saved file, which also bounds the extra memory that a rank needs to save or load.",
        group="output and checkpoints",
        at_least=MIN_SHARD_MEGABYTES,
    )
    resume_from_checkpoint: str | None = option(
        None,
        "A checkpoint's folder, or `auto`: the newest sound one in output_dir, if there is one.",
        group="output and checkpoints",
    )
    resume_with_changes: tuple[str, ...] | bool = option(
        False,
        "Resume although what is named has changed: data, model, or flags such as max_steps. With no names, or true, "
        "anything may have.",
        group="output and checkpoints",
    )
    time_limit_minutes: float | None = option(
        None,
        "Save and stop before this much time has passed. Slurm's own limit is heeded without it.",
        group="output and checkpoints",
        above=0,
    )

    deepspeed: str | dict[str, Any] | None = option(
        None,
        "A DeepSpeed JSON file, or a bundled one: zero1, zero2, zero3, zero2_offload, zero3_offload.",
        group="parallel",
    )
    ddp_timeout: int = option(
        DEFAULT_DDP_TIMEOUT,
        "Seconds that a rank waits for the others.",
        group="parallel",
        at_least=1,
        at_most=MAX_TIMEOUT,
    )
    tensor_parallel_size: int = option(
        1, "Share each layer's heads and feed-forward columns among this many ranks.", group="parallel", at_least=1
    )
    pipeline_parallel_size: int = option(
        1, "Share the layers among this many stages, of one rank each.", group="parallel", at_least=1
    )
    pipeline_layers: tuple[int, ...] = option(
        (), "How many layers each stage has. Default: balanced by cost.", group="parallel", at_least=1
    )

    activation_compression: Literal["none", "direct", "delta"] = option(
        "none",
        "Quantise what crosses between stages: the activations themselves, or their change since an example's last "
        "visit (AQ-SGD). Either quantises their gradients.",
        group="slow links",
    )
    forward_bits: int = option(4, "Bits of a quantised activation.", group="slow links", at_least=1, at_most=8)
    backward_bits: int = option(8, "Bits of a quantised gradient.", group="slow links", at_least=1, at_most=8)
    compression_warmup_epochs: int = option(
        1, "For delta: epochs in which activations go whole.", group="slow links", at_least=0
    )
    compression_memory_bits: int = option(
        16, "For delta: bits of a remembered activation, 16 or from 2 to 8.", group="slow links", at_least=2
    )
    compression_memory_dir: str | None = option(
        None,
        "For delta: a folder for the memory, best on each machine's own disk. Default: the temporary folder.",
        group="slow links",
    )

    profile: bool = option(
        False, "Write trace.json, a timeline of a few steps on all ranks, and say where the time went.", group="profile"
    )
    profile_mode: Literal["light", "full"] = option(
        "light", "Whether to record the passes and transfers, or every operator too.", group="profile"
    )
    profile_steps: int = option(3, "How many steps to record, after one that warms up.", group="profile", at_least=1)

    origins: Mapping[str, str] | None = field(default=None, repr=False, compare=False)
    """Internal: where each setting that was given came from, so that a conflict can name both sides."""
    command: str | None = field(default=None, repr=False, compare=False)
    """Internal: a job's command line, as it would repeat the run in another folder."""

    def __new__(cls, **keywords: Any) -> Self:
        # Only here can a keyword that repeats its default be told from one that was left out.
        self = super().__new__(cls)
        object.__setattr__(self, "_keywords", tuple(keywords))
        return self

    def __post_init__(self) -> None:
        if isinstance(self.optim, str):
            object.__setattr__(self, "optim", TRAINER_OPTIMIZERS.get(self.optim, self.optim))
        check_options(self)
        keywords = self.__dict__.pop("_keywords")
        named = keywords if self.origins is None else ()
        given = [f.name for f in options_of(self) if f.name in named or getattr(self, f.name) != f.default]
        origins = {name: f"Settings({name}=...)" for name in given} | dict(self.origins or {})
        object.__setattr__(self, "origins", origins)
        if self.max_steps == 0:
            raise UsageError("--max_steps must be at least 1, or -1 to go by --num_train_epochs.")
        if self.bf16 and self.fp16:
            raise UsageError("--bf16 and --fp16 are both set. Choose one.")
        if self.compression_memory_bits not in (*range(2, 9), 16):
            raise UsageError(
                f"--compression_memory_bits must be 16 or from 2 to 8, not {self.compression_memory_bits}."
            )
        if self.resume_from_checkpoint == "auto" and self.output_dir is None:
            raise UsageError("--resume_from_checkpoint auto needs --output_dir, to know where to look.")


def origin_of(settings: Settings, name: str) -> str | None:
    """Where the user gave a setting, or None if it stands at its default."""
    return (settings.origins or {}).get(name) if getattr(settings, name) is not None else None


def as_record(settings: Settings) -> dict[str, Any]:
    """The settings as JSON values."""
    return {f.name: getattr(settings, f.name) for f in options_of(settings)}
