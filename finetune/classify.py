"""Fine-tune a text classifier: `accelerate launch finetune/classify.py --task_name mrpc --model_name_or_path …`."""

import sys
from collections.abc import Sequence

from finetune.console.exits import run
from finetune.jobs.classify.flags import ClassifyJob, parse_classify_job
from finetune.jobs.recorded_run import completed_from_record


def main(argv: Sequence[str]) -> None:
    with completed_from_record(ClassifyJob, argv, "finetune classify") as words:
        fine_tune(parse_classify_job(ClassifyJob, words, "finetune classify"))


def fine_tune(job: ClassifyJob) -> None:
    # These take seconds to import, which `--help` and a mistyped flag should not cost.
    from engines import train_dist
    from engines.objectives.classification.objective import Classification
    from finetune.console import summary
    from finetune.jobs.classify.setup import adapted, announce_sample, examples_for, extras_of, settings_for, targets_of
    from finetune.jobs.evaluate_only import score_alone
    from finetune.jobs.stand_in import with_model_at_hand
    from finetune.modeling.classifier import classifier_source, trained_source
    from finetune.modeling.loading import load_config, load_tokenizer

    job = with_model_at_hand(job)
    if job.is_sample:
        announce_sample(job)
    config, tokenizer = load_config(job.model), load_tokenizer(job.model)
    examples = examples_for(job, config, tokenizer)
    targets = targets_of(job, examples)
    if examples.train is None:
        trained = trained_source(job.model, config, tokenizer)
        figures, folder = score_alone(job, trained, Classification, examples.eval_data, examples.test)
        targets.enforce(figures, folder, job.training)
        return
    model = adapted(classifier_source(job.model, config, tokenizer, examples), job, tokenizer)
    result = train_dist(model, examples.train, settings_for(job, examples), **extras_of(job, examples, tokenizer))
    summary.summarise(result)
    targets.enforce(result.metrics, result.output_dir, job.training)


if __name__ == "__main__":
    sys.exit(run(main, sys.argv[1:]))
