"""`finetune inspect reward` and `finetune prepare reward`: the job's examples, without training."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from engines.options import option
from finetune.jobs.reward.flags import RewardJob

if TYPE_CHECKING:
    from finetune.inputs.pairs.examples import PairExamples


@dataclass(frozen=True, kw_only=True)
class RewardInspection(RewardJob):
    """Show the examples that the job would train on. No weights are loaded."""

    examples = "finetune inspect reward --model_name_or_path Qwen/Qwen3-8B --train_file pairs.jsonl"
    common_flags = ("model_name_or_path", "train_file", "max_length", "chat_template", "show", "json")

    json: bool = option(False, "Print the token ids as JSON, one line per example.", group="inspect")
    show: int = option(3, "How many examples to show.", group="inspect", at_least=0)


def main(argv: Sequence[str]) -> None:
    job = RewardInspection.parse(argv, "finetune inspect reward")
    tokenizer, examples = _load(job)
    from finetune.jobs.pair_inspection import print_inspection

    print_inspection(examples, tokenizer, job.training, show=job.show, as_json=job.json)


def prepare(argv: Sequence[str]) -> None:
    _, examples = _load(RewardJob.parse(argv, "finetune prepare reward"))
    from finetune.jobs.pair_inspection import print_prepared

    print_prepared(examples)


def _load(job: RewardJob) -> tuple[Any, "PairExamples"]:
    # These take seconds to import, which `--help` and a mistyped flag should not wait for.
    from finetune.jobs.reward.setup import examples_for
    from finetune.modeling.rope import load_extended

    config, tokenizer = load_extended(job.model, job.rope, job.data.max_length)
    return tokenizer, examples_for(job, config, tokenizer)
