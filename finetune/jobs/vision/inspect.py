"""`finetune inspect vision` and `finetune prepare vision`: the job's pictures, without the job."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from engines.errors import UsageError
from engines.options import check_options, option
from engines.system.terminal import printable
from finetune.inputs.rows import counted
from finetune.jobs.vision.flags import VisionJob, parse_vision_job

# numpy and Pillow are imported where they are needed, so that `--help` is answered at once.
if TYPE_CHECKING:
    from finetune.inputs.images.corpus import ImageCorpus


@dataclass(frozen=True, kw_only=True)
class VisionInspection(VisionJob):
    """Check the pictures that the job would train on, and show their classes and sizes. No model is needed."""

    json: bool = option(False, "Print path and label, a line for each training picture.", group="inspect")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_options(self)


def main(argv: Sequence[str]) -> None:
    job = parse_vision_job(VisionInspection, argv, "finetune inspect vision")
    corpus = _load(job)
    if not job.json:
        print(printable("\n".join(_description(corpus))))
        return
    if (train := corpus.sets.get("train")) is None:
        raise UsageError("--json prints the training pictures, and none are named. Pass --train_file.")
    for path, target in zip(train.paths, train.targets, strict=True):
        print(json.dumps({"path": path, "label": corpus.class_names[target]}))


def prepare(argv: Sequence[str]) -> None:
    for name, pictures in _load(parse_vision_job(VisionJob, argv, "finetune prepare vision")).sets.items():
        print(f"{name}: {counted(len(pictures.paths), 'picture')}, checked")


def _load(job: VisionJob) -> "ImageCorpus":
    from finetune.inputs.images.corpus import load_corpus

    return load_corpus(job.data, trains=job.goal.do_train, cache_dir=job.model.cache_dir, seed=job.training.seed)


def _description(corpus: "ImageCorpus") -> Iterator[str]:
    import numpy as np

    from finetune.console.histogram import bar_chart

    for name, pictures in corpus.sets.items():
        by_area = pictures.sizes[np.argsort(pictures.sizes.prod(axis=1))]
        smallest, median, largest = ("{}x{}".format(*by_area[index]) for index in (0, len(by_area) // 2, -1))
        sizes = f"smallest {smallest}, median {median}, largest {largest}"
        yield f"{name.capitalize()}: {counted(len(pictures.paths), 'picture')}; {sizes}"
        yield from bar_chart(corpus.counts(name))
