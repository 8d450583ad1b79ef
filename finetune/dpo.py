"""Tune a causal language model on preferences: `deepspeed finetune/dpo.py --deepspeed ds_configs/zero2.json`."""

import sys
from collections.abc import Sequence

from finetune.commands.export.uploading import pushed_to_hub
from finetune.console.exits import run
from finetune.jobs.dpo.flags import DpoJob
from finetune.jobs.recorded_run import parsed_job, with_base_fallback
from finetune.jobs.samples import announce_if_sample


def main(argv: Sequence[str]) -> None:
    with parsed_job(DpoJob, argv, "finetune dpo") as job, pushed_to_hub(job):
        fine_tune(with_base_fallback(job))


def fine_tune(job: DpoJob) -> None:
    # These take seconds to import, which `--help` and a mistyped flag should not wait for.
    from engines.api import preference_task
    from engines.distributed import world
    from engines.trainer.fit import fit
    from finetune.console.summary import print_summary
    from finetune.jobs import completions
    from finetune.jobs.clm.setup import model_for
    from finetune.jobs.dpo import setup
    from finetune.jobs.dpo.reference import reference_for
    from finetune.modeling.rope import load_extended

    announce_if_sample(job)
    config, tokenizer = load_extended(job.model, job.rope, job.data.max_length)
    examples = setup.examples_for(job, config, tokenizer)  # Bad data fails here, before any weights load.
    job = job.recording(max_length=examples.max_length)
    task = preference_task(
        model_for(job, config, tokenizer, examples),
        examples.train,
        job.preference,
        reference_for(job, config, tokenizer, examples.max_length),
        eval_data=examples.validation,
        test_data=examples.test,
        tokenizer=tokenizer,
    )
    result = fit(task, job.training, world.launched(job.training.ddp_timeout))
    completions.add_to_report(
        job.model, result, tokenizer, examples, count=job.sample_answers, split=setup.prompt_and_good_answer
    )
    print_summary(result)


if __name__ == "__main__":
    sys.exit(run(main, sys.argv[1:]))
