"""A step's costs by what they grow with. Each is a difference between complete traces, so no operator is left out."""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from benchmarks.trace.cases import TraceCase
from benchmarks.trace.records import Site, Trace
from benchmarks.trace.tracer import Tracer


class StepCosts(NamedTuple):
    """A step of n micro-batches costs `step + n * micro_batch`."""

    step: dict[Site, float]
    micro_batch: dict[Site, float]


def bytes_per_parameter(tracer: Tracer, case: TraceCase) -> StepCosts:
    """Outside matrix multiplications, attention and collectives, for each parameter that trains.

    The micro-batches have next to no tokens, and all the bytes that they move are attributed to the parameters.
    """
    two, three = _with_two_and_three_micro_batches(tracer, case)
    return _step_costs(bytes_by_site(two), bytes_by_site(three), two.trainable)


def waits(tracer: Tracer, case: TraceCase) -> StepCosts:
    two, three = _with_two_and_three_micro_batches(tracer, case)
    return _step_costs(Counter(two.waits), Counter(three.waits))


def bytes_per_logit(tracer: Tracer, case: TraceCase) -> dict[Site, float]:
    """The bytes that grow with the tokens and with the vocabulary at once, outside matrix multiplications."""
    vocabulary, total = case.config["vocab_size"], Counter[Site]()
    for tokens, vocabularies, sign in ((2, 2, 1), (2, 1, -1), (1, 2, -1), (1, 1, 1)):
        sized = case.resized(num_hidden_layers=1, vocab_size=vocabularies * vocabulary)
        trace = tracer.trace(replace(sized, micro_batches=1, tokens=tokens * case.tokens))
        total.update({site: sign * size for site, size in bytes_by_site(trace).items()})
    # A pair's prompt is not scored, and a document's last token has nothing to predict.
    logits = (case.tokens // 2 if case.job == "dpo" else case.tokens - case.tokens // case.length) * vocabulary
    return {site: size / logits for site, size in total.items() if size}


def bytes_by_site(trace: Trace) -> Counter[Site]:
    sizes = Counter[Site]()
    for kernel in trace.kernels:
        if kernel.kind == "other":
            sizes[kernel.name, kernel.source] += kernel.counted
    return sizes


def _with_two_and_three_micro_batches(tracer: Tracer, case: TraceCase) -> list[Trace]:
    """Not one and two, since a step's only micro-batch may take a faster path."""
    short = replace(case, tokens=case.shortest, length=case.shortest)
    return [tracer.trace(replace(short, micro_batches=count)) for count in (2, 3)]


def _step_costs(two: Counter[Site], three: Counter[Site], divisor: int = 1) -> StepCosts:
    each = {site: three[site] - two[site] for site in two | three}
    once = {site: two[site] - 2 * each[site] for site in each}
    return StepCosts(*({site: size / divisor for site, size in part.items() if size} for part in (once, each)))
