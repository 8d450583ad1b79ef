"""Fine-tune an encoder-decoder: `deepspeed finetune/seq2seq.py --deepspeed ds_configs/zero2.json`."""

import sys
from collections.abc import Sequence

from finetune.commands.export.uploading import pushed_to_hub
from finetune.console.exits import run
from finetune.jobs.recorded_run import parsed_job, with_base_fallback
from finetune.jobs.samples import announce_if_sample
from finetune.jobs.seq2seq.flags import Seq2SeqJob


def main(argv: Sequence[str]) -> None:
    with parsed_job(Seq2SeqJob, argv, "finetune seq2seq") as job, pushed_to_hub(job):
        if job.do_train:
            fine_tune(with_base_fallback(job))
        else:
            evaluate(job)


def fine_tune(job: Seq2SeqJob) -> None:
    # These take seconds to import, which `--help` and a mistyped flag should not wait for.
    from engines.distributed import world
    from engines.trainer.fit import fit
    from engines.trainer.task import Task
    from finetune.console.summary import print_summary
    from finetune.jobs import completions
    from finetune.jobs.seq2seq import setup

    announce_if_sample(job)
    config, tokenizer = setup.load(job)
    objective = setup.objective_for(job, config, tokenizer)
    examples = setup.examples_for(job, config, tokenizer)  # Bad data fails here, before any weights load.
    job = job.recording(max_length=examples.max_length, max_target_length=setup.max_lengths(job, config).target)
    task = Task(
        setup.model_for(job, config, tokenizer),
        objective,
        examples.train,
        eval_data=examples.validation,
        test_data=examples.test,
        tokenizer=tokenizer,
    )
    result = fit(task, job.training, world.launched(job.training.ddp_timeout))
    setup.save_generated(job, objective, examples.test, result.output_dir)
    samples = completions.add_to_report(
        job.model, result, tokenizer, examples, count=job.sample_answers, split=setup.source_and_target
    )
    print_summary(result)
    if job.is_sample and samples:
        completions.print_before_and_after(job.model, samples[0], tokenizer)


def evaluate(job: Seq2SeqJob) -> None:
    from finetune.jobs.evaluate_only import evaluate_only
    from finetune.jobs.seq2seq import setup

    config, tokenizer = setup.load(job)
    objective = setup.objective_for(job, config, tokenizer)
    validation, test = setup.evaluation_sets_for(job, config, tokenizer)
    _, folder = evaluate_only(job, setup.source_for(job, config, tokenizer), lambda _: objective, validation, test)
    setup.save_generated(job, objective, test, folder)


if __name__ == "__main__":
    sys.exit(run(main, sys.argv[1:]))
