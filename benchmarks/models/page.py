"""Writes docs/models.md from the findings of every class."""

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
_USUAL_ENDINGS = {
    classes.CAUSAL_LM: "ForCausalLM",
    classes.IMAGE_TEXT_TO_TEXT: "ForConditionalGeneration",
    classes.CLASSIFIER: "ForSequenceClassification",
}
_REWRITES = (
    (r"^--\w+ 2 cannot partition this the model: ", ""),
    (
        r"^\S+/base is an? \S+ model, not a causal language model$",
        "it is an encoder or an encoder-decoder, or no Auto class loads it as a causal language model",
    ),
    (
        r"^a (check|trial) on a small copy of .*? failed \(.*",
        "the check of this feature raises an error on its probe model",
    ),
    (r"^partitioning a small copy of it changed the gradient .*", "partitioning its probe model changed a gradient"),
    (r"^partitioning a small copy of it", "partitioning its probe model"),
    (r"^(the model cannot run on text alone) \(.*", r"\1: it needs an image, or another model's states"),
    (r"^the model rejects its inputs: If training, sequence length .*", "it trains only on certain sequence lengths"),
    (r"^peft cannot load an adapter for the model, since it", "its adapters cannot be loaded, since peft"),
    (r"^the model ", "it "),
    # The first sentence may end within a quoted error.
    (r"(\([^)]*)$", r"\1)"),
)


def page(results: Mapping[str, Findings]) -> str:
    """Return the page. `results` has each class's findings."""
    introduction = Path(__file__).with_name("introduction.md").read_text("utf-8")
    versions = {"transformers": transformers.__version__, "torch": torch.__version__.partition("+")[0]}
    parts = [introduction.format(counts="\n".join(_counts(results)), **versions).strip()]
    notes: dict[str, int] = {}
    for kind, title in _TITLES.items():
        parts += [f"## {title}", "\n".join(_table(kind, results, notes))]
    parts += ["## Reasons", "\n".join(f"{number}. {cause}." for cause, number in notes.items())]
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
    """Yield a table in which classes with the same results share a row. New reasons are added to `notes`."""
    columns = [name for name in _COLUMNS if name != "fused_loss" or kind != classes.CLASSIFIER]
    rows = defaultdict(list)
    for class_name in classes.classes_named(kind):
        findings = results[class_name]
        if findings["training"].verdict != "untested":
            cells = tuple(_cell(findings.get(name), class_name, notes) for name in columns)
            rows[cells].append(class_name.removesuffix(_USUAL_ENDINGS[kind]).rstrip("_"))
    yield from _heading(["Class", *(_COLUMNS[name] for name in columns)])
    for cells in sorted(rows, key=lambda cells: (-cells.count("yes"), -len(rows[cells]))):
        yield _row([", ".join(sorted(rows[cells], key=str.lower)), *cells])


def _untested(results: Mapping[str, Findings]) -> Iterator[str]:
    rows = defaultdict(list)
    for class_name, findings in results.items():
        if findings["training"].verdict == "untested":
            rows[_general(findings["training"].cause, class_name)].append(class_name)
    yield from _heading(["Class", "Reason"])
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
    """Return a reason's first sentence without the details of one model, so that several classes can share it."""
    text = cause.partition(". ")[0].rstrip(".").replace(class_name, "the model")
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    text = text.replace("|", "/").replace("<", "&lt;")
    return text[0].upper() + text[1:]


def _heading(titles: list[str]) -> list[str]:
    return [_row(titles), f"|{'---|' * len(titles)}"]


def _row(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"
