"""Train a reward model: `deepspeed finetune/reward.py --deepspeed ds_configs/zero2.json`."""

import sys
from collections.abc import Sequence

from finetune.commands.export.uploading import pushed_to_hub
from finetune.console.exits import run
from finetune.jobs.recorded_run import parsed_job, with_base_fallback
from finetune.jobs.reward.flags import RewardJob
from finetune.jobs.samples import announce_if_sample


def main(argv: Sequence[str]) -> None:
    with parsed_job(RewardJob, argv, "finetune reward") as job, pushed_to_hub(job):
        if job.do_train:
            fine_tune(with_base_fallback(job))
        else:
            evaluate(job)


def fine_tune(job: RewardJob) -> None:
    # These take seconds to import, which `--help` and a mistyped flag should not wait for.
    from engines.distributed import world
    from engines.trainer.fit import fit
    from engines.trainer.task import Task
    from finetune.console.summary import print_summary
    from finetune.jobs.reward import setup
    from finetune.modeling.rope import load_extended

    announce_if_sample(job)
    config, tokenizer = load_extended(job.model, job.rope, job.data.max_length)
    examples = setup.examples_for(job, config, tokenizer)  # Bad data fails here, before any weights load.
    job = job.recording(max_length=examples.max_length)
    task = Task(
        setup.model_for(job, config, tokenizer, examples),
        setup.objective_for(job),
        examples.train,
        eval_data=examples.validation,
        test_data=examples.test,
        tokenizer=tokenizer,
    )
    print_summary(fit(task, job.training, world.launched(job.training.ddp_timeout)))


def evaluate(job: RewardJob) -> None:
    from finetune.jobs.evaluate_only import evaluate_only
    from finetune.jobs.reward import setup
    from finetune.modeling.rope import load_extended
    from finetune.modeling.task_heads import SEQUENCE_CLASSIFICATION

    config, tokenizer = load_extended(job.model, job.rope, job.data.max_length)
    validation, test = setup.evaluation_sets_for(job, config, tokenizer)
    model = SEQUENCE_CLASSIFICATION.source(job.model, config, tokenizer)
    evaluate_only(job, model, lambda _: setup.objective_for(job), validation, test)


if __name__ == "__main__":
    sys.exit(run(main, sys.argv[1:]))
