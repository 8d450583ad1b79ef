"""However the heads are shared among ranks, each query head meets its own key head."""

import itertools

import pytest
import torch

from engines.kernels.attention.ulysses import share_heads


def test_each_query_head_is_on_one_rank_with_its_key_head():
    for key_heads, group, ranks in itertools.product((1, 2, 3, 8, 10), (1, 3, 4, 7), (2, 3, 4, 8, 16)):
        shares = share_heads(key_heads * group, key_heads, ranks)
        # Heads are numbered from 1, since padding is 0.
        queries, keys = torch.arange(1, key_heads * group + 1)[None], torch.arange(1, key_heads + 1)[None]
        own_queries, own_keys = shares.pad_queries(queries).view(ranks, -1), shares.pad_keys(keys).view(ranks, -1)
        met = own_keys.repeat_interleave(own_queries.shape[1] // own_keys.shape[1], dim=1)
        assert torch.equal(shares.unpad_queries(own_queries.view(1, -1)), queries)
        assert torch.equal(shares.unpad_queries(met.view(1, -1)), keys.repeat_interleave(group, dim=1))


@pytest.mark.parametrize(
    ("heads", "ranks", "share"),
    [((32, 8), 8, (4, 1)), ((32, 8), 16, (2, 1)), ((28, 4), 8, (4, 1)), ((9, 3), 2, (6, 2)), ((9, 3), 4, (3, 1))],
)
def test_a_share_has_few_heads_of_padding(heads, ranks, share):
    shares = share_heads(*heads, ranks)
    assert (shares.queries_per_rank, shares.keys_per_rank) == share
