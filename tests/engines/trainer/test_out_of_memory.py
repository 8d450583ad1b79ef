"""The advice after a GPU runs out of memory."""

import pytest
import torch

import engines
from engines.config.run_config import RunConfig
from engines.distributed.mesh import Mesh
from engines.distributed.world import World
from engines.trainer import out_of_memory


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_on_a_gpu_zero2_offload_is_advised_only_where_it_takes_the_gradient_to_the_host(dtype):
    run_config = RunConfig(engines.Settings(), None, dtype, Mesh(World(torch.device("cuda"))))
    advice = out_of_memory.advice(run_config, trains=True)
    assert "zero3_offload" in advice
    assert ("zero2_offload" in advice) == (dtype == torch.float16)


@pytest.mark.parametrize("given", [None, 4096])
def test_on_a_gpu_the_advice_names_the_starting_size_unless_a_size_was_given(given):
    settings = engines.Settings(max_tokens_per_microbatch=given)
    advice = out_of_memory.advice(
        RunConfig(settings, None, torch.bfloat16, Mesh(World(torch.device("cuda")))), trains=True
    )
    assert ("4096 goes back to the size that it started with" in advice) == (given is None)


@pytest.mark.parametrize(("device", "offloads"), [("cuda", False), ("cuda", True), ("cpu", False)])
def test_offloading_activations_is_advised_on_a_gpu_and_blamed_where_it_is_on(device, offloads):
    settings = engines.Settings(offload_activations=offloads)
    advice = out_of_memory.advice(
        RunConfig(settings, None, torch.bfloat16, Mesh(World(torch.device(device)))), trains=True
    )
    assert ("  --offload_activations" in advice) == (device == "cuda" and not offloads)
    assert ("leave out --offload_activations" in advice) == offloads
