"""When ZeRO-2 keeps an unsharded fp32 gradient on each GPU."""

import pytest
import torch

import engines
from engines.config.deepspeed_json import DeepSpeedJson, flat_gradient_fits


@pytest.mark.parametrize(
    ("billions", "replicas", "gigabytes", "changes", "fits"),
    [
        (8, 1, 80, {}, True),
        (1.5, 8, 80, {}, True),
        (1.5, 8, 0, {}, False),
        (1.5, 2, 24, {}, False),
        (8, 8, 80, {}, False),
        (1.5, 8, 80, {"communication_data_type": "bf16"}, False),
        (1.5, 1, 80, {"zero_optimization": {"stage": 2, "cpu_offload": True}}, False),
    ],
)
def test_a_gpu_keeps_the_full_gradient_only_with_room_to_spare(billions, replicas, gigabytes, changes, fits):
    given = DeepSpeedJson.load({**DeepSpeedJson.load("zero2").content, **changes})
    config = given.for_engine(engines.Settings(), torch.bfloat16, torch.device("cuda"), 1024)
    assert flat_gradient_fits(config, torch.bfloat16, int(billions * 1e9), 0, replicas, gigabytes * 1e9) == fits
