"""ZeRO-3's settings for a model whose quantised weights DeepSpeed cannot see."""

from torch import nn

from engines.backends.zero.quantised_shards import scale_reuse_distance
from engines.models.quantised_linear import FourBitLinear


def test_the_reuse_distance_counts_quantised_weights():
    def scaled(model, **config):
        scale_reuse_distance(config, model)
        return config

    adapter = nn.Linear(10, 1, bias=False)
    model = nn.Sequential(FourBitLinear(nn.Linear(99, 10, bias=False)), adapter)
    assert scaled(model) == {"stage3_max_reuse_distance": 10**7}
    assert scaled(model, max_reuse_distance=1e3) == {"max_reuse_distance": 10}
    assert scaled(adapter) == {}
