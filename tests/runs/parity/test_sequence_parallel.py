"""Sequence parallelism gives the gradient of plain PyTorch, which sees one complete example at a time.

Examples have from 2 to 60 tokens, so rows have odd lengths, fewer tokens than ranks, and slices with no target.
"""

from dataclasses import dataclass, field

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from engines.kernels.tiling.mlps import TILE_TOKENS
from tests.support import preferences, tiny
from tests.support.layouts import train_on
from tests.support.model_parallel import SEQUENCE
from tests.support.ranks import on_ranks
from tests.support.reference import token_losses
from tests.support.stock_configs import EXPERTS, WINDOW, config_of

# So large that the weights' rounding hides nothing of the gradient.
LR = 1024
ONE_STEP = {"optim": "sgd", "learning_rate": LR, "lr_scheduler_type": "constant", "max_grad_norm": 0, "max_steps": 1}
ONE_STEP |= {"global_batch_size": 7, "shuffle": False, "max_tokens_per_microbatch": 50, "save_steps": 0}
RECOMPUTED, FULL_LOGITS, ALONE = (
    {"gradient_checkpointing": True},
    {"fused_loss": False},
    {"max_tokens_per_microbatch": 1},
)
OFFLOADED = RECOMPUTED | {"offload_activations": True}
SMOLLM2_HEADS = {"hidden_size": 72, "num_attention_heads": 9, "num_key_value_heads": 3}
# Only the longest example is past the limit, and none of its slices is.
DYNAMIC_ROPE = {"max_position_embeddings": 40, "rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}


@dataclass
class Case:
    layout: str
    model_type: str
    changes: dict = field(default_factory=dict)
    settings: dict = field(default_factory=dict)
    loss_type: tuple = ()
    lora: bool = False

    def model(self, seed=0):
        """With small weights, attention would be so uniform that a wrong key or position made no difference."""
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(config_of(self.model_type, initializer_range=0.2, **self.changes))
        return peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False)) if self.lora else model

    def examples(self):
        return preferences.examples_for(self.loss_type, 7) if self.loss_type else tiny.rows(7)

    def train(self, **settings):
        settings = ONE_STEP | settings | self.settings
        if not self.loss_type:
            return train_on(self.layout, self.model(), self.examples(), **settings)
        options = {"loss_type": self.loss_type, "ref_model": None if "orpo" in self.loss_type else self.model(seed=1)}
        return preferences.train_on(self.layout, self.model(), self.examples(), options, **settings)

    def plain_loss(self, model):
        if self.loss_type:
            return preferences.plain_loss(model, self.model(seed=1), self.examples(), range(7), self.loss_type)
        # Dynamic RoPE remembers the longest input so far.
        rows = sorted(self.examples(), key=lambda row: len(row["input_ids"]))
        return torch.cat([token_losses(model, row) for row in rows]).mean()


def step_each(cases, size, folder):
    # With gradient checkpointing, the longer slices then go through the MLPs in tiles.
    TILE_TOKENS["cpu"] = 6
    results = (case.train(sequence_parallel_size=size, output_dir=folder / str(n)) for n, case in enumerate(cases))
    return [(result.history[0], result.model.state_dict()) for result in results]


def assert_plain_gradients(ranks, cases, folder):
    """The ranks make one group, unless a case's settings say otherwise."""
    outcomes = on_ranks(ranks, step_each, cases, ranks, folder)
    for case, by_rank in zip(cases, zip(*outcomes, strict=True), strict=True):
        model = case.model()
        loss = case.plain_loss(model)
        loss.backward()
        trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in trained.values()])
        for record, weights in by_rank:
            assert (record["loss"], record["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-5), case
            for name, parameter in trained.items():
                gradient = (parameter.detach() - weights[name]) / LR
                assert (gradient - parameter.grad).norm() <= 1e-5 * parameter.grad.norm(), (case, name)


def test_two_slices_give_plain_pytorchs_gradient(tmp_path):
    cases = [
        Case("ddp", "llama", SMOLLM2_HEADS | DYNAMIC_ROPE),
        Case("zero1", "gemma2", {"attn_logit_softcapping": 2.0}, FULL_LOGITS),
        Case("zero2_offload", "gpt_oss", WINDOW | EXPERTS | SMOLLM2_HEADS),
        Case("zero3_offload", "llama", {"tie_word_embeddings": True}, RECOMPUTED, lora=True),
        Case("ddp", "mistral", {"sliding_window": 6}, loss_type=("sigmoid", "sft")),
        Case("zero2", "llama", SMOLLM2_HEADS, FULL_LOGITS, loss_type=("orpo",)),
    ]
    assert_plain_gradients(2, cases, tmp_path)


def test_four_ranks_give_it_as_four_slices_and_as_two_replicas_of_two(tmp_path):
    cases = [
        Case(
            "zero3",
            "mistral",
            SMOLLM2_HEADS | {"sliding_window": 6},
            OFFLOADED | ALONE,
        ),
        Case("zero3", "llama", settings=SEQUENCE | OFFLOADED),
        # Seven examples that run alone leave one replica with a dummy micro-batch.
        Case("zero2", "llama", settings=SEQUENCE | ALONE, loss_type=("kto",)),
    ]
    assert_plain_gradients(4, cases, tmp_path)


def bytes_kept_for_the_backward_pass(folder):
    rows, totals = [{"input_ids": list(range(256)) * 4}], []
    for size in (1, 2):
        # The proportions of Llama 3.
        model, kept = tiny.causal_lm(intermediate_size=112, num_key_value_heads=1), {}

        def keep(tensor, kept=kept):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        saving = torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor)
        model.register_forward_pre_hook(lambda *_, saving=saving: saving.__enter__())
        model.register_forward_hook(lambda *_, saving=saving: saving.__exit__())
        train_on("ddp", model, rows, output_dir=folder / str(size), max_steps=1, sequence_parallel_size=size)
        totals.append(sum(storage.nbytes() for storage in kept.values()))
    return totals


def test_a_rank_of_two_keeps_at_most_six_tenths_of_the_activations(tmp_path):
    for complete, sliced in on_ranks(2, bytes_kept_for_the_backward_pass, tmp_path):
        assert 0.5 * complete < sliced <= 0.6 * complete
