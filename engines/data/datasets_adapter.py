"""What `datasets` does not publish about an IterableDataset, and a stream has to know."""

from typing import Any

_COUNTING_STEPS = ("SkipExamplesIterable", "TakeExamplesIterable", "RepeatExamplesIterable")


def is_split_by_node(dataset: Any) -> bool:
    return getattr(dataset, "_distributed", None) is not None


def counts_across_shards(dataset: Any) -> bool:
    """Whether `skip`, `take` or `repeat` was applied. Its shards would then hold other examples than the whole does."""
    pending: list[Any] = [getattr(dataset, "_ex_iterable", None)]
    while pending:
        step = pending.pop()
        if type(step).__name__ in _COUNTING_STEPS:
            return True
        pending += [step.ex_iterable] if hasattr(step, "ex_iterable") else getattr(step, "ex_iterables", [])
    return False
