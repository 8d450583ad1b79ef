"""The flags that the jobs for texts and for images share."""

import numpy as np
import pytest
from sklearn.utils.class_weight import compute_class_weight

from finetune.jobs.classifier_flags import ClassifierOptions


def test_class_weights_are_scikit_learns_or_as_named():
    counts = {"a": 6, "b": 1, "c": 3}
    labels = [name for name, count in counts.items() for _ in range(count)]
    expected = compute_class_weight("balanced", classes=np.array(list(counts)), y=labels)
    assert ClassifierOptions(class_weights="balanced").weights(counts) == pytest.approx(expected)
    assert ClassifierOptions(class_weights="balanced").weights(counts, multi_label_rows=6) == [1, 5, 1]
    assert ClassifierOptions(class_weights="c=4").weights(counts) == [1, 1, 4]
    assert ClassifierOptions(class_weights=["1,2", "3"]).weights(counts) == [1, 2, 3]
