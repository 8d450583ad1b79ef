"""Entities and their scores are seqeval's."""

import random

import numpy as np
import pytest
from seqeval.metrics import accuracy_score, classification_report

from engines.objectives.tagging.entities import Scheme


def spelt(tags, sentence):
    scheme = Scheme(tags)
    entities = scheme.entities(np.array([tags.index(tag) for tag in sentence.split()]))
    return [(start, stop, scheme.types[kind]) for start, stop, kind in zip(*entities, strict=True)]


@pytest.mark.parametrize("prefixes", ["BI", "I", "IE", "BIES"])
def test_scores_of_random_tags_equal_seqevals(prefixes):
    tags, generator = ["O", *(f"{p}-{kind}" for p in prefixes for kind in ("PER", "creative-work"))], random.Random(0)
    truth = [generator.choices(tags, k=generator.randint(1, 9)) for _ in range(200)]
    predicted = [[tag if generator.random() < 0.7 else generator.choice(tags) for tag in own] for own in truth]
    numbers = (np.array([tags.index(tag) for own in side for tag in own]) for side in (truth, predicted))
    metrics = Scheme(tags).metrics(*numbers, np.array([place == 0 for own in truth for place in range(len(own))]))

    report = classification_report(truth, predicted, output_dict=True)
    for name, scores in {"micro avg": metrics, **metrics["per_class"]}.items():
        expected = [report[name][key] for key in ("precision", "recall", "f1-score")]
        assert [scores[key] for key in ("precision", "recall", "f1")] == pytest.approx(expected, rel=1e-12)
    assert {name: own["support"] for name, own in metrics["per_class"].items()} == {
        name: report[name]["support"] for name in ("PER", "creative-work")
    }
    assert metrics["accuracy"] == accuracy_score(truth, predicted)


@pytest.mark.parametrize(
    ("tags", "sentence", "expected"),
    [
        ("O B-X I-X L-X U-X", "B-X I-X L-X U-X U-X O", [(0, 3, "X"), (3, 4, "X"), (4, 5, "X")]),
        ("B M E S", "B M E S", [(0, 3, "entity"), (3, 4, "entity")]),
        ("O PER LOC", "PER PER LOC O", [(0, 2, "PER"), (2, 3, "LOC")]),
        ("NOUN SYM INTJ", "NOUN NOUN INTJ", [(0, 1, "NOUN"), (1, 2, "NOUN"), (2, 3, "INTJ")]),
    ],
)
def test_other_schemes_spell_their_entities(tags, sentence, expected):
    assert spelt(tags.split(), sentence) == expected
