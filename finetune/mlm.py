"""Adapt an encoder by masked language modelling: `deepspeed finetune/mlm.py --deepspeed ds_configs/zero2.json`."""

import sys
from collections.abc import Sequence

from finetune.commands.export.uploading import pushed_to_hub
from finetune.console.exits import run
from finetune.jobs.mlm.flags import MlmJob
from finetune.jobs.recorded_run import parsed_job, with_base_fallback
from finetune.jobs.samples import announce_if_sample


def main(argv: Sequence[str]) -> None:
    with parsed_job(MlmJob, argv, "finetune mlm") as job, pushed_to_hub(job):
        if job.do_train:
            fine_tune(with_base_fallback(job))
        else:
            evaluate(job)


def fine_tune(job: MlmJob) -> None:
    # These take seconds to import, which `--help` and a mistyped flag should not wait for.
    from engines.distributed import world
    from engines.trainer.fit import fit
    from engines.trainer.task import Task
    from finetune.console.summary import print_summary
    from finetune.inputs.clm.streams import training_data
    from finetune.jobs.mlm import setup
    from finetune.modeling.loading import load_config, load_tokenizer

    announce_if_sample(job)
    config, tokenizer = load_config(job.model), load_tokenizer(job.model)
    examples = setup.examples_for(job, config, tokenizer)  # Bad data fails here, before any weights load.
    job = job.recording(max_length=examples.max_length)
    model, objective = setup.model_for(job, config, tokenizer), setup.objective_for(job, tokenizer)
    targets = setup.targets_for(job, objective, examples.validation, examples.test)
    with training_data(examples) as data:
        task = Task(model, objective, data, eval_data=examples.validation, test_data=examples.test, tokenizer=tokenizer)
        result = fit(task, job.training, world.launched(job.training.ddp_timeout))
    print_summary(result)
    targets.enforce(result.metrics, result.output_dir, job.training)


def evaluate(job: MlmJob) -> None:
    from finetune.jobs.evaluate_only import evaluate_only
    from finetune.jobs.mlm import setup
    from finetune.modeling.loading import load_config, load_tokenizer

    config, tokenizer = load_config(job.model), load_tokenizer(job.model)
    validation, test = setup.evaluation_sets_for(job, config, tokenizer)
    model, objective = setup.trained_model(job.model, config, tokenizer), setup.objective_for(job, tokenizer)
    targets = setup.targets_for(job, objective, validation, test)
    metrics, folder = evaluate_only(job, model, lambda _: objective, validation, test)
    targets.enforce(metrics, folder, job.training)


if __name__ == "__main__":
    sys.exit(run(main, sys.argv[1:]))
