"""Adapters under tensor parallelism, and on quantised weights that ZeRO-3 shards, train as they do with plain peft."""

import weakref
from dataclasses import dataclass, field
from unittest import mock

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import engines
from engines.backends.zero import quantised_shards
from engines.kernels.tiling.mlps import TILE_TOKENS
from engines.models.adapters.lora import Lora
from engines.models.adapters.source import Adapted
from tests.support import classifiers, plain_peft, preferences, reference, tiny
from tests.support.adapter_runs import LR, PLAIN
from tests.support.layouts import train_on
from tests.support.model_parallel import TENSOR, zero
from tests.support.ranks import on_ranks
from tests.support.reference import assert_same_curve, assert_same_weights

ZERO_3 = zero("zero3")
TILED = {"gradient_checkpointing": True}
# Half of a row is then a whole block of 4-bit values.
WIDE = {"hidden_size": 128, "intermediate_size": 128}
FP4 = {"quant_type": "fp4", "double_quant": False}


@dataclass(frozen=True)
class Case:
    name: str
    layouts: tuple
    """The settings of a run, and of each further run that resumes the one before it, a step later."""
    lora: dict = field(default_factory=dict)
    bits: int | None = None
    changes: dict = field(default_factory=dict)
    job: str = "clm"
    four_bit: dict = field(default_factory=dict)

    def examples(self):
        """The last step has one example, so a second replica has none."""
        return {"clm": tiny.rows, "dpo": preferences.pairs, "classify": classifiers.rows}[self.job](5)

    def train(self, folder, run, settings):
        auto_class = AutoModelForSequenceClassification if self.job == "classify" else AutoModelForCausalLM
        base = engines.Pretrained(folder / "base", auto_class=auto_class)
        source = Adapted(base, Lora(r=4, lora_alpha=16, **self.lora), self.bits, four_bit=self.four_bit)
        train = {"clm": engines.train_clm_ds if "deepspeed" in settings else engines.train_clm_dist}
        train |= {"dpo": engines.train_dpo, "classify": engines.train_dist}
        settings = engines.Settings(**PLAIN | {"bf16": False, "output_dir": folder / run} | settings)
        return train[self.job](source, self.examples(), settings, eval_data=self.examples()[:3]).history

    def prepare(self, folder):
        """A step at learning rate 0 keeps the adapter that one device draws, for the plain loop to start from."""
        build = classifiers.classifier if self.job == "classify" else tiny.causal_lm
        build(self.name, **self.changes).save_pretrained(folder / "base")
        self.train(folder, "start", {"learning_rate": 0, "max_steps": 1})

    def relayed(self, folder):
        for step, settings in enumerate(self.layouts):
            resumed = {"resume_from_checkpoint": folder / f"{step - 1}/checkpoint-{step}"} if step else {}
            history = self.train(folder, str(step), settings | resumed | {"save_steps": 1})
        return history

    def check(self, folder, history):
        def base():
            if self.job == "classify":
                return AutoModelForSequenceClassification.from_pretrained(folder / "base")
            return plain_peft.rounded_base(folder / "base", self.bits, **self.four_bit)

        def loss(model, examples):
            if self.job == "dpo":
                return preferences.plain_loss(model, untrained, examples, range(len(examples)))
            if self.job == "clm":
                return torch.cat([reference.token_losses(model, row) for row in examples]).mean()
            logits = classifiers.logits_alone(model, examples)
            return torch.nn.functional.cross_entropy(logits, classifiers.labels_of(examples))

        untrained, model = base(), PeftModel.from_pretrained(base(), folder / "start", is_trainable=True)
        assert_same_curve(history, classifiers.plain_training(model, self.examples(), loss, lr=LR, epochs=1))
        assert history[-1]["eval_loss"] == pytest.approx(loss(model, self.examples()[:3]).item(), rel=1e-5)
        saved = plain_peft.saved_weights(folder / str(len(self.layouts) - 1))
        assert_same_weights(saved, plain_peft.adapter_weights(model))


def all_relayed(cases, folder):
    """Also gives the most blocks that were gathered at once."""
    buffers, most, gather = [], [0], quantised_shards._all_gather

    def counting(buffer, share, **keywords):
        buffers.append(weakref.ref(buffer.untyped_storage()))
        most.append(sum(each() is not None for each in buffers))
        return gather(buffer, share, **keywords)

    # The ranks' micro-batches then have different numbers of tiles.
    with mock.patch.dict(TILE_TOKENS, cpu=16), mock.patch.object(quantised_shards, "_all_gather", counting):
        return [case.relayed(folder / str(number)) for number, case in enumerate(cases)], max(most)


def check(ranks, cases, folder):
    for number, case in enumerate(cases):
        case.prepare(folder / str(number))
    (histories, most_gathered), *_ = on_ranks(ranks, all_relayed, cases, folder)
    for number, (case, history) in enumerate(zip(cases, histories, strict=True)):
        print(case)
        case.check(folder / str(number), history)
    return most_gathered


def test_tensor_parallelism_matches_plain_peft(tmp_path):
    everything = {"use_dora": True, "use_rslora": True, "token_ids": (258,), "modules_to_save": ("layers.1.mlp",)}
    cases = [
        Case("qwen2", (TENSOR | TILED, zero("zero2") | TENSOR), everything, 4, WIDE),
        Case("llama", (TENSOR,), {"target_modules": ("k_proj", "down_proj")}, 8, {"num_key_value_heads": 1}, "dpo"),
        Case("bert", (TENSOR,), {"use_dora": True}, job="classify"),
        Case("llama", (TENSOR, ZERO_3), {}, 4, WIDE | {"num_hidden_layers": 1}, four_bit=FP4),
    ]
    check(2, cases, tmp_path)


def test_zero3_shards_quantised_weights_and_matches_plain_peft(tmp_path):
    experts = {"target_modules": ("q_proj", "w1", "w2", "w3")}
    cases = [
        Case("llama", (ZERO_3,), {"use_dora": True, "target_modules": ("v_proj",)}, 4, {"num_hidden_layers": 4}, "dpo"),
        Case("mixtral", (ZERO_3 | TILED, ZERO_3 | {"sequence_parallel_size": 2}), experts, 8),
    ]
    # Two, and one that gloo's thread may not have let go of yet. A backward pass that kept them would have all four.
    assert check(2, cases, tmp_path) in (2, 3)


def dropout_masks(folder):
    model, masks = get_peft_model(tiny.causal_lm(), LoraConfig(lora_dropout=0.5, target_modules="all-linear")), {}
    for name, layer in model.get_base_model().model.layers[1].named_modules():
        if isinstance(layer, torch.nn.Dropout):
            layer.register_forward_hook(lambda _, __, output, name=name: masks.update({name: output == 0}))
    train_on("ddp", model, tiny.rows(1), output_dir=folder, **PLAIN | TENSOR)
    return masks


def test_the_shards_dropout_masks_make_up_one_mask(tmp_path):
    first, second = on_ranks(2, dropout_masks, tmp_path)
    assert len(first) == 7
    assert {name.split(".")[1] for name in first if not first[name].equal(second[name])} == {"o_proj", "down_proj"}
