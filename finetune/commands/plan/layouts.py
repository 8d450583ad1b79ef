"""The layouts that a plan tries, and the order in which it tries the ways to save activation memory."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from engines.config.run_config import RunConfig
from finetune.jobs.interfaces import PlanWorkload

ON_DEVICE = (None, "zero1", "zero2", "zero3")
OFFLOADING = ("zero2_offload", "zero3_offload")


class Savings(NamedTuple):
    """The settings that reduce activation memory and keep the result, by their flags' names."""

    gradient_checkpointing: bool = False
    sequence_parallel_size: int = 1
    offload_activations: bool = False


class CandidateLayout(NamedTuple):
    deepspeed: str | None
    savings: Savings
    lengths: tuple[int, ...]
    """The lengths of the examples in its largest micro-batch."""


def savings_by_cost(
    given: Savings, sp_sizes: Sequence[int], devices_per_machine: int, *, can_checkpoint: bool, can_offload: bool
) -> Iterator[Savings]:
    """Yield `given`, and then more and more savings, those that cost the least time first.

    Sequence parallelism exchanges activations in every layer, so it crosses machines only as a last resort.
    """
    yield (savings := given)
    if can_checkpoint and not savings.gradient_checkpointing:
        yield (savings := savings._replace(gradient_checkpointing=True))
    for size in (size for size in sp_sizes if devices_per_machine % size == 0):
        yield (savings := savings._replace(sequence_parallel_size=size))
    within_a_machine = [savings]
    if can_offload and not savings.offload_activations:
        within_a_machine.append(savings._replace(offload_activations=True))
        yield within_a_machine[-1]
    for size in (size for size in sp_sizes if size > devices_per_machine):
        yield from (each._replace(sequence_parallel_size=size) for each in within_a_machine)


def micro_batches(workload: PlanWorkload, run_config: RunConfig) -> list[tuple[int, ...]]:
    """Return the largest allowed micro-batch of full-length examples, then halves of it, down to one example."""
    length = workload.pair_length or (workload.max_length and workload.example_length(workload.max_length))
    limits = run_config.limits(packed=True, has_tokens=length is not None, stacks=2 if workload.target_length else 1)
    examples = math.ceil(run_config.global_batch_size() / run_config.mesh.dp_size)
    length = length or 1
    tokens = max(min(limits.tokens, length * min(examples, limits.examples or examples)), length)
    counts = [tokens // length >> shift for shift in range((tokens // length).bit_length())]
    # Shorter examples can fill the space that full-length ones leave.
    fullest = [(*[length] * counts[0], tokens % length)] if tokens % length > 1 else []
    return [*fullest, *((length,) * count for count in counts)]
