"""The settings for evaluations, logs and checkpoints."""

from dataclasses import dataclass
from typing import Literal

from engines.options import option

MIN_SHARD_MEGABYTES = 0.001
DEFAULT_LOGGING_STEPS = 10

_OR_FRACTION = "Below 1, it is a fraction of all steps."


@dataclass(frozen=True, kw_only=True)
class OutputSettings:
    eval_strategy: Literal["steps", "epoch", "no"] = option(
        "steps",
        "When to evaluate: every eval_steps (steps), after each epoch as well (epoch), or only at the end of the run "
        "(no).",
        group="evaluation",
        aliases=("evaluation_strategy",),
    )
    eval_steps: int | float | None = option(
        None,
        f"Number of steps between evaluations. {_OR_FRACTION} A run always ends with an evaluation.",
        group="evaluation",
        above=0,
    )
    eval_on_start: bool = option(
        False, "Also evaluate before the first step. That model is never picked as the best.", group="evaluation"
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
    logging_steps: int | float = option(
        DEFAULT_LOGGING_STEPS,
        f"Number of steps between log lines, and between the points sent to experiment trackers. {_OR_FRACTION}",
        group="output and checkpoints",
        above=0,
    )
    report_to: tuple[Literal["none", "all", "tensorboard", "wandb", "mlflow"], ...] = option(
        (),
        "The experiment trackers to log metrics to; all means those that are installed. Default: none.",
        group="output and checkpoints",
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
    save_steps: int | float = option(
        500,
        f"Number of steps between checkpoints; the last step is saved too. {_OR_FRACTION} 0 turns this off.",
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
