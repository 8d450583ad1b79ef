"""Short names for sources and validation files, for the log and for metrics such as `eval_NAME_loss`."""

import logging
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from engines.system.urls import HIDDEN, without_credentials

logger = logging.getLogger(__name__)

_SUFFIXES = re.compile(r"(\.[a-z]\w{0,6})?\.(gz|bz2|xz|zst|zip)$|\.[a-z]\w{0,6}$", re.IGNORECASE)
_NUMBER_RANGE = re.compile(r"\{\d+\.\.\d+\}")


def as_name(text: str) -> str:
    """What is safe in the name of a metric."""
    return re.sub(r"[^\w-]+", "_", text).strip("_-")


def names_for_path(path: str) -> list[str]:
    """Names for a file, folder or glob, shortest first: `train`, `math_train`, `data_math_train`."""
    path = _NUMBER_RANGE.sub("", without_credentials(path).removesuffix(f"?{HIDDEN}"))
    parts = [part for part in _SUFFIXES.sub("", path).split("/") if as_name(part)]
    return [as_name("_".join(parts[start:])) for start in reversed(range(len(parts)))] or ["data"]


def names_for_dataset(dataset: str, config: str | None, split: str) -> list[str]:
    """Names for a hub dataset, shortest first: `glue`, `glue_mrpc`, `glue_mrpc_train`, `nyu-mll_glue_mrpc_train`."""
    *folders, name = Path(dataset).parts or ["data"]
    config = config or ""
    choices = [[name], [name, config], [name, config, split], [*folders[-1:], name, config, split]]
    return [as_name("_".join(filter(None, words))) or "data" for words in choices]


def distinct_names(choices: Sequence[Sequence[str]]) -> list[str]:
    """For each list of names, the first that tells it from the others. Failing that, names get numbers."""
    names = [each[0] for each in choices]
    for level in range(1, max(map(len, choices))):
        counts = Counter(names)
        longer = [each[min(level, len(each) - 1)] for each in choices]
        names = [name if counts[name] == 1 else other for name, other in zip(names, longer, strict=True)]
    counts = Counter(names)
    names = [name if counts[name] == 1 else each[0] for name, each in zip(names, choices, strict=True)]
    while len(counts := Counter(names)) < len(names):
        names = [name if counts[name] == 1 else f"{name}_{number}" for number, name in enumerate(names, 1)]
    return names


def named_parts(sets: Sequence[tuple[str, Mapping[str, int]]]) -> dict[str, int]:
    """The size of each part of some evaluation sets, or nothing if they make one part in all.

    A set is its source's name, with the examples from each of the paths that name its files. A part is called after its
    source if it is that source's only one, and otherwise after its path.
    """
    choices = [
        [source] if source and len(sizes) == 1 else names_for_path(path) for source, sizes in sets for path in sizes
    ]
    if len(choices) < 2:
        return {}
    parts = dict(zip(distinct_names(choices), (size for _, sizes in sets for size in sizes.values()), strict=True))
    if empty := [name for name, size in parts.items() if not size]:
        logger.warning(
            "There is no loss for %s, of which no example is evaluated. --max_eval_samples counts the files together.",
            ", ".join(empty),
        )
    return {name: size for name, size in parts.items() if size}
