"""Shorthand for the tests of labelled texts."""

import json

from finetune.inputs.classify.corpus import Corpus
from finetune.inputs.classify.sources import open_sources
from finetune.inputs.labels.options import ClassifyDataOptions
from tests.support.reading import write


def load(model_labels=(), **flags):
    """The label space, and each set's (text, label) pairs."""
    options = ClassifyDataOptions(**flags)
    corpus = Corpus(options, open_sources(options, None))
    scan = corpus.scan(seed=0, model_labels=model_labels)
    parts = {"train": corpus.train, **corpus.validation, "test": corpus.labelled_test(scan)}
    return scan.labels, {
        name: [(text, scan.labels.shown(target)) for text, target, _ in corpus.examples(part, scan)]
        for name, part in parts.items()
        if part is not None
    }


def labelled(folder, labels, name="train.jsonl"):
    rows = ({"text": f"Row {number}.", "label": label} for number, label in enumerate(labels))
    return write(folder, name, "".join(json.dumps(row) + "\n" for row in rows))


def labels_of(examples):
    return [label for _, label in examples]
