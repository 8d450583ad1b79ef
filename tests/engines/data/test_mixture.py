"""Which source, and which of its examples, stands at each place of a mixture."""

from collections import Counter

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from engines.data.mixture import Interleaving, Mixture, MixtureSampler
from engines.data.sampler import Position

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=40)


def draws_of(mixture, steps, batch_size=7, seed=0):
    sampler = MixtureSampler(
        len(mixture), batch_size, seed, shuffle=True, interleaving=mixture.interleaving, starts=mixture.starts
    )
    return [draw for step in range(steps) for draw in sampler.draws_at(sampler.advanced(Position(), step))]


@seeded
@given(st.lists(st.floats(1e-3, 100) | st.integers(1, 13), min_size=1, max_size=40), st.integers(0, 10**12))
def test_shares_hold_to_one_point_over_any_300_examples(weights, first):
    interleaving = Interleaving(weights)
    located = [interleaving.locate(place) for place in range(first, first + 900)]
    is_source = np.array([source for source, _ in located])[:, None] == np.arange(len(weights))
    so_far = np.vstack([np.zeros(len(weights), int), is_source.cumsum(axis=0)])
    assert np.abs((so_far[300:] - so_far[:-300]) / 300 - np.array(weights) / sum(weights)).max() <= 0.01
    before = interleaving.counts(first)
    assert [earlier for _, earlier in located] == [before[s] + so_far[n, s] for n, (s, _) in enumerate(located)]


def test_only_the_ratios_of_the_weights_matter():
    first, second = Interleaving([3, 1, 1]), Interleaving([0.3, 0.1, 0.1])
    assert [first.locate(place) for place in range(50)] == [second.locate(place) for place in range(50)]


def test_each_source_goes_through_its_own_epochs():
    mixture = Mixture({"large": range(100, 140), "small": range(3)}, [1, 3])
    draws = draws_of(mixture, steps=60)
    for source, dataset in enumerate(mixture.sources.values()):
        own = [draw for draw in draws if draw.source == source]
        epochs = [own[start : start + len(dataset)] for start in range(0, len(own) - len(dataset), len(dataset))]
        orders = [tuple(mixture[draw.example] for draw in epoch) for epoch in epochs]
        assert all(sorted(order) == list(dataset) for order in orders)
        assert len(set(orders)) > 1
        assert [{draw.epoch for draw in epoch} for epoch in epochs] == [{number} for number in range(len(epochs))]


def test_the_order_depends_on_the_seed_and_not_on_the_batch_size():
    mixture = Mixture({"a": range(20), "b": range(11)}, [2, 1])
    by_one, by_seven, other = (
        [draw.example for draw in draws_of(mixture, 90, size, seed)][:90] for size, seed in ((1, 0), (7, 0), (7, 1))
    )
    assert by_one == by_seven != other


@seeded
@given(st.lists(st.integers(1, 30), min_size=2, max_size=6))
def test_with_no_weights_an_epoch_holds_each_example_once(sizes):
    mixture = Mixture({str(number): range(size) for number, size in enumerate(sizes)})
    seen = Counter(draw.example for draw in draws_of(mixture, steps=2 * sum(sizes), batch_size=1))
    assert seen == dict.fromkeys(range(sum(sizes)), 2)
