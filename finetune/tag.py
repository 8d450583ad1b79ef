"""Fine-tune a token classifier: `accelerate launch finetune/tag.py --train_file train.conll --model_name_or_path …`."""

import sys
from collections.abc import Sequence

from finetune.commands.export.uploading import pushed_to_hub
from finetune.console.exits import run
from finetune.jobs.recorded_run import parsed_job, with_base_fallback
from finetune.jobs.samples import announce_if_sample
from finetune.jobs.tag.flags import TagJob


def main(argv: Sequence[str]) -> None:
    with parsed_job(TagJob, argv, "finetune tag") as job, pushed_to_hub(job):
        fine_tune(with_base_fallback(job))


def fine_tune(job: TagJob) -> None:
    # These take seconds to import, which `--help` and a mistyped flag should not wait for.
    from engines.distributed import world
    from engines.trainer.fit import fit
    from engines.trainer.task import Task
    from finetune.console.summary import print_summary
    from finetune.jobs.evaluate_only import evaluate_only
    from finetune.jobs.tag import setup
    from finetune.jobs.target_metric import MetricTargets
    from finetune.modeling.loading import load_config, load_tokenizer

    announce_if_sample(job)
    config, tokenizer = load_config(job.model), load_tokenizer(job.model)
    examples = setup.examples_for(job, config, tokenizer)  # Bad data fails here, before any weights load.
    job = job.recording(max_length=examples.encoder.max_length, doc_stride=examples.encoder.stride)
    model, objective = setup.model_for(job, config, examples), setup.objective_for(job, examples)
    validation, test = examples.validation, examples.test
    targets = MetricTargets.among(job.classifier.targets(), objective.metric_names(), validation, test)
    if examples.train is None:
        metrics, folder = evaluate_only(job, model, lambda _: objective, validation, test)
    else:
        task = Task(model, objective, examples.train, eval_data=validation, test_data=test, tokenizer=tokenizer)
        result = fit(task, job.training, world.launched(job.training.ddp_timeout))
        print_summary(result)
        metrics, folder = result.metrics, result.output_dir
    if job.do_predict:
        setup.save_test_predictions(job, objective, examples, folder)
    targets.enforce(metrics, folder, job.training)


if __name__ == "__main__":
    sys.exit(run(main, sys.argv[1:]))
