"""Fine-tune an encoder between an edge and a cloud: `python finetune/split.py --role edge --train_file …`."""

import sys
from collections.abc import Sequence

from finetune.commands.export.uploading import pushed_to_hub
from finetune.console.exits import run
from finetune.jobs.recorded_run import parsed_job
from finetune.jobs.samples import announce_if_sample
from finetune.jobs.split.flags import SplitJob


def main(argv: Sequence[str]) -> None:
    with parsed_job(SplitJob, argv, "finetune split") as job:
        if job.split.role == "cloud":
            run_cloud(job)
        else:
            with pushed_to_hub(job):
                run_edge(job)


def run_edge(job: SplitJob) -> None:
    # These take seconds to import, which `--help` and a mistyped flag should not wait for.
    from engines.api import classification_task
    from engines.split.strategy import SplitStrategy
    from engines.trainer.fit import fit
    from finetune.console.summary import print_summary
    from finetune.jobs.classify.setup import (
        examples_for,
        settings_for,
        targets_for,
        trainer_arguments,
        with_job_adapters,
    )
    from finetune.jobs.split import setup
    from finetune.modeling.classifier import classifier_source
    from finetune.modeling.loading import load_config, load_tokenizer

    device, config, tokenizer = setup.own_device(), load_config(job.model), load_tokenizer(job.model)
    announce_if_sample(job)
    split_point = setup.split_point_for(job, config)
    examples = examples_for(job, config, tokenizer)
    job = job.recording(max_length=examples.max_length)
    targets = targets_for(job, examples)
    base = classifier_source(job.model, config, tokenizer, examples)
    model = with_job_adapters(split_point.applied_to(base), job, tokenizer)
    strategy = SplitStrategy(base, model, split_point, setup.connector_for(job), is_frozen=job.split.freeze_edge)
    task = classification_task(model, examples.train, None, **trainer_arguments(job, examples, tokenizer))
    result = fit(task, settings_for(job, examples), device, strategy=strategy)
    print_summary(result)
    targets.enforce(result.metrics, result.output_dir, job.training)


def run_cloud(job: SplitJob) -> None:
    from engines.distributed.world import sharing_cores
    from engines.split.cloud import serve
    from finetune.jobs.split import setup
    from finetune.modeling.loading import load_config

    device, config = setup.own_device(), load_config(job.model)
    source_of = setup.cloud_source(job, config)
    with sharing_cores(device):
        serve(config, source_of, job.training, device, lambda: setup.listen(job))


if __name__ == "__main__":
    sys.exit(run(main, sys.argv[1:]))
