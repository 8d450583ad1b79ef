"""Fine-tune a causal language model: `deepspeed finetune/clm.py --deepspeed ds_configs/zero2.json`."""

import sys
from collections.abc import Sequence

from finetune.commands.export.uploading import pushed_to_hub
from finetune.console.exits import run
from finetune.jobs.clm.flags import ClmJob
from finetune.jobs.recorded_run import parsed_job, with_base_fallback
from finetune.jobs.samples import announce_if_sample


def main(argv: Sequence[str]) -> None:
    with parsed_job(ClmJob, argv, "finetune clm") as job, pushed_to_hub(job):
        if job.do_train:
            fine_tune(with_base_fallback(job))
        else:
            evaluate(job)


def fine_tune(job: ClmJob) -> None:
    # These take seconds to import, which `--help` and a mistyped flag should not wait for.
    from engines.distributed import world
    from engines.trainer.fit import fit
    from engines.trainer.task import Task
    from finetune.console.summary import print_summary
    from finetune.inputs.clm.streams import training_data
    from finetune.jobs import completions
    from finetune.jobs.clm import setup
    from finetune.jobs.clm.samples import prompt_and_completion
    from finetune.modeling.rope import load_extended

    announce_if_sample(job)
    config, tokenizer = load_extended(job.model, job.rope, job.data.max_length)
    objective = setup.objective_for(job, tokenizer)
    examples = setup.examples_for(job, config, tokenizer)  # Bad data fails here, before any weights load.
    job = job.recording(max_length=examples.max_length)
    model = setup.model_for(job, config, tokenizer, examples)
    with training_data(examples) as data:
        task = Task(model, objective, data, examples.validation, examples.test, tokenizer=tokenizer)
        result = fit(task, job.training, world.launched(job.training.ddp_timeout))
    samples = completions.add_to_report(
        job.model, result, tokenizer, examples, count=job.sample_answers, split=prompt_and_completion
    )
    print_summary(result)
    if job.is_sample and samples:
        completions.print_before_and_after(job.model, samples[0], tokenizer)


def evaluate(job: ClmJob) -> None:
    from finetune.inputs.tokenising.splits import stop_token_ids
    from finetune.jobs.clm import setup
    from finetune.jobs.evaluate_only import evaluate_only
    from finetune.modeling.causal_lm import causal_lm_source
    from finetune.modeling.rope import load_extended

    config, tokenizer = load_extended(job.model, job.rope, job.data.max_length)
    objective = setup.objective_for(job, tokenizer)
    validation, test = setup.evaluation_sets_for(job, config, tokenizer)
    model = causal_lm_source(job.model, config, tokenizer, stop_token_ids(validation, test))
    evaluate_only(job, model, lambda _: objective, validation, test)


if __name__ == "__main__":
    sys.exit(run(main, sys.argv[1:]))
