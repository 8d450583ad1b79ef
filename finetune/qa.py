"""Fine-tune a model for extractive question answering: `deepspeed finetune/qa.py --deepspeed zero2`."""

import sys
from collections.abc import Sequence

from finetune.console.exits import run
from finetune.jobs.qa.flags import QaJob
from finetune.jobs.recorded_run import parsed_job, with_base_fallback
from finetune.jobs.samples import announce_if_sample


def main(argv: Sequence[str]) -> None:
    with parsed_job(QaJob, argv, "finetune qa") as job:
        if job.do_train:
            fine_tune(with_base_fallback(job))
        else:
            evaluate(job)


def fine_tune(job: QaJob) -> None:
    # These take seconds to import, which `--help` and a mistyped flag should not wait for.
    from engines.distributed import world
    from engines.trainer.fit import fit
    from engines.trainer.task import Task
    from finetune.console.summary import print_summary
    from finetune.jobs.qa import setup
    from finetune.modeling.loading import load_config, load_tokenizer

    announce_if_sample(job)
    config, tokenizer = load_config(job.model), load_tokenizer(job.model)
    examples = setup.examples_for(job, config, tokenizer)  # Bad data fails here, before any weights load.
    rule = setup.answer_rule(job.answers, config, *examples.by_split().values())
    task = Task(
        setup.model_for(job, config, tokenizer, rule),
        rule.objective(),
        examples.train,
        eval_data=examples.validation,
        test_data=examples.test,
        tokenizer=tokenizer,
    )
    print_summary(fit(task, job.training, world.launched(job.training.ddp_timeout)))


def evaluate(job: QaJob) -> None:
    from finetune.jobs.evaluate_only import evaluate_only
    from finetune.jobs.qa import setup
    from finetune.modeling.loading import load_config, load_tokenizer
    from finetune.modeling.task_heads import QUESTION_ANSWERING

    config, tokenizer = load_config(job.model), load_tokenizer(job.model)
    validation, test = setup.evaluation_sets_for(job, config, tokenizer)
    rule = setup.answer_rule(job.answers, config, validation, test)
    model = QUESTION_ANSWERING.source(job.model, config, tokenizer)
    evaluate_only(job, model, lambda _: rule.objective(), validation, test)


if __name__ == "__main__":
    sys.exit(run(main, sys.argv[1:]))
