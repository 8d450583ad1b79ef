"""Fine-tune a timm image model: `torchrun finetune/vision.py --model_name_or_path resnet50 --data_dir images`."""

import sys
from collections.abc import Sequence

from finetune.commands.export.uploading import pushed_to_hub
from finetune.console.exits import run
from finetune.jobs.recorded_run import parsed_job, with_base_fallback
from finetune.jobs.samples import announce_if_sample
from finetune.jobs.vision.flags import VisionJob


def main(argv: Sequence[str]) -> None:
    with parsed_job(VisionJob, argv, "finetune vision") as job, pushed_to_hub(job):
        fine_tune(with_base_fallback(job))


def fine_tune(job: VisionJob) -> None:
    # These take seconds to import, which `--help` and a mistyped flag should not wait for.
    from engines import train_dist
    from engines.objectives.classification.objective import Classification
    from finetune.console.summary import print_summary
    from finetune.inputs.mixing import class_counts_per_epoch
    from finetune.jobs.evaluate_only import evaluate_only
    from finetune.jobs.target_metric import MetricTargets
    from finetune.jobs.vision import setup
    from finetune.modeling.adapters import with_adapters

    announce_if_sample(job)
    stored = setup.stored_model(job.model)
    corpus = setup.corpus_for(job, stored)  # Bad data fails here, before any weights load.
    job, model = setup.tuned_for_device(job, setup.model_for(stored, corpus, job.model))
    train, validation, test = setup.datasets_for(corpus, model, job.augmentation)
    options = job.classifier
    targets = MetricTargets.of(options.targets(), "single_label_classification", corpus.class_names, validation, test)
    if train is None:
        metrics, folder = evaluate_only(job, model, Classification, validation, test)
        targets.enforce(metrics, folder, job.training)
        return
    result = train_dist(
        with_adapters(model, job.adapters),
        train,
        setup.settings_for(job, corpus),
        eval_data=validation,
        test_data=test,
        class_weights=options.weights(class_counts_per_epoch(train)),
        label_smoothing=options.label_smoothing_factor,
    )
    print_summary(result)
    targets.enforce(result.metrics, result.output_dir, job.training)


if __name__ == "__main__":
    sys.exit(run(main, sys.argv[1:]))
