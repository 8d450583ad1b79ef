"""Fine-tune a timm image model: `torchrun finetune/vision.py --model_name_or_path resnet50 --data_dir pictures`."""

import sys
from collections.abc import Sequence

from engines.errors import UsageError
from finetune.console.exits import run
from finetune.jobs.recorded_run import completed_from_record
from finetune.jobs.vision.flags import VisionJob, parse_vision_job


def main(argv: Sequence[str]) -> None:
    with completed_from_record(VisionJob, argv, "finetune vision") as words:
        fine_tune(parse_vision_job(VisionJob, words, "finetune vision"))


def fine_tune(job: VisionJob) -> None:
    if job.model.model_name_or_path is None:
        raise UsageError("data is named, but no model. Pass --model_name_or_path.")
    # These take seconds to import, which `--help` and a mistyped flag should not cost.
    from engines import train_dist
    from engines.objectives.classification.objective import Classification
    from finetune.console import summary
    from finetune.inputs.images.corpus import load_corpus
    from finetune.inputs.labels.class_names import MODEL, ClassNames
    from finetune.jobs.evaluate_only import score_alone
    from finetune.jobs.stand_in import with_model_at_hand
    from finetune.jobs.target_metric import MetricTargets
    from finetune.jobs.vision.setup import announce_sample, datasets_for, fitted_to, settings_for, tuned_for_device
    from finetune.modeling.adapters import with_adapters
    from finetune.modeling.image_model import ImageModel

    job = with_model_at_hand(job)
    if job.is_sample:
        announce_sample(job)
    options, seed = job.model, job.training.seed
    stored = ImageModel.named(
        options.model_name_or_path or "", revision=options.model_revision, cache_dir=options.cache_dir
    )
    known = ClassNames(stored.class_names, MODEL, stored.first_class_number)
    corpus = load_corpus(job.data, trains=job.goal.do_train, of_model=known, cache_dir=options.cache_dir, seed=seed)
    job, model = tuned_for_device(job, fitted_to(stored, corpus, options))
    train, validation, test = datasets_for(corpus, model, job.augmentation)
    targets = MetricTargets.of(job.goal.targets(), "single_label_classification", corpus.class_names, validation, test)
    if train is None:
        figures, folder = score_alone(job, model, Classification, validation, test)
        targets.enforce(figures, folder, job.training)
        return
    result = train_dist(
        with_adapters(model, job.adapters),
        train,
        settings_for(job, corpus),
        eval_data=validation,
        test_data=test,
        class_weights=job.goal.weights(corpus.counts("train")),
        label_smoothing=job.goal.label_smoothing_factor,
    )
    summary.summarise(result)
    targets.enforce(result.metrics, result.output_dir, job.training)


if __name__ == "__main__":
    sys.exit(run(main, sys.argv[1:]))
