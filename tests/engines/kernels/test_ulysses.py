"""However the heads are shared among ranks, each query head meets its own key head."""

import itertools

import pytest
import torch

from engines.kernels.attention.ulysses import share_heads


def add_up(query, key, value, sinks):
    """A kernel whose output shows which heads met."""
    return query + (key + value).repeat_interleave(query.shape[1] // key.shape[1], dim=1) + sinks


def test_each_query_head_meets_its_key_head_and_its_sink():
    for key_heads, group, ranks in itertools.product((1, 2, 3, 8, 10), (1, 3, 4, 7), (2, 3, 4, 8, 16)):
        shares = share_heads(key_heads * group, key_heads, ranks)
        query, key, value = (torch.rand(1, heads) for heads in (key_heads * group, key_heads, key_heads))
        sinks = torch.rand(key_heads * group)
        dealt = query[:, shares.queries], key[:, shares.keys], value[:, shares.keys]
        by_rank = zip(*(states.chunk(ranks, dim=1) for states in dealt), strict=True)
        output = torch.cat([shares.attend(rank, add_up, *own, sinks) for rank, own in enumerate(by_rank)], dim=1)
        assert torch.equal(output[:, shares.outputs], add_up(query, key, value, sinks))


@pytest.mark.parametrize(
    ("heads", "ranks", "share"),
    [((32, 8), 8, (4, 1)), ((32, 8), 16, (2, 1)), ((28, 4), 8, (4, 1)), ((9, 3), 2, (5, 2)), ((9, 3), 4, (3, 1))],
)
def test_a_share_has_few_heads_of_padding(heads, ranks, share):
    shares = share_heads(*heads, ranks)
    assert (shares.queries_per_rank, shares.keys_per_rank) == share
