"""The flags of the sequence-to-sequence job."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from engines.objectives.generation.options import GenerationOptions
from engines.options import check_options, option
from finetune.flags.hf_trainer import TRAINER
from finetune.inputs.seq2seq.options import Seq2SeqDataOptions
from finetune.jobs.flags import COMMON_TRAINING_FLAGS, TextJobFlags
from finetune.jobs.samples import sample_files
from finetune.jobs.saved_predictions import split_to_predict
from finetune.modeling.options import ModelOptions

SAMPLE_MODEL = "google/flan-t5-small"

_SEQ2SEQ_TRAINER = replace(
    TRAINER,
    not_needed=TRAINER.not_needed | {"sortish_sampler"},
    renamed={**TRAINER.renamed, "val_max_target_length": "generation_max_length"},
    no_equivalent={
        **TRAINER.no_equivalent,
        "ignore_pad_token_for_loss": ("true", "padding is never trained"),
        "resize_position_embeddings": ("false", "a model keeps its positions, which --max_source_length must fit"),
        "generation_config": ("", "generation follows the generation_config.json in the model's folder"),
    },
    other_defaults={name: flag for name, flag in TRAINER.other_defaults.items() if name != "learning_rate"},
)


@dataclass(frozen=True, kw_only=True)
class Seq2SeqJob(TextJobFlags):
    """Fine-tune an encoder-decoder, such as T5 or BART. With no model and no data named, do the sample run."""

    examples = """
        finetune seq2seq --model_name_or_path google-t5/t5-small --source_prefix "summarize: " \\
            --train_file articles.jsonl --validation_split_percentage 5 --predict_with_generate
        deepspeed --module finetune.seq2seq --deepspeed zero2 --train_file pairs.jsonl \\
            --model_name_or_path facebook/mbart-large-50 --source_lang en_XX --target_lang de_DE
    """
    common_flags: ClassVar[tuple[str, ...]] = (
        *("model_name_or_path", "train_file", "validation_file", "source_prefix", "predict_with_generate", "use_peft"),
        *COMMON_TRAINING_FLAGS,
    )
    foreign_flags = _SEQ2SEQ_TRAINER
    sample_task = "to write the subject lines of support messages, from a small model-written data set"

    model: ModelOptions
    data: Seq2SeqDataOptions
    generation: GenerationOptions
    label_smoothing_factor: float = option(
        0.0,
        "Label smoothing: the share of a target token's probability that is spread over the vocabulary.",
        group="loss",
        aliases=("label_smoothing",),
        at_least=0,
        below=1,
    )
    forced_bos_token: str | None = option(
        None,
        "The token that generated text starts with. Default: a multilingual model's token for --target_lang.",
        group="evaluation",
    )
    do_train: bool = option(
        True, "If false, only evaluate the model on the validation and test data.", group="evaluation"
    )
    do_predict: bool = option(
        False, "Require a test set. With --dataset_name, that is its `test` split.", group="evaluation"
    )
    sample_answers: int = option(
        3, "For how many sources the final model writes a target in the report.", group="evaluation", at_least=0
    )

    def __post_init__(self) -> None:
        check_options(self)

    @classmethod
    def defaults(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        return {"learning_rate": 5e-5} | split_to_predict(values)

    @classmethod
    def sample_defaults(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        return {
            "model_name_or_path": SAMPLE_MODEL,
            **sample_files("seq2seq_{split}.jsonl", values),
            "source_prefix": "summarize: ",
            "learning_rate": 1e-3,
            "global_batch_size": 8,
        }
