"""Fine-tune a model for extractive question answering: `deepspeed finetune/qa.py --deepspeed zero2`."""

import sys
from collections.abc import Sequence

from finetune.commands.export.uploading import pushed_to_hub
from finetune.console.exits import run
from finetune.jobs.qa.flags import QaJob
from finetune.jobs.recorded_run import parsed_job, with_base_fallback
from finetune.jobs.samples import announce_if_sample


def main(argv: Sequence[str]) -> None:
    with parsed_job(QaJob, argv, "finetune qa") as job, pushed_to_hub(job):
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
    from finetune.jobs.qa.answer_files import save_answers
    from finetune.modeling.loading import load_config, load_tokenizer

    announce_if_sample(job)
    config, tokenizer = load_config(job.model), load_tokenizer(job.model)
    examples = setup.examples_for(job, config, tokenizer)  # Bad data fails here, before any weights load.
    job = job.recording(**setup.sizes_for(job, config, tokenizer)._asdict())
    rule = setup.answer_rule(job.answers, config, *examples.by_split().values())
    model, objective = setup.model_for(job, config, tokenizer, rule), rule.objective(job.n_best_size)
    task = Task(model, objective, examples.train, examples.validation, examples.test, tokenizer=tokenizer)
    result = fit(task, job.training, world.launched(job.training.ddp_timeout))
    print_summary(result)
    save_answers(job, objective, examples.validation, examples.test, result.output_dir)


def evaluate(job: QaJob) -> None:
    from finetune.jobs.evaluate_only import evaluate_only
    from finetune.jobs.qa import setup
    from finetune.jobs.qa.answer_files import save_answers
    from finetune.modeling.loading import load_config, load_tokenizer
    from finetune.modeling.task_heads import QUESTION_ANSWERING

    config, tokenizer = load_config(job.model), load_tokenizer(job.model)
    validation, test = setup.evaluation_sets_for(job, config, tokenizer)
    objective = setup.answer_rule(job.answers, config, validation, test).objective(job.n_best_size)
    model = QUESTION_ANSWERING.source(job.model, config, tokenizer)
    _, folder = evaluate_only(job, model, lambda _: objective, validation, test)
    save_answers(job, objective, validation, test, folder)


if __name__ == "__main__":
    sys.exit(run(main, sys.argv[1:]))
