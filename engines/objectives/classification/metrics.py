"""Classification and regression metrics. scikit-learn and SciPy are imported late, since a run may never evaluate."""

import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

SINGLE_LABEL = ("accuracy", "f1", "precision", "recall", "matthews_correlation")
MULTI_LABEL = ("accuracy", "f1", "precision", "recall", "micro_f1")
REGRESSION = ("pearson", "spearmanr", "mse", "mae")


def single_label(truth: np.ndarray, predicted: np.ndarray, names: Sequence[str]) -> dict[str, Any]:
    """Precision, recall and F1 are those of class 1 for two classes; else the mean over the classes that occur."""
    from sklearn.metrics import matthews_corrcoef

    with _undefined_is_expected():
        table = _per_class(truth, predicted, len(names))
        matthews = matthews_corrcoef(truth, predicted)
    chosen = [1] if len(names) == 2 else np.isin(np.arange(len(names)), np.union1d(truth, predicted))
    confusion: dict[str, dict[str, int]] = {}
    for (actual, prediction), count in sorted(Counter(zip(truth.tolist(), predicted.tolist(), strict=True)).items()):
        # A caller's loss may use labels that are no class, such as -100.
        confusion.setdefault(names[actual] if 0 <= actual < len(names) else str(actual), {})[names[prediction]] = count
    return {
        "accuracy": float(np.mean(truth == predicted)),
        **{name: float(table[name][chosen].mean()) for name in ("f1", "precision", "recall")},
        "matthews_correlation": float(matthews),
        "per_class": _by_name(table, names),
        "confusion_matrix": confusion,
    }


def multi_label(truth: np.ndarray, predicted: np.ndarray, names: Sequence[str]) -> dict[str, Any]:
    """Accuracy counts the examples whose labels are all right. Precision, recall and F1 are means over the classes."""
    from sklearn.metrics import f1_score

    # scikit-learn would take a single column for the numbers of two classes.
    truth, predicted = (np.pad(side, ((0, 0), (0, 1))) for side in (truth, predicted))
    table = _per_class(truth, predicted, len(names))
    return {
        "accuracy": float((truth == predicted).all(axis=1).mean()),
        **{name: float(table[name].mean()) for name in ("f1", "precision", "recall")},
        "micro_f1": float(f1_score(truth, predicted, average="micro", zero_division=0)),
        "per_class": _by_name(table, names),
    }


def regression(truth: np.ndarray, predicted: np.ndarray) -> dict[str, Any]:
    """With several outputs, a correlation is the mean of theirs. It is NaN where either side is constant."""
    from scipy.stats import pearsonr, spearmanr

    correlations = {}
    with _undefined_is_expected():
        for name, correlate in (("pearson", pearsonr), ("spearmanr", spearmanr)):
            each = [correlate(*pair).statistic for pair in zip(truth.T, predicted.T, strict=True) if len(truth) > 1]
            correlations[name] = float(np.mean(each))
    return correlations | {
        "mse": float(np.square(truth - predicted).mean()),
        "mae": float(np.abs(truth - predicted).mean()),
    }


def _per_class(truth: np.ndarray, predicted: np.ndarray, classes: int) -> dict[str, np.ndarray]:
    from sklearn.metrics import precision_recall_fscore_support

    *rates, support = precision_recall_fscore_support(truth, predicted, labels=np.arange(classes), zero_division=0)
    return dict(zip(("precision", "recall", "f1"), rates, strict=True)) | {"support": support.astype(int)}


def _by_name(table: dict[str, np.ndarray], names: Sequence[str]) -> dict[str, dict[str, float]]:
    return {name: {key: column[row].item() for key, column in table.items()} for row, name in enumerate(names)}


@contextmanager
def _undefined_is_expected() -> Iterator[None]:
    """Silence the libraries' warnings about constant predictions, which are common early in training."""
    with warnings.catch_warnings(action="ignore"):
        yield
