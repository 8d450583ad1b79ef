"""The causal-LM job's data and model, from its flags."""

import logging
from typing import Any

from engines.data.parts import Parts
from engines.models.source import ModelSource
from engines.objectives.causal_lm.objective import CausalLM
from engines.objectives.generation.evaluation import Generation
from finetune.inputs.clm.examples import ClmDataset, ClmExamples, load_clm_examples, load_scored_sets
from finetune.inputs.clm.streams import load_clm_streams
from finetune.inputs.mixing import by_source
from finetune.inputs.tokenising.splits import Examples, TableDataset
from finetune.jobs.clm.flags import ClmJob
from finetune.jobs.clm.samples import prompt_and_last_answer
from finetune.jobs.flags import JobFlags
from finetune.modeling.adapters import with_adapters
from finetune.modeling.causal_lm import causal_lm_source, check_causal_lm, is_causal_lm
from finetune.modeling.classifier import TrainedHead
from finetune.modeling.rope import length_limit
from finetune.modeling.special_tokens import unlearned_tokens

logger = logging.getLogger(__name__)


def handles(name: str, config: Any) -> bool:
    return config is not None and is_causal_lm(config) and TrainedHead.of(config) is None


def objective_for(job: ClmJob, tokenizer: Any) -> CausalLM:
    objective = CausalLM()
    objective.generation = Generation.of(
        job.generation, job.training, tokenizer, split=prompt_and_last_answer, metrics=("exact_match", "rouge")
    )
    return objective


def examples_for(job: ClmJob, config: Any, tokenizer: Any) -> ClmExamples:
    check_causal_lm(job.model, config)
    load = load_clm_streams if job.data.streaming else load_clm_examples
    limit = length_limit(config, job.data.max_length)
    examples = load(job.data, tokenizer, model_limit=limit, cache_dir=job.model.cache_dir, seed=job.training.seed)
    if job.expects_blocks:
        for name, dataset in by_source(examples.train).items():
            _warn_of_short_documents(name, dataset, examples.max_length)
    return examples


def evaluation_sets_for(job: ClmJob, config: Any, tokenizer: Any) -> tuple[ClmDataset | Parts | None, ...]:
    """Return the validation and test sets of a run that does not train."""
    check_causal_lm(job.model, config)
    limit = length_limit(config, job.data.max_length)
    return load_scored_sets(
        job.data, tokenizer, model_limit=limit, cache_dir=job.model.cache_dir, seed=job.training.seed
    )


def model_for(job: JobFlags, config: Any, tokenizer: Any, examples: Examples[TableDataset]) -> ModelSource:
    """Return the model to train. Adapters also train the embeddings of the special tokens that it has not learned."""
    unlearned: set[int] = set()
    maybe_unlearned: set[int] = set()
    if job.adapters.use_peft:
        unlearned, maybe_unlearned = unlearned_tokens(job.model, config, tokenizer, examples)
    source = causal_lm_source(job.model, config, tokenizer, examples.stop_token_ids)
    return with_adapters(source, job.adapters, token_ids=unlearned, token_ids_if_blank=maybe_unlearned)


def _warn_of_short_documents(source: str, dataset: ClmDataset, max_length: int) -> None:
    """Warn if plain text has under half the tokens in an example that `--group_texts` would give it."""
    mean, block = dataset.total_tokens / len(dataset), min(max_length, dataset.total_tokens)
    if dataset.table.notes["is_plain_text"] and 2 * mean < block:
        logger.warning(
            "%sEach document is an example here, with %s tokens on average, but run_clm.py joins them. A step has only "
            "%s of the tokens that blocks of %s would give it. To join them, pass --group_texts; with "
            "--attend_across_documents too, they see each other as they do in that script.",
            *(source and f"{source}: ", f"{mean:,.0f}", f"{100 * mean / block:.2g}%", f"{block:,}"),
        )
