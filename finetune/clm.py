"""Fine-tune a causal language model: `deepspeed finetune/clm.py --deepspeed ds_configs/zero2.json`."""

import sys
from collections.abc import Sequence

from finetune.console.exits import run
from finetune.jobs.clm.flags import ClmJob, parse_clm_job
from finetune.jobs.recorded_run import completed_from_record


def main(argv: Sequence[str]) -> None:
    with completed_from_record(ClmJob, argv, "finetune clm") as words:
        job = parse_clm_job(words, "finetune clm")
        (fine_tune if job.do_train else score)(job)


def fine_tune(job: ClmJob) -> None:
    # These take seconds to import, which `--help` and a mistyped flag should not cost.
    from engines import train_clm_dist, train_clm_ds
    from finetune.console import summary
    from finetune.inputs.clm.examples import load_clm_examples
    from finetune.jobs.clm import samples
    from finetune.jobs.stand_in import with_model_at_hand
    from finetune.modeling.adapters import with_adapters
    from finetune.modeling.causal_lm import causal_lm_source
    from finetune.modeling.loading import load_config, load_tokenizer, position_limit
    from finetune.modeling.special_tokens import unlearned_tokens

    job = with_model_at_hand(job)
    if job.is_sample:
        samples.announce(job)
    config, tokenizer = load_config(job.model), load_tokenizer(job.model)
    examples = load_clm_examples(
        job.data, tokenizer, model_limit=position_limit(config), cache_dir=job.model.cache_dir, seed=job.training.seed
    )
    unlearned, doubtful = (
        unlearned_tokens(job.model, config, tokenizer, examples) if job.adapters.use_peft else ((), ())
    )
    source = causal_lm_source(job.model, config, tokenizer, examples.stop_token_ids)
    model = with_adapters(source, job.adapters, token_ids=unlearned, token_ids_if_blank=doubtful)
    engine = train_clm_ds if job.training.deepspeed else train_clm_dist
    result = engine(
        model, examples.train, job.training, eval_data=examples.validation, test_data=examples.test, tokenizer=tokenizer
    )
    completions = samples.add_to_report(job, result, tokenizer, examples)
    summary.summarise(result)
    if job.is_sample and completions:
        samples.show_change(job, completions[0], tokenizer)


def score(job: ClmJob) -> None:
    from engines.objectives.causal_lm.objective import CausalLM
    from finetune.inputs.clm.examples import load_scored_sets
    from finetune.jobs.evaluate_only import score_alone
    from finetune.modeling.causal_lm import causal_lm_source
    from finetune.modeling.loading import load_config, load_tokenizer, position_limit

    config, tokenizer = load_config(job.model), load_tokenizer(job.model)
    validation, test = load_scored_sets(
        job.data, tokenizer, model_limit=position_limit(config), cache_dir=job.model.cache_dir, seed=job.training.seed
    )
    score_alone(job, causal_lm_source(job.model, config, tokenizer, ()), lambda _: CausalLM(), validation, test)


if __name__ == "__main__":
    sys.exit(run(main, sys.argv[1:]))
