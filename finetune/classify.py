"""Fine-tune a text classifier: `accelerate launch finetune/classify.py --task_name mrpc --model_name_or_path …`."""

import sys
from collections.abc import Sequence

from finetune.commands.export.uploading import pushed_to_hub
from finetune.console.exits import run
from finetune.jobs.classify.flags import ClassifyJob
from finetune.jobs.recorded_run import parsed_job, with_base_fallback
from finetune.jobs.samples import announce_if_sample


def main(argv: Sequence[str]) -> None:
    with parsed_job(ClassifyJob, argv, "finetune classify") as job, pushed_to_hub(job):
        fine_tune(with_base_fallback(job))


def fine_tune(job: ClassifyJob) -> None:
    # These take seconds to import, which `--help` and a mistyped flag should not wait for.
    from engines import train_dist
    from engines.objectives.classification.objective import Classification
    from finetune.console.summary import print_summary
    from finetune.jobs.classify import setup
    from finetune.jobs.evaluate_only import evaluate_only
    from finetune.modeling.classifier import classifier_source
    from finetune.modeling.loading import load_config, load_tokenizer
    from finetune.modeling.task_heads import SEQUENCE_CLASSIFICATION

    announce_if_sample(job)
    config, tokenizer = load_config(job.model), load_tokenizer(job.model)
    examples = setup.examples_for(job, config, tokenizer)  # Bad data fails here, before any weights load.
    job = job.recording(max_length=examples.max_length)
    targets = setup.targets_for(job, examples)
    if examples.train is None:
        trained = SEQUENCE_CLASSIFICATION.source(job.model, config, tokenizer)
        metrics, folder = evaluate_only(job, trained, Classification, examples.eval_data, examples.test)
        targets.enforce(metrics, folder, job.training)
        return
    model = setup.with_job_adapters(classifier_source(job.model, config, tokenizer, examples), job, tokenizer)
    settings = setup.settings_for(job, examples)
    result = train_dist(model, examples.train, settings, **setup.trainer_arguments(job, examples, tokenizer))
    print_summary(result)
    targets.enforce(result.metrics, result.output_dir, job.training)


if __name__ == "__main__":
    sys.exit(run(main, sys.argv[1:]))
