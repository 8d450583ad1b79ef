"""The order of examples, and how a step is split into micro-batches."""

from hypothesis import given, settings
from hypothesis import strategies as st

from engines.data.microbatches import MicroBatchLimits, assign_micro_batches
from engines.data.sampler import Permutation, Position, Sampler

seeded = settings(derandomize=True, deadline=None, database=None)


@seeded
@given(st.integers(1, 300), st.integers(1, 40), st.integers(0, 2**32), st.integers(0, 5))
def test_an_epoch_holds_each_example_once(size, batch_size, seed, epoch):
    order = Sampler(size, batch_size, seed, shuffle=True)
    steps = [order.examples_at(order.advanced(Position(epoch), step)) for step in range(order.steps_per_epoch)]
    assert sorted(index for step in steps for index in step) == list(range(size))
    assert order.advanced(Position(epoch), len(steps)) == Position(epoch + 1)


def test_every_example_is_equally_likely_to_come_first():
    from scipy.stats import chisquare

    firsts = [Permutation(10, 0, epoch)[0] for epoch in range(2000)]
    assert chisquare([firsts.count(index) for index in range(10)]).pvalue > 0.01


@seeded
@given(
    st.lists(st.integers(1, 200), min_size=1, max_size=60),
    st.integers(1, 5),
    st.builds(MicroBatchLimits, st.integers(1, 400), st.none() | st.integers(1, 8), st.booleans(), st.integers(0, 64)),
)
def test_a_step_is_split_evenly_and_within_the_limits(lengths, ranks, limits):
    plans = assign_micro_batches(lengths, ranks, limits)
    assert sorted(index for plan in plans for micro in plan for index in micro) == list(range(len(lengths)))
    assert len({len(plan) for plan in plans}) == 1
    loads = [sum(lengths[index] for micro in plan for index in micro) for plan in plans]
    assert max(loads) - min(loads) <= max(lengths)
    for sizes in ([lengths[index] for index in micro] for plan in plans for micro in plan if len(micro) > 1):
        assert len(sizes) <= (limits.examples or len(sizes))
        assert (sum(sizes) if limits.packed else max(sizes) * len(sizes)) <= limits.tokens
