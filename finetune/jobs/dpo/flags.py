"""The flags of the preference tuning job."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from engines.errors import UsageError
from engines.objectives.preference.options import PreferenceOptions
from engines.options import check_options, option
from finetune.flags.trl import TRL
from finetune.inputs.pairs.options import PairDataOptions
from finetune.jobs.clm.flags import SAMPLE_MODEL
from finetune.jobs.flags import COMMON_TRAINING_FLAGS, TextJobFlags
from finetune.jobs.samples import sample_path
from finetune.modeling.options import ModelOptions
from finetune.modeling.rope_options import RopeOptions


@dataclass(frozen=True, kw_only=True)
class DpoJob(TextJobFlags):
    """Tune a causal language model on preferences, with DPO, SimPO, ORPO, KTO or a related loss. With no model and no
    data named, do the sample run.
    """

    examples = """
        finetune dpo --model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct \\
            --train_file pairs.jsonl --output_dir runs/dpo
        deepspeed --module finetune.dpo --deepspeed zero2 --use_peft \\
            --model_name_or_path Qwen/Qwen3-8B --train_file pairs.jsonl
    """
    common_flags: ClassVar[tuple[str, ...]] = (
        *("model_name_or_path", "train_file", "validation_file", "loss_type", "beta", "use_peft"),
        *COMMON_TRAINING_FLAGS,
    )
    foreign_flags = TRL
    sample_task = "which answers are preferred from a small model-written data set"

    model: ModelOptions
    rope: RopeOptions
    data: PairDataOptions
    preference: PreferenceOptions
    ref_model_name_or_path: str | None = option(
        None,
        "The reference model: on the hub, in a folder, or an adapter's folder. Default: the model as it is before the "
        "first step.",
        group="model",
    )
    ref_model_revision: str | None = option(
        None, "The branch, tag or commit of a reference model on the hub.", group="model"
    )
    sample_answers: int = option(
        3, "How many prompts the final model completes for the report.", group="evaluation", at_least=0
    )

    def __post_init__(self) -> None:
        check_options(self)
        if self.ref_model_revision is not None and self.ref_model_name_or_path is None:
            raise UsageError("--ref_model_revision needs --ref_model_name_or_path.")
        if self.ref_model_name_or_path is not None and not self.preference.needs_reference:
            losses = " ".join(self.preference.loss_type)
            raise UsageError(f"--ref_model_name_or_path is set, but --loss_type {losses} uses none. Leave it out.")

    @classmethod
    def defaults(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        return {"learning_rate": 1e-6}

    @classmethod
    def sample_defaults(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        return {
            "model_name_or_path": SAMPLE_MODEL,
            "train_file": (str(sample_path("dpo_train.jsonl")),),
            "validation_file": (str(sample_path("dpo_validation.jsonl")),),
            "learning_rate": 2e-4 if values.get("use_peft") else 2e-5,
            "global_batch_size": 8,
            "num_train_epochs": 1.0,
        }
