"""The flags of the masked-LM job."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from engines.options import check_options, option
from finetune.inputs.mlm.options import MaskingOptions, MlmDataOptions
from finetune.jobs.flags import COMMON_TRAINING_FLAGS, TextJobFlags
from finetune.jobs.samples import sample_files
from finetune.jobs.target_options import GROUP, TargetOptions
from finetune.modeling.options import ModelOptions

SAMPLE_MODEL = "distilbert/distilbert-base-uncased"


@dataclass(frozen=True, kw_only=True)
class MlmJob(TextJobFlags):
    """Train an encoder further as a masked language model. With no model and no data named, do the sample run."""

    examples = """
        finetune mlm --model_name_or_path google-bert/bert-base-uncased \\
            --train_file corpus.txt --validation_split_percentage 5 --output_dir runs/adapted
        deepspeed --module finetune.mlm --deepspeed zero2 --whole_word_mask \\
            --model_name_or_path answerdotai/ModernBERT-large --train_file notes.jsonl
    """
    common_flags: ClassVar[tuple[str, ...]] = (
        *("model_name_or_path", "train_file", "validation_file", "max_length", "line_by_line", "mlm_probability"),
        *COMMON_TRAINING_FLAGS,
    )
    sample_task = "the words of a bicycle workshop from a small model-written data set"

    model: ModelOptions
    data: MlmDataOptions
    masking: MaskingOptions
    target: TargetOptions
    do_train: bool = option(True, "If false, only evaluate the model on the validation and test data.", group=GROUP)

    def __post_init__(self) -> None:
        check_options(self)

    @classmethod
    def sample_defaults(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        return {
            "model_name_or_path": SAMPLE_MODEL,
            **sample_files("mlm_{split}.txt", values),
            "line_by_line": True,
            "learning_rate": 1e-3 if values.get("use_peft") else 5e-5,
            "global_batch_size": 16,
        }
