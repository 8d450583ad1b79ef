"""ZeRO's ranks agree on which steps are tiled, and need no collective for a short one."""

from unittest import mock

import pytest

from engines.backends.zero.tiling import AgreedTiling
from engines.data.dataset import Data
from engines.data.loader import Loader
from engines.data.microbatches import MicroBatchLimits
from engines.data.sampler import Position, Sampler
from engines.kernels.tiling.mlps import TiledMlps
from tests.support import tiny
from tests.support.parity import prepared


@pytest.mark.parametrize(("packing", "largest"), [(True, 11), (False, 14)])
def test_only_a_step_with_a_long_micro_batch_on_some_rank_has_a_collective(packing, largest):
    model = tiny.causal_lm()
    _, collator = prepared(model, packing=packing)
    data = Data([{"input_ids": [1] * length} for length in (10, 7, 4)])
    limits = MicroBatchLimits(100, packed=packing, overhead_tokens=100)
    # The other rank has the two shorter examples.
    step = Loader(data, Sampler(3, 3, seed=0), collator, limits, rank=0, ranks=2).step_at(Position())
    for max_tokens, collectives in (largest, 0), (largest - 1, 1):
        world, tiles = mock.Mock(max=mock.Mock(side_effect=list)), TiledMlps([model.model.layers[0].mlp], max_tokens)
        tiling = AgreedTiling(tiles, None, world, shards_parameters=False)
        world.max.reset_mock()
        with tiling.applied(step):
            assert world.max.call_count == collectives
