"""The reward modelling job's data, model and objective, from its flags."""

from dataclasses import replace
from typing import Any

from engines.data.parts import Parts
from engines.models.rope_config import is_dynamic, position_limit
from engines.models.source import ModelSource
from engines.objectives.reward import Reward
from finetune.inputs.classify.examples import model_length_limit
from finetune.inputs.pairs.dataset import PairDataset
from finetune.inputs.pairs.examples import PairExamples, load_pair_examples, load_scored_pairs
from finetune.jobs.reward.flags import RewardJob
from finetune.modeling.adapters import added_token_ids, with_adapters
from finetune.modeling.reward_model import check_has_one_output, reward_source, trained_max_length
from finetune.modeling.task_heads import SEQUENCE_CLASSIFICATION


def handles(name: str, config: Any) -> bool:
    return config is not None and trained_max_length(config) is not None


def length_limit(config: Any, tokenizer: Any, max_length: int | None) -> int | None:
    """With dynamic RoPE scaling, a `max_length` that is given may exceed the config's positions."""
    return position_limit(config) if max_length and is_dynamic(config) else model_length_limit(config, tokenizer)


def examples_for(job: RewardJob, config: Any, tokenizer: Any) -> PairExamples:
    SEQUENCE_CLASSIFICATION.check_architecture(job.model, config)
    limit, cache_dir = length_limit(config, tokenizer, job.data.max_length), job.model.cache_dir
    return load_pair_examples(
        job.data, tokenizer, form="texts", model_limit=limit, cache_dir=cache_dir, seed=job.training.seed
    )


def evaluation_sets_for(job: RewardJob, config: Any, tokenizer: Any) -> tuple[PairDataset | Parts | None, ...]:
    """Return the validation and test sets of a run that does not train. By default they are read as in training."""
    check_has_one_output(job.model, config)
    options = replace(job.data, max_length=job.data.max_length or trained_max_length(config))
    limit = length_limit(config, tokenizer, options.max_length)
    return load_scored_pairs(
        options, tokenizer, model_limit=limit, cache_dir=job.model.cache_dir, seed=job.training.seed
    )


def model_for(job: RewardJob, config: Any, tokenizer: Any, examples: PairExamples) -> ModelSource:
    source = reward_source(job.model, config, tokenizer, examples.max_length)
    return with_adapters(source, job.adapters, token_ids=added_token_ids(job.model, tokenizer))


def objective_for(job: RewardJob) -> Reward:
    return Reward(center_rewards_coefficient=job.center_rewards_coefficient, disable_dropout=job.disable_dropout)
