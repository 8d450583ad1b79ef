"""A model without weights takes no memory for them, even while it is built."""

import psutil
import torch
import transformers
from torch import nn

import engines
from engines.models.empty_weights import empty_weights
from engines.models.loading import load_model
from engines.models.pretrained import skeleton_of
from engines.models.rnn_adapter import drop_weak_references
from tests.support import families


def test_llama4s_experts_are_never_allocated(tmp_path):
    sizes = {"num_local_experts": 16, "intermediate_size": 2**16}
    transformers.AutoConfig.for_model("llama4_text", **families.CONFIGS["llama4_text"] | sizes).save_pretrained(
        tmp_path
    )
    source, process, resident = engines.Pretrained(tmp_path), psutil.Process(), []
    skeleton_of(source)
    with nn.modules.module.register_module_parameter_registration_hook(
        lambda *_: resident.append(process.memory_info().rss)
    ):
        experts = skeleton_of(source).model.layers[0].feed_forward.experts
    assert max(resident) - resident[0] < experts.gate_up_proj.nbytes / 10


def test_a_large_buffer_of_zeros_has_its_values():
    with empty_weights():
        module = nn.Module()
        module.register_buffer("table", torch.zeros(2**11, 2**11, dtype=torch.int64))
        module.table[3] += 7
    expected = torch.zeros(2**11, 2**11, dtype=torch.int64).index_fill(0, torch.tensor(3), 7)
    torch.testing.assert_close(module.table, expected, check_stride=True)


def test_a_stored_buffer_that_is_shaped_like_a_parameter_loads(tmp_path):
    config = transformers.IBertConfig(vocab_size=8, hidden_size=12, intermediate_size=8, num_hidden_layers=1)
    model = transformers.IBertForSequenceClassification(config)
    model.ibert.embeddings.word_embeddings.weight_integer.fill_(3)
    model.save_pretrained(tmp_path)
    source = engines.Pretrained(tmp_path, auto_class=transformers.AutoModelForSequenceClassification)
    torch.testing.assert_close(load_model(source, torch.device("cpu")).state_dict(), model.state_dict())


def test_the_empty_weights_of_an_lstm_can_be_swapped_for_real_ones():
    loaded, inputs = nn.LSTM(2, 2), torch.ones(3, 2)
    with empty_weights():
        lstm = nn.LSTM(2, 2)
    drop_weak_references(lstm)
    for empty, real in zip(lstm.parameters(), loaded.parameters(), strict=True):
        torch.utils.swap_tensors(empty, nn.Parameter(real.detach()))
    torch.testing.assert_close(lstm(inputs), loaded(inputs))
