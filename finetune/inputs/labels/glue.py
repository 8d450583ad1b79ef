"""The nine GLUE tasks: their columns, classes and official metrics."""

from dataclasses import dataclass

HUB_NAME = "nyu-mll/glue"


@dataclass(frozen=True)
class GlueTask:
    """`layouts` lists the text columns and then the label column, as the TSV files and the Hub name them.

    `classes` are in the Hub's order, so that they get the same numbers from either source. Regression has none.
    """

    folder: str
    layouts: tuple[tuple[str, ...], ...]
    classes: tuple[str, ...]
    metrics: tuple[str, ...] = ("accuracy",)
    validation_sets: tuple[str, ...] = ()


_SINGLE = ("sentence", "label")
_PAIR = ("sentence1", "sentence2", "label")

TASKS = {
    "cola": GlueTask(
        "CoLA", (_SINGLE, ("column_4", "column_2")), ("unacceptable", "acceptable"), ("matthews_correlation",)
    ),
    "sst2": GlueTask("SST-2", (_SINGLE,), ("negative", "positive")),
    "mrpc": GlueTask(
        "MRPC", (_PAIR, ("#1_string", "#2_string", "quality")), ("not_equivalent", "equivalent"), ("accuracy", "f1")
    ),
    "stsb": GlueTask("STS-B", (_PAIR, ("sentence1", "sentence2", "score")), (), ("pearson", "spearmanr")),
    "qqp": GlueTask(
        "QQP",
        (("question1", "question2", "label"), ("question1", "question2", "is_duplicate")),
        ("not_duplicate", "duplicate"),
        ("accuracy", "f1"),
    ),
    "mnli": GlueTask(
        "MNLI",
        (("premise", "hypothesis", "label"), ("sentence1", "sentence2", "gold_label")),
        ("entailment", "neutral", "contradiction"),
        validation_sets=("matched", "mismatched"),
    ),
    "qnli": GlueTask("QNLI", (("question", "sentence", "label"),), ("entailment", "not_entailment")),
    "rte": GlueTask("RTE", (_PAIR,), ("entailment", "not_entailment")),
    "wnli": GlueTask("WNLI", (_PAIR,), ("not_entailment", "entailment")),
}
