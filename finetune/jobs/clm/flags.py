"""The flags of the causal-LM job."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

from engines.objectives.generation.options import GenerationOptions
from engines.options import check_options, option
from finetune.flags.parsing import ParsedFlags
from finetune.inputs.clm.options import ClmDataOptions
from finetune.jobs.flags import COMMON_TRAINING_FLAGS, TextJobFlags
from finetune.jobs.samples import sample_path
from finetune.modeling.options import ModelOptions
from finetune.modeling.rope_options import RopeOptions

SAMPLE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True, kw_only=True)
class ClmJob(TextJobFlags):
    """Fine-tune a causal language model. With no model and no data named, do the sample run."""

    examples = """
        finetune clm --model_name_or_path HuggingFaceTB/SmolLM2-135M \\
            --train_file chats.jsonl --output_dir runs/chat
        deepspeed --module finetune.clm --deepspeed zero2 --use_peft \\
            --model_name_or_path Qwen/Qwen3-8B --train_file chats.jsonl
    """
    common_flags: ClassVar[tuple[str, ...]] = (
        *("model_name_or_path", "train_file", "validation_file", "max_length", "use_peft", "gradient_checkpointing"),
        *COMMON_TRAINING_FLAGS,
    )
    sample_task = "a help desk's style from a small model-written data set"

    model: ModelOptions
    rope: RopeOptions
    data: ClmDataOptions
    generation: GenerationOptions
    do_train: bool = option(
        True, "If false, only evaluate the model on the validation and test data.", group="evaluation"
    )
    sample_answers: int = option(
        3, "How many prompts the final model completes for the report.", group="evaluation", at_least=0
    )
    expects_blocks: bool = field(default=False, compare=False)
    """Whether the command seems to be written for run_clm.py, which joins documents, and has no `--group_texts`."""

    def __post_init__(self) -> None:
        check_options(self)

    @classmethod
    def from_flags(cls, flags: ParsedFlags) -> Self:
        given = flags.values
        is_for_run_clm = flags.has_alias("max_length", "block_size") if "max_length" in given else "do_train" in given
        return replace(super().from_flags(flags), expects_blocks=is_for_run_clm and "group_texts" not in given)

    @classmethod
    def sample_defaults(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        return {
            "model_name_or_path": SAMPLE_MODEL,
            "train_file": (str(sample_path("clm_train.jsonl")),),
            "validation_file": (str(sample_path("clm_validation.jsonl")),),
            "learning_rate": 2e-4,
            "global_batch_size": 8,
        }
