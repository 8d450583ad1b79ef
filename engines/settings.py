"""The settings of a run, as keywords for Python callers and as flags for the jobs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from engines.errors import UsageError
from engines.options import check_options, option, options_of

DEFAULT_GLOBAL_BATCH_SIZE = 32
DEFAULT_DDP_TIMEOUT = 1800
MAX_TIMEOUT = 5 * 10**9
"""In seconds. torch stores a deadline as a 64-bit count of nanoseconds."""
MAX_DATALOADER_WORKERS = 1024
MIN_SHARD_MEGABYTES = 0.001
OUTPUT_DIR_SETTINGS = ("output_dir", "overwrite_output_dir", "resume_from_checkpoint", "resume_with_changes")
"""The settings that are tied to one output folder. The command that repeats a run leaves them out."""
TRAINER_OPTIMIZERS = {
    **dict.fromkeys(("adamw_torch", "adamw_torch_fused", "adamw_hf", "adamw_apex_fused"), "adamw"),
    "adamw_bnb_8bit": "adamw_8bit",
}
"""The Hugging Face Trainer's names for our optimizers."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The settings of a run. Each keyword is also a flag of the jobs; docs/flags.md describes them."""

    global_batch_size: int | None = option(
        None,
        "The effective batch size: examples per optimizer step, whatever the number of GPUs. Default: "
        f"{DEFAULT_GLOBAL_BATCH_SIZE}.",
        group="batch",
        at_least=1,
    )
    per_device_train_batch_size: int | None = option(
        None,
        "The micro-batch size: the most examples per device in one forward pass. Without global_batch_size, the "
        "effective batch size is this, times gradient_accumulation_steps, times the data parallel size.",
        group="batch",
        at_least=1,
    )
    gradient_accumulation_steps: int | None = option(
        None,
        "Micro-batches to accumulate before each optimizer step. If this is the only batch flag given, "
        "per_device_train_batch_size is 8.",
        group="batch",
        at_least=1,
    )
    per_device_eval_batch_size: int | None = option(
        None,
        "The most examples per device in one evaluation forward pass. Default: as in training.",
        group="batch",
        at_least=1,
    )
    max_tokens_per_microbatch: int | None = option(
        None,
        "The most tokens in one micro-batch; a longer example runs alone. Lower it if you run out of memory: it "
        "changes memory use and speed, not the result. Default: 1024 on a CPU; on a GPU 4096, raised to at most "
        "16384 once two steps have shown that there is enough memory.",
        group="batch",
        at_least=1,
    )
    packing: bool | None = option(
        None,
        "Concatenate the examples of a micro-batch with no padding (padding-free sequence packing). Default: on if "
        "the model passes a check at startup. If you set this flag, a failed check is an error.",
        group="batch",
    )
    fused_loss: bool | None = option(
        None,
        "Use a fused linear cross-entropy: compute a language model's logits and loss in chunks, at labelled "
        "positions only, to save memory. Default: on if the model passes a check at startup. If you set this flag, a "
        "failed check is an error.",
        group="batch",
    )
    fused_layers: bool | None = option(
        None,
        "Use fused kernels (Liger's on a GPU) for norms, RoPE, SwiGLU, LoRA, linear and dropout layers, to save time "
        "and memory. Default: on, unless there is a custom loss_fn.",
        group="batch",
    )
    torch_compile: bool = option(
        False,
        "Compile the model's repeated block with torch.compile, once for all layers and sequence lengths. If it "
        "cannot be compiled, the run logs why and continues uncompiled.",
        group="batch",
    )
    shuffle: bool = option(True, "Shuffle the training examples in each epoch.", group="batch")
    dataloader_drop_last: bool = option(False, "Drop the last batch of each epoch if it is incomplete.", group="batch")
    dataloader_num_workers: int = option(
        0,
        "DataLoader worker processes per rank. On a GPU, `vision` starts up to 8 unless this is given.",
        group="batch",
        at_least=0,
        at_most=MAX_DATALOADER_WORKERS,
    )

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
    lr_scheduler_type: Literal["cosine", "linear", "constant", "constant_with_warmup"] = option(
        "cosine", "The learning rate schedule after the warmup.", group="duration and learning rate"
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

    eval_strategy: Literal["steps", "epoch", "no"] = option(
        "steps",
        "When to evaluate: every eval_steps (steps), after each epoch as well (epoch), or only at the end of the run "
        "(no).",
        group="evaluation",
        aliases=("evaluation_strategy",),
    )
    eval_steps: int | None = option(
        None,
        "Number of steps between evaluations. A run always ends with an evaluation.",
        group="evaluation",
        at_least=1,
    )
    metric_for_best_model: str | None = option(
        None,
        "The metric that picks the best model, whose checkpoint is kept. Default: loss, if load_best_model_at_end or "
        "early_stopping_patience is set.",
        group="evaluation",
    )
    greater_is_better: bool | None = option(
        None,
        "Whether a higher metric_for_best_model is better. Default: true, except for losses and errors.",
        group="evaluation",
    )
    load_best_model_at_end: bool = option(
        False, "Load the best checkpoint at the end of training, and save it as the final model.", group="evaluation"
    )
    early_stopping_patience: int | None = option(
        None, "Stop early after this many consecutive evaluations with no improvement.", group="evaluation", at_least=1
    )
    early_stopping_threshold: float = option(
        0.0,
        "The smallest change of the metric that counts as an improvement for early stopping.",
        group="evaluation",
        at_least=0,
    )

    output_dir: str | None = option(
        None,
        "The folder for the model, checkpoints and logs. Default: a new folder under checkpoints/.",
        group="output and checkpoints",
    )
    overwrite_output_dir: bool = option(
        False,
        "Start from scratch even if output_dir holds another run. That run is moved to set-aside/, not deleted.",
        group="output and checkpoints",
    )
    logging_steps: int = option(
        10,
        "Number of steps between log lines, and between the points sent to experiment trackers.",
        group="output and checkpoints",
        at_least=1,
    )
    report_to: tuple[Literal["none", "tensorboard", "wandb", "mlflow"], ...] = option(
        (), "The experiment trackers to log metrics to. Default: none.", group="output and checkpoints"
    )
    run_name: str | None = option(
        None,
        "The run's name in experiment trackers and reports. Default: the name of output_dir.",
        group="output and checkpoints",
    )
    save_strategy: Literal["steps", "epoch", "no"] = option(
        "steps",
        "When to save a checkpoint: every save_steps (steps), after each epoch (epoch), or only for a new best model "
        "and when the run is stopped (no).",
        group="output and checkpoints",
    )
    save_steps: int = option(
        500,
        "Number of steps between checkpoints; the last step is saved too. 0 turns this off.",
        group="output and checkpoints",
        at_least=0,
    )
    save_minutes: float = option(
        30.0,
        "Also save a checkpoint after this many minutes without one; 0 turns this off. Such a checkpoint is "
        "temporary: the next one replaces it.",
        group="output and checkpoints",
        at_least=0,
    )
    save_total_limit: int | None = option(
        None,
        "The maximum number of checkpoints to keep. The newest and the best are never deleted.",
        group="output and checkpoints",
        at_least=1,
    )
    save_only_model: bool = option(
        False,
        "Save checkpoints without the optimizer state. Those saved for save_minutes or when the run is stopped still "
        "have it.",
        group="output and checkpoints",
    )
    save_in_background: bool = option(
        False,
        "Copy each checkpoint to host memory, and write it while training goes on. The hosts need room for one "
        "checkpoint.",
        group="output and checkpoints",
    )
    max_shard_megabytes: float = option(
        1000.0,
        "The maximum size of a saved file (shard), in MB. It also bounds the extra memory that a rank needs to save "
        "or load.",
        group="output and checkpoints",
        at_least=MIN_SHARD_MEGABYTES,
    )
    resume_from_checkpoint: str | None = option(
        None,
        "The checkpoint folder to resume from, or `auto` for the newest valid checkpoint in output_dir, if there is "
        "one.",
        group="output and checkpoints",
    )
    resume_with_changes: tuple[str, ...] | bool = option(
        False,
        "Resume even though these have changed since the checkpoint: data, model, or flags such as max_steps. With "
        "no names, or true, any change is allowed.",
        group="output and checkpoints",
    )
    time_limit_minutes: float | None = option(
        None,
        "Save a checkpoint and stop before this many minutes have passed. Slurm's time limit is respected even "
        "without this flag.",
        group="output and checkpoints",
        above=0,
    )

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

    profile: bool = option(
        False,
        "Profile a few steps on all ranks: write a timeline to trace.json, and print where the time went.",
        group="profiling",
    )
    profile_mode: Literal["light", "full"] = option(
        "light",
        "What to record: forward and backward passes and transfers (light), or every operator too (full).",
        group="profiling",
    )
    profile_steps: int = option(3, "Number of steps to profile, after one warmup step.", group="profiling", at_least=1)

    origins: Mapping[str, str] | None = field(default=None, repr=False, compare=False)
    """Internal: where each explicitly given setting came from, so that an error about a conflict names both sources."""
    command: str | None = field(default=None, repr=False, compare=False)
    """Internal: the command line that repeats the job's run in another folder."""

    def __new__(cls, **keywords: Any) -> Self:
        # Only here can a keyword that is given its default value be told apart from one that was omitted.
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
            raise UsageError("--max_steps must be at least 1, or -1 to use --num_train_epochs.")
        if self.bf16 and self.fp16:
            raise UsageError("--bf16 and --fp16 are both set. Choose one.")
        if self.offload_activations and not self.gradient_checkpointing:
            if "gradient_checkpointing" in origins:
                raise UsageError(
                    f"{origins['offload_activations']} offloads what gradient checkpointing keeps, and "
                    f"{origins['gradient_checkpointing']} turns that off. Leave one of them out."
                )
            object.__setattr__(self, "gradient_checkpointing", True)
        if self.compression_memory_bits not in (*range(2, 9), 16):
            raise UsageError(
                f"--compression_memory_bits must be 16 or from 2 to 8, not {self.compression_memory_bits}."
            )
        if self.resume_from_checkpoint == "auto" and self.output_dir is None:
            raise UsageError("--resume_from_checkpoint auto needs --output_dir, to know where to look.")


PARALLEL_SIZES = ("tensor_parallel_size", "pipeline_parallel_size", "sequence_parallel_size")
"""The settings that make several ranks work on each micro-batch."""


def origin_of(settings: Settings, name: str) -> str | None:
    """Return where the user gave a setting, or None if it was left at its default."""
    return (settings.origins or {}).get(name) if getattr(settings, name) is not None else None


def as_record(settings: Settings) -> dict[str, Any]:
    """Return the settings as JSON values."""
    return {f.name: getattr(settings, f.name) for f in options_of(settings)}
