"""The models, data and hyperparameters that both trainers get."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

DISTILBERT = "distilbert/distilbert-base-uncased"
T5 = "google-t5/t5-small"
BATCH = 16
DOC_STRIDE = 128
MAX_TARGET_LENGTH = 96

Rows = list[dict[str, Any]]


@dataclass(frozen=True)
class Case:
    job: str
    model: str
    dataset: str
    max_length: int
    learning_rate: float
    timed_rows: int
    """The first so many rows are trained on when only the speed is measured."""
    epochs: int = 1
    train_rows: int | None = None
    test_rows: int | None = None
    flags: Mapping[str, Any] = field(default_factory=dict)

    def rows(self, data: Path) -> tuple[Rows, Rows]:
        """The rows to train on, and those to score."""
        folder = data / self.dataset
        if self.job == "mlm":
            lines = (folder / "wiki.valid.raw").read_text().splitlines()
            train = [{"text": line.strip()} for line in lines if line.strip() and not line.startswith(" =")]
            test = train[::-1]
        else:
            train, test = (
                [json.loads(line) for line in (folder / f"{split}.jsonl").read_bytes().splitlines()]
                for split in ("train", "test")
            )
        return train[: self.train_rows], test[: self.test_rows]


def _texts(source: str, target: str, prefix: str) -> dict[str, str]:
    return {"text_column": source, "summary_column": target, "source_prefix": prefix}


CASES = {
    "tag": Case("tag", DISTILBERT, "wnut17", 256, 5e-5, timed_rows=160, epochs=2),
    "qa": Case("qa", DISTILBERT, "squad_xquad_en", 384, 1e-4, timed_rows=48),
    "mlm": Case("mlm", DISTILBERT, "wikitext-2-raw", 512, 5e-5, timed_rows=48, train_rows=320, test_rows=160),
    "summarisation": Case(
        "seq2seq", T5, "scitldr", 512, 3e-4, 48, 1, 320, 96, _texts("text", "summary", "summarize: ")
    ),
    "translation": Case(
        "seq2seq", T5, "ntrex_en_de", 128, 1e-4, 128, 1, 640, 96, _texts("en", "de", "translate English to German: ")
    ),
}


@dataclass(frozen=True)
class Run:
    seconds: float
    """From the start of the first step to the end of the last."""
    peak_bytes: int
    scores: dict[str, float]
