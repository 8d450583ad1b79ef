"""`finetune inspect vision` and `finetune prepare vision`: the job's images, without training."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from engines.errors import UsageError
from engines.options import check_options, option
from engines.system.terminal import printable
from finetune.inputs.rows import counted
from finetune.jobs.vision.flags import VisionJob

# numpy and Pillow are imported inside functions, so that `--help` stays fast.
if TYPE_CHECKING:
    from finetune.inputs.images.corpus import ImageCorpus


@dataclass(frozen=True, kw_only=True)
class VisionPreparation(VisionJob):
    """Check the images that the job would train on, and cache the result. No model is needed."""

    examples = "finetune prepare vision --data_dir images"
    common_flags: ClassVar[tuple[str, ...]] = ("data_dir", "train_file", "cache_dir")
    needs_model = False


@dataclass(frozen=True, kw_only=True)
class VisionInspection(VisionPreparation):
    """Check the images that the job would train on, and show their classes and sizes. No model is needed."""

    examples = "finetune inspect vision --data_dir images"
    common_flags = ("data_dir", "train_file", "json")

    json: bool = option(False, "Print path and label as JSON, one line per training image.", group="inspect")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_options(self)


def main(argv: Sequence[str]) -> None:
    job = VisionInspection.parse(argv, "finetune inspect vision")
    corpus = _load(job)
    if not job.json:
        print(printable("\n".join([*_description(corpus), *_source_table(corpus, job)])))
        return
    if (training := corpus.by_source.get("train")) is None:
        raise UsageError("--json prints the training images, and none are named. Pass --train_file.")
    for source, images, _ in training:
        origin = {"source": source.name} if len(training) > 1 else {}
        for path, target in zip(images.paths, images.targets, strict=True):
            print(json.dumps({"path": path, "label": corpus.class_names[target], **origin}))


def prepare(argv: Sequence[str]) -> None:
    for name, images in _load(VisionPreparation.parse(argv, "finetune prepare vision")).sets.items():
        print(f"{name}: {counted(len(images.paths), 'image')}, checked")


def _load(job: VisionJob) -> "ImageCorpus":
    from finetune.inputs.images.corpus import load_corpus

    return load_corpus(job.data, trains=job.classifier.do_train, cache_dir=job.model.cache_dir, seed=job.training.seed)


def _source_table(corpus: "ImageCorpus", job: VisionJob) -> Iterator[str]:
    if len(training := corpus.by_source.get("train", [])) > 1:
        # It imports torch, which one source is inspected without.
        from finetune.jobs.source_inspection import size_table

        yield from size_table([(source, len(images.paths)) for source, images, _ in training], job.training)


def _description(corpus: "ImageCorpus") -> Iterator[str]:
    import numpy as np

    from finetune.console.histogram import bar_chart

    for name, images in corpus.sets.items():
        by_area = images.sizes[np.argsort(images.sizes.prod(axis=1))]
        smallest, median, largest = ("{}x{}".format(*by_area[index]) for index in (0, len(by_area) // 2, -1))
        sizes = f"smallest {smallest}, median {median}, largest {largest}"
        yield f"{name.capitalize()}: {counted(len(images.paths), 'image')}; {sizes}"
        yield from bar_chart(corpus.counts(name))
