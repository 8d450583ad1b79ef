"""The preference tuning job's data and model, from its flags."""

import logging
from collections.abc import Mapping
from typing import Any

from engines.objectives.preference.options import PreferenceOptions
from finetune.inputs.mixing import count_per_epoch
from finetune.inputs.pairs.dataset import PairDataset
from finetune.inputs.pairs.examples import PairExamples, load_pair_examples
from finetune.jobs.clm import setup as clm
from finetune.jobs.dpo.flags import DpoJob
from finetune.modeling.causal_lm import check_causal_lm
from finetune.modeling.rope import length_limit

logger = logging.getLogger(__name__)

# KTO's authors advise that the good rows weigh from 1 to 4/3 times as much as the bad ones (Ethayarajh et al., 2024).
_MOST_GOOD_TO_BAD = 4 / 3


def handles(name: str, config: Any) -> bool:
    return clm.handles(name, config)


def examples_for(job: DpoJob, config: Any, tokenizer: Any) -> PairExamples:
    check_causal_lm(job.model, config)
    examples = load_pair_examples(
        job.data,
        tokenizer,
        form="unpaired" if job.preference.is_unpaired else "pairs",
        model_limit=length_limit(config, job.data.max_length),
        cache_dir=job.model.cache_dir,
        seed=job.training.seed,
    )
    if job.preference.is_unpaired:
        good = round(count_per_epoch(examples.train, PairDataset.count_desirable))
        warn_if_unbalanced(good, len(examples.train) - good, job.preference)
    return examples


def warn_if_unbalanced(good: int, bad: int, options: PreferenceOptions) -> None:
    """As in TRL, equal counts get no warning, whatever their weights."""
    if not (good and bad):
        kind = "good" if good else "bad"
        logger.warning(
            "All %s training rows are labelled %s, and KTO is meant for both kinds.", f"{good + bad:,}", kind
        )
        return
    least = options.undesirable_weight * bad / good
    most = least * _MOST_GOOD_TO_BAD
    if good != bad and not round(least, 2) <= options.desirable_weight <= round(most, 2):
        logger.warning(
            "The training data has %s good and %s bad rows, and their weights do not balance them. KTO's authors "
            "advise a --desirable_weight from %.2f to %.2f for that, and it is %g.",
            f"{good:,}",
            f"{bad:,}",
            least,
            most,
            options.desirable_weight,
        )


def prompt_and_good_answer(example: Mapping[str, Any]) -> tuple[list[int], list[int]] | None:
    """For the report's sample completions. A bad example has no answer to show, and an empty prompt no completion."""
    if not example.get("label", True) or not len(example["prompt_ids"]):
        return None
    answer = example["chosen_ids"] if "chosen_ids" in example else example["completion_ids"]
    return example["prompt_ids"].tolist(), answer.tolist()
