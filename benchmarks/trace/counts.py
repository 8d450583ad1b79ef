"""A step's costs by what they grow with. Each is a difference between whole traces, so no operator is left out."""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from benchmarks.trace.cases import Case
from benchmarks.trace.records import Site, Trace
from benchmarks.trace.tracer import Tracer

_FEWEST_TOKENS = 2


class Split(NamedTuple):
    """A step of n micro-batches costs `step + n * micro_batch`."""

    step: dict[Site, float]
    micro_batch: dict[Site, float]


def bytes_per_parameter(tracer: Tracer, case: Case) -> Split:
    """Outside matrix multiplications, attention and collectives, for each parameter that trains.

    The micro-batches have next to no tokens, and all that they move is put down to the parameters.
    """
    two, three = _with_two_and_three_micro_batches(tracer, case)
    return _split(bytes_by_site(two), bytes_by_site(three), two.trainable)


def waits(tracer: Tracer, case: Case) -> Split:
    two, three = _with_two_and_three_micro_batches(tracer, case)
    return _split(Counter(two.waits), Counter(three.waits))


def bytes_per_logit(tracer: Tracer, case: Case) -> dict[Site, float]:
    """The bytes that grow with the tokens and with the vocabulary at once, outside matrix multiplications."""
    vocabulary, total = case.config["vocab_size"], Counter[Site]()
    for tokens, words, sign in ((2, 2, 1), (2, 1, -1), (1, 2, -1), (1, 1, 1)):
        sized = case.resized(num_hidden_layers=1, vocab_size=words * vocabulary)
        trace = tracer.trace(replace(sized, micro_batches=1, tokens=tokens * case.tokens))
        total.update({site: sign * size for site, size in bytes_by_site(trace).items()})
    # An example's last token has nothing to predict.
    logits = (case.tokens - case.tokens // case.length) * vocabulary
    return {site: size / logits for site, size in total.items() if size}


def bytes_by_site(trace: Trace) -> Counter[Site]:
    sizes = Counter[Site]()
    for kernel in trace.kernels:
        if kernel.kind == "other":
            sizes[kernel.name, kernel.source] += kernel.counted
    return sizes


def _with_two_and_three_micro_batches(tracer: Tracer, case: Case) -> list[Trace]:
    """Not one and two, since a step's only micro-batch may take a shorter way."""
    short = replace(case, tokens=_FEWEST_TOKENS, length=_FEWEST_TOKENS)
    return [tracer.trace(replace(short, micro_batches=count)) for count in (2, 3)]


def _split(two: Counter[Site], three: Counter[Site], divisor: int = 1) -> Split:
    each = {site: three[site] - two[site] for site in two | three}
    once = {site: two[site] - 2 * each[site] for site in each}
    return Split(*({site: size / divisor for site, size in part.items() if size} for part in (once, each)))
