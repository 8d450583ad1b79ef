"""What sequence parallelism cannot compute is refused by name, before any weights load."""

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaForCausalLM

import engines
from engines.distributed.mesh import Mesh
from engines.distributed.world import World
from engines.errors import UsageError
from engines.objectives.causal_lm.objective import CausalLM
from engines.objectives.custom_metrics import CustomMetrics
from tests.support import tiny
from tests.support.reference import loss_of_each_example
from tests.support.stock_configs import config_of


class Shifting(LlamaForCausalLM):
    """Adds a trace of the token before, within each document, so it can be packed."""

    def forward(self, input_ids, position_ids=None, **keywords):
        embedded = self.get_input_embeddings()(input_ids)
        positions = torch.arange(input_ids.shape[1])[None] if position_ids is None else position_ids
        embedded = embedded + 1e-7 * embedded.roll(1, dims=1) * (positions > 0)[..., None]
        return super().forward(inputs_embeds=embedded, position_ids=position_ids, **keywords)


class Counting(LlamaForCausalLM):
    """Counts positions by itself, which RoPE's relative ones hide in a packed row."""

    def forward(self, input_ids, position_ids=None, **keywords):
        return super().forward(input_ids, **keywords)


def prepare(model, objective=None, *, has_collator=False, **settings):
    settings = engines.Settings(sequence_parallel_size=2, **settings)
    return (objective or CausalLM()).prepare(model, settings, torch.device("cpu"), has_collator=has_collator)


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: Shifting(config_of("llama")), "Shifting mixes tokens outside attention"),
        (lambda: Counting(config_of("llama")), "Counting gives a token other outputs in a slice"),
        (
            lambda: AutoModelForCausalLM.from_config(config_of("lfm2", layer_types=["conv", "full_attention"])),
            "Lfm2ForCausalLM has layers that do not keep packed documents apart",
        ),
    ],
    ids=["shifted tokens", "own positions", "convolution"],
)
def test_a_model_that_needs_the_complete_row_outside_attention_is_refused(build, reason):
    with torch.device("meta"):
        model = build()
    with pytest.raises(UsageError, match=f"--sequence_parallel_size cannot be used: {reason}"):
        prepare(model)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"objective": CausalLM(loss_of_each_example)}, "loss_fn"),
        ({"objective": CausalLM(custom_metrics=CustomMetrics(dict))}, "compute_metrics"),
        ({"has_collator": True}, "the caller's collator"),
        ({"packing": False}, "--packing is false"),
    ],
)
def test_a_callers_code_that_needs_complete_examples_is_refused(arguments, reason):
    with pytest.raises(UsageError, match=f"--sequence_parallel_size cannot be used: .*{reason}"):
        prepare(tiny.causal_lm(), **arguments)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "--sequence_parallel_size 2 needs 2 ranks"),
        ({"tensor_parallel_size": 2}, "--sequence_parallel_size and --tensor_parallel_size do not combine"),
        ({"pipeline_parallel_size": 2}, "--sequence_parallel_size and --pipeline_parallel_size do not combine"),
    ],
)
def test_a_mesh_that_cannot_be_made_is_refused(settings, message):
    with pytest.raises(UsageError, match=message):
        Mesh.of(engines.Settings(sequence_parallel_size=2, **settings), World(torch.device("cpu")))
