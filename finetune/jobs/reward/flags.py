"""The flags of the reward modelling job."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from engines.options import check_options, option
from finetune.flags.trl import TRL
from finetune.inputs.pairs.options import PairDataOptions
from finetune.jobs.classifier_flags import evaluate_each_epoch
from finetune.jobs.flags import COMMON_TRAINING_FLAGS, TextJobFlags
from finetune.jobs.samples import sample_path
from finetune.modeling.options import ModelOptions
from finetune.modeling.rope_options import RopeOptions

SAMPLE_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


@dataclass(frozen=True, kw_only=True)
class RewardJob(TextJobFlags):
    """Train a reward model on preference pairs. With no model and no data named, do the sample run."""

    examples = """
        finetune reward --model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct \\
            --train_file pairs.jsonl --output_dir runs/reward
        deepspeed --module finetune.reward --deepspeed zero2 --use_peft \\
            --model_name_or_path Qwen/Qwen3-8B --train_file pairs.jsonl
    """
    common_flags: ClassVar[tuple[str, ...]] = (
        *("model_name_or_path", "train_file", "validation_file", "max_length", "use_peft"),
        *("center_rewards_coefficient", *COMMON_TRAINING_FLAGS),
    )
    foreign_flags = TRL
    sample_task = "to score answers from a small model-written set of preference pairs"

    model: ModelOptions
    rope: RopeOptions
    data: PairDataOptions
    center_rewards_coefficient: float | None = option(
        None,
        "The weight of a penalty on (chosen reward + rejected reward)², which centres the rewards on zero. Try 0.01.",
        group="loss",
        at_least=0,
    )
    disable_dropout: bool = option(True, "Turn off the model's dropout while it trains.", group="loss")
    do_train: bool = option(
        True, "If false, only evaluate the model on the validation and test data.", group="evaluation"
    )

    def __post_init__(self) -> None:
        check_options(self)

    @classmethod
    def defaults(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        return {"learning_rate": 1e-4} | evaluate_each_epoch(values)

    @classmethod
    def sample_defaults(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        return {
            "model_name_or_path": SAMPLE_MODEL,
            "train_file": (str(sample_path("dpo_train.jsonl")),),
            "validation_file": (str(sample_path("dpo_validation.jsonl")),),
            "global_batch_size": 8,
        }
