"""A model without weights takes no memory for them, even while it is built."""

import psutil
import torch
import transformers
from torch import nn

import engines
from engines.models.empty_weights import empty_weights
from engines.models.pretrained import skeleton_of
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
