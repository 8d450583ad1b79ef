"""docs/models.md, from the findings of every class."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
import transformers

from benchmarks.models import classes
from benchmarks.models.findings import Finding, Findings

PAGE = Path(__file__).parents[2] / "docs/models.md"

_TITLES = {
    classes.CAUSAL_LM: "Causal language models",
    classes.IMAGE_TEXT_TO_TEXT: "Image-text-to-text models",
    classes.CLASSIFIER: "Sequence classifiers",
}
_COLUMNS = {
    "training": "Trains",
    "packing": "Packs",
    "fused_loss": "Fused loss",
    "lora": "LoRA",
    "tensor_parallel": "Tensor parallel",
    "pipeline_parallel": "Pipeline parallel",
}
_USUAL_ENDING = re.compile("(ForCausalLM|ForConditionalGeneration|ForSequenceClassification)$")


def page(results: Mapping[str, Findings]) -> str:
    """`results` has each class's findings."""
    introduction = Path(__file__).with_name("introduction.md").read_text("utf-8")
    versions = {"transformers": transformers.__version__, "torch": torch.__version__.partition("+")[0]}
    parts = [introduction.format(counts="\n".join(_counts(results)), **versions).strip()]
    notes: dict[str, int] = {}
    for kind, title in _TITLES.items():
        parts += [f"## {title}", "\n".join(_table(kind, results, notes))]
    parts += ["## Causes", "\n".join(f"{number}. {cause}." for cause, number in notes.items())]
    parts += ["## Not tested", "\n".join(_untested(results))]
    return "\n\n".join(parts) + "\n"


def _counts(results: Mapping[str, Findings]) -> Iterator[str]:
    yield from _heading(["", "Classes", "Not tested", "Refused", "Wrong", *_COLUMNS.values()])
    for kind, title in _TITLES.items():
        own = [results[name] for name in classes.classes_named(kind)]
        training = Counter(findings["training"].verdict for findings in own)
        wrong = sum(any(finding.verdict == "wrong" for finding in findings.values()) for findings in own)
        passes = Counter(name for findings in own for name, finding in findings.items() if finding.verdict == "yes")
        numbers = [len(own), training["untested"], training["no"], wrong, *(passes[name] or "" for name in _COLUMNS)]
        yield _row([title, *map(str, numbers)])


def _table(kind: str, results: Mapping[str, Findings], notes: dict[str, int]) -> Iterator[str]:
    """Models with the same results share a row. Causes that are new are added to `notes`."""
    columns = [name for name in _COLUMNS if name != "fused_loss" or kind != classes.CLASSIFIER]
    rows = defaultdict(list)
    for class_name in classes.classes_named(kind):
        findings = results[class_name]
        if findings["training"].verdict != "untested":
            cells = tuple(_cell(findings.get(name), class_name, notes) for name in columns)
            rows[cells].append(_USUAL_ENDING.sub("", class_name))
    yield from _heading(["Class", *(_COLUMNS[name] for name in columns)])
    for cells in sorted(rows, key=lambda cells: (-cells.count("yes"), -len(rows[cells]))):
        yield _row([", ".join(sorted(rows[cells], key=str.lower)), *cells])


def _untested(results: Mapping[str, Findings]) -> Iterator[str]:
    rows = defaultdict(list)
    for class_name, findings in results.items():
        if findings["training"].verdict == "untested":
            rows[_general(findings["training"].cause, class_name)].append(class_name)
    yield from _heading(["Class", "Cause"])
    for cause, class_names in rows.items():
        yield _row([", ".join(class_names), cause])


def _cell(finding: Finding | None, class_name: str, notes: dict[str, int]) -> str:
    if finding is None:
        return ""
    if finding.verdict == "yes":
        return "yes"
    number = notes.setdefault(_general(finding.cause, class_name), len(notes) + 1)
    return f"{finding.verdict} ({number})"


def _general(cause: str, class_name: str) -> str:
    """A cause's first sentence, without what names one model, so that others can share it."""
    text = re.sub(r"\S*/base\b", "the model", cause.partition(". ")[0].rstrip("."))
    text = text.replace(class_name, "the model").replace("|", "/").replace("<", "&lt;")
    return text[0].upper() + text[1:]


def _heading(titles: list[str]) -> list[str]:
    return [_row(titles), f"|{'---|' * len(titles)}"]


def _row(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"
