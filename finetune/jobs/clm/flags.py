"""The flags of the causal-LM job."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from engines.errors import UsageError
from engines.options import check_options, option
from engines.settings import Settings
from finetune.flags import parsing
from finetune.inputs.clm.options import ClmDataOptions
from finetune.jobs.samples import sample_path
from finetune.modeling.options import AdapterOptions, ModelOptions

SAMPLE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True, kw_only=True)
class ClmJob:
    """Fine-tune a causal language model. With no model and no data named, do the sample run."""

    model: ModelOptions
    adapters: AdapterOptions
    data: ClmDataOptions
    training: Settings
    do_train: bool = option(True, "If false, only score the model on the validation and test data.", group="evaluation")
    sample_answers: int = option(
        3, "How many prompts the final model answers for the report.", group="evaluation", at_least=0
    )
    is_sample: bool = False

    def __post_init__(self) -> None:
        check_options(self)


def parse_clm_job(argv: Sequence[str], prog: str) -> ClmJob:
    given = parsing.given(ClmJob, argv, prog=prog).values
    scored = () if given.get("do_train", True) else ("validation_file", "test_file")
    has_model, has_data = "model_name_or_path" in given, bool(given.keys() & {"train_file", "dataset_name", *scored})
    if has_model and not has_data:
        raise UsageError("a model is named, but no data to train it on. Pass --train_file or --dataset_name.")
    if has_data and not has_model:
        raise UsageError("data is named, but no model. Pass --model_name_or_path.")
    if has_model:
        return parsing.parse(ClmJob, argv, prog=prog)
    if stray := sorted(given.keys() & {"validation_file", "test_file"}):
        raise UsageError(f"--{stray[0]} is named, but no model or training data. Pass both.")
    sample = {
        "model_name_or_path": SAMPLE_MODEL,
        "train_file": (str(sample_path("clm_train.jsonl")),),
        "validation_file": (str(sample_path("clm_validation.jsonl")),),
        "learning_rate": 2e-4,
    }
    if not given.keys() & {"per_device_train_batch_size", "gradient_accumulation_steps"}:
        sample["global_batch_size"] = 8
    return dataclasses.replace(parsing.parse(ClmJob, argv, prog=prog, defaults=sample), is_sample=True)
