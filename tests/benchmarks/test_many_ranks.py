"""A save's collectives and its manifest do not grow with the number of ranks."""

from benchmarks import many_ranks
from engines import Settings
from tests.support.ranks import on_ranks

SMALL = {"vocab_size": 512, "hidden_size": 512, "intermediate_size": 512, "num_hidden_layers": 1}


def costs_by_size():
    return {size: many_ranks.measure(size, SMALL, Settings(max_shard_megabytes=2), 2)[0] for size in (16, 512)}


def test_a_save_on_512_ranks_makes_the_collectives_of_one_on_16_and_lists_only_more_files():
    (costs,) = on_ranks(1, costs_by_size)
    assert costs[512].collectives == costs[16].collectives < 20
    assert costs[512].manifest_bytes - costs[16].manifest_bytes < 150 * (512 - 16)
    assert (costs[512].manifests_parsed, costs[512].ranks_read) == (1, 1)
