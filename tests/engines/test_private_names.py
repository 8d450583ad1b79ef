"""The unpublished names of transformers that its adapter leans on. If a release changes one, this says which."""

import pytest
import torch

from engines.models import transformers_adapter
from tests.support import tiny


def test_transformers_has_what_the_adapter_reads():
    model = tiny.causal_lm("llama_tied")
    assert transformers_adapter.tied_copies(model) == {"lm_head.weight"}
    with transformers_adapter.using_attention(model, "eager"):
        assert model(torch.tensor([[1, 2]]), output_attentions=True).attentions[0].shape == (1, 4, 2, 2)
    assert transformers_adapter.attention_of(model) == "sdpa"
    mixture = tiny.causal_lm("mixtral")
    transformers_adapter.use_portable_kernels(mixture.config)
    with torch.profiler.profile() as profile:
        mixture(torch.tensor([[1, 2]]))
    assert not [event.name for event in profile.events() if "grouped_mm" in event.name]
    layer = torch.nn.Linear(100, 100)
    transformers_adapter.initialise(model, layer)
    assert layer.weight.std().item() == pytest.approx(model.config.initializer_range, rel=0.05)
