"""Fine-tune an encoder between an edge and a cloud: `python finetune/split.py --role edge --train_file …`."""

import sys
from collections.abc import Sequence

from finetune.console.exits import run
from finetune.jobs.recorded_run import completed_from_record
from finetune.jobs.split.flags import SplitJob, parse_split_job


def main(argv: Sequence[str]) -> None:
    with completed_from_record(SplitJob, argv, "finetune split") as words:
        job = parse_split_job(words, "finetune split")
        (be_cloud if job.split.role == "cloud" else be_edge)(job)


def be_edge(job: SplitJob) -> None:
    # These take seconds to import, which `--help` and a mistyped flag should not cost.
    from engines.api import classification_task
    from engines.split.strategy import SplitStrategy
    from engines.trainer.fit import fit
    from finetune.console import summary
    from finetune.jobs.classify import setup as classifying
    from finetune.jobs.split import setup as splitting
    from finetune.modeling.classifier import classifier_source
    from finetune.modeling.loading import load_config, load_tokenizer

    device, config, tokenizer = splitting.own_device(), load_config(job.model), load_tokenizer(job.model)
    if job.is_sample:
        classifying.announce_sample(job)
    division = splitting.division_of(job, config)
    examples = classifying.examples_for(job, config, tokenizer)
    targets = classifying.targets_of(job, examples)
    base = classifier_source(job.model, config, tokenizer, examples)
    model = classifying.adapted(division.applied_to(base), job, tokenizer)
    strategy = SplitStrategy(base, model, division, splitting.reach_of(job), is_frozen=job.split.freeze_edge)
    task = classification_task(model, examples.train, None, **classifying.extras_of(job, examples, tokenizer))
    result = fit(task, classifying.settings_for(job, examples), device, strategy=strategy)
    summary.summarise(result)
    targets.enforce(result.metrics, result.output_dir, job.training)


def be_cloud(job: SplitJob) -> None:
    from engines.distributed.world import sharing_cores
    from engines.split.cloud import serve
    from finetune.jobs.split import setup as splitting
    from finetune.modeling.loading import load_config

    device, config = splitting.own_device(), load_config(job.model)
    source_of = splitting.clouds_source(job, config)
    with sharing_cores(device):
        serve(config, source_of, job.training, device, lambda: splitting.listen(job))


if __name__ == "__main__":
    sys.exit(run(main, sys.argv[1:]))
