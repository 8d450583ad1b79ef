"""The flags of the question answering job."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from engines.errors import UsageError
from engines.options import check_options, option
from finetune.inputs.qa.options import QaDataOptions
from finetune.jobs.classifier_flags import evaluate_each_epoch
from finetune.jobs.flags import COMMON_TRAINING_FLAGS, TextJobFlags
from finetune.jobs.samples import sample_files
from finetune.jobs.saved_predictions import split_to_predict
from finetune.modeling.options import ModelOptions

SAMPLE_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
DEFAULT_MAX_ANSWER_LENGTH = 30

_GROUP = "answers"


@dataclass(frozen=True, kw_only=True)
class AnswerOptions:
    """How an answer is chosen. None of this changes what is trained."""

    max_answer_length: int | None = option(
        None,
        f"The most tokens in a predicted answer. Default: as in training, or {DEFAULT_MAX_ANSWER_LENGTH}.",
        group=_GROUP,
        at_least=1,
    )
    version_2_with_negative: bool | None = option(
        None,
        "Let the model leave a question unanswered. Default: if the data has unanswerable questions, or did in "
        "training, or a threshold is given.",
        group=_GROUP,
    )
    null_score_diff_threshold: float | None = option(
        None,
        "Give no answer if that outscores the best answer by more than this. Default: as in training, or 0.",
        group=_GROUP,
    )

    def __post_init__(self) -> None:
        check_options(self)
        # run_qa.py's own default is 0.
        if self.version_2_with_negative is False and self.null_score_diff_threshold:
            raise UsageError(
                "--null_score_diff_threshold has no effect with --version_2_with_negative false. Leave one out."
            )


@dataclass(frozen=True, kw_only=True)
class QaJob(TextJobFlags):
    """Fine-tune a model to find a question's answer in a text. With no model and no data named, do the sample run."""

    examples = """
        finetune qa --model_name_or_path google-bert/bert-base-uncased \\
            --train_file train-v1.1.json --validation_file dev-v1.1.json
        deepspeed --module finetune.qa --deepspeed zero2 \\
            --model_name_or_path answerdotai/ModernBERT-large --dataset_name rajpurkar/squad_v2
    """
    common_flags: ClassVar[tuple[str, ...]] = (
        *("model_name_or_path", "train_file", "validation_file", "max_length", "doc_stride", "max_answer_length"),
        *COMMON_TRAINING_FLAGS,
    )
    sample_task = "to answer questions on a repair shop's notes, from a small model-written data set"

    model: ModelOptions
    data: QaDataOptions
    answers: AnswerOptions
    do_train: bool = option(
        True, "If false, only evaluate the model on the validation and test data.", group="evaluation"
    )
    do_predict: bool = option(
        False,
        "Write the test set's answers to predict_predictions.json. With --dataset_name, that is its `test` split.",
        group="evaluation",
    )
    n_best_size: int = option(
        20, "How many answers the n-best files list for each question.", group=_GROUP, at_least=1, at_most=1000
    )

    def __post_init__(self) -> None:
        check_options(self)

    @classmethod
    def defaults(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        return {"learning_rate": 3e-5} | evaluate_each_epoch(values) | split_to_predict(values)

    @classmethod
    def sample_defaults(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        return {
            "model_name_or_path": SAMPLE_MODEL,
            **sample_files("qa_{split}.json", values),
            "learning_rate": 2e-3 if values.get("use_peft") else 3e-4,
            "global_batch_size": 8,
        }
