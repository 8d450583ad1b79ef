"""What a Python caller may hand to the training functions, and what comes back."""

import copy
import os
import random

import pytest
import torch
from safetensors.torch import load_model
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler

import engines
from tests.support import tiny
from tests.support.layouts import train_on
from tests.support.parity import LR, ONE_EPOCH, PLAIN
from tests.support.ranks import on_ranks
from tests.support.reference import assert_same_curve, assert_same_weights, loss_of_each_example, plain_training, sgd

NO_BATCH = {name: value for name, value in PLAIN.items() if name not in ("global_batch_size", "shuffle")}


def train(folder, model=None, data=None, extras=None, **settings):
    settings = engines.Settings(**{"output_dir": folder, "bf16": False, "max_steps": 2, "save_steps": 0} | settings)
    return engines.train_clm(
        model or tiny.causal_lm(), tiny.rows(4) if data is None else data, settings, **extras or {}
    )


def plain(model=None, rows=None, epochs=2):
    model = model or tiny.causal_lm()
    return plain_training(model, rows or tiny.rows(10), batch_size=4, epochs=epochs, make_optimizer=sgd(LR))


def padded(rows):
    def column(values, padding):
        return pad_sequence([torch.tensor(row) for row in values], batch_first=True, padding_value=padding)

    ids = [row["input_ids"] for row in rows]
    mask = column([[1] * len(row) for row in ids], 0)
    return {"input_ids": column(ids, 0), "attention_mask": mask, "labels": column([r["labels"] for r in rows], -100)}


def with_a_loader(folder, options):
    loader = DataLoader(tiny.rows(10), batch_size=2, **options)
    return train_on("zero2", "llama", loader, output_dir=folder, **NO_BATCH).history


@pytest.mark.parametrize("options", [{}, {"collate_fn": padded, "num_workers": 1}, {"drop_last": True}])
def test_a_loaders_batch_size_collator_and_last_batch_are_honoured(options, tmp_path):
    history, _ = on_ranks(2, with_a_loader, tmp_path, options)
    assert_same_curve(history, plain(rows=tiny.rows(8 if "drop_last" in options else 10)))


def test_a_loader_that_shuffles_is_shuffled(tmp_path):
    loaded = train(tmp_path / "loader", data=DataLoader(tiny.rows(10), batch_size=4, shuffle=True))
    listed = train(tmp_path / "list", data=tiny.rows(10), global_batch_size=4)
    assert_same_curve(loaded.history, listed.history)
    assert loaded.history[0]["tokens"] != sum(len(row["input_ids"]) for row in tiny.rows(4))


def test_padding_that_examples_come_with_is_left_out(tmp_path):
    rows = [
        dict(zip(batch, row, strict=True))
        for batch in [padded(tiny.rows(10))]
        for row in zip(*batch.values(), strict=True)
    ]
    assert_same_curve(train(tmp_path, data=rows, **PLAIN, max_steps=-1).history, plain())


def mean_loss(outputs, labels, model):
    return nn.functional.cross_entropy(outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def with_a_loss(layout, folder, loss_fn):
    settings = PLAIN | ONE_EPOCH | {"output_dir": folder}
    return train_on(layout, "llama", tiny.rows(10), {"loss_fn": loss_fn}, **settings).history


@pytest.mark.parametrize("layout", ["ddp", "zero2", "zero3"])
def test_a_callers_mean_is_weighted_by_its_batchs_count(layout, tmp_path):
    assert_same_curve(on_ranks(2, with_a_loss, layout, tmp_path, mean_loss)[0], plain(epochs=1))


@pytest.mark.parametrize("layout", ["ddp", "zero1", "zero2", "zero2_offload", "zero3"])
def test_a_callers_sum_is_divided_by_the_count_of_all_ranks(layout, tmp_path):
    history, _ = on_ranks(2, with_a_loss, layout, tmp_path, loss_of_each_example)
    model, expected = tiny.causal_lm(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=LR)
    for batch in map(dict, DataLoader(tiny.rows(10), batch_size=4, collate_fn=padded)):
        labels = batch.pop("labels")
        total, count = loss_of_each_example(model(**batch), labels, model)
        optimizer.zero_grad()
        (total / count).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), torch.inf)
        optimizer.step()
        expected.append({"loss": total.item() / count, "grad_norm": norm.item()})
    assert_same_curve(history, expected)


class Bigram(nn.Module):
    """No transformers model, and with a part that is frozen and a part that is never used."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding = nn.Embedding(tiny.VOCABULARY, 8).requires_grad_(False)
        self.unused = nn.Linear(3, 3)
        self.head = nn.Linear(8, tiny.VOCABULARY)

    def forward(self, input_ids):
        return Logits(logits=self.head(self.embedding(input_ids)))


class Logits(dict):
    __getattr__ = dict.get


def with_any_module(layout, folder):
    model = Bigram(seed=int(os.environ["RANK"]))
    result = train_on(layout, model, tiny.rows(10), output_dir=folder, **PLAIN)
    assert result.model is model
    return result.history, model.state_dict()


@pytest.mark.parametrize("layout", ["ddp", "zero1", "zero2", "zero3"])
def test_any_module_trains_from_rank_0s_weights_and_comes_back_unsharded(layout, tmp_path):
    model, saved = Bigram(), Bigram(seed=5)
    expected = plain(model)
    for history, weights in on_ranks(2, with_any_module, layout, tmp_path):
        assert_same_curve(history, expected)
        assert_same_weights(weights, model.state_dict())
    load_model(saved, tmp_path / "model.safetensors")
    assert_same_weights(saved.state_dict(), model.state_dict())


def one_after_another(folder):
    model = tiny.causal_lm("llama_tied")
    for number, layout in enumerate(["zero3", "ddp", "zero2", "zero3"]):
        model = train_on(layout, model, tiny.rows(10), output_dir=folder / str(number), **PLAIN | ONE_EPOCH).model
    # It is a plain module again: it can be copied, and run with no other rank.
    return copy.deepcopy(model)(input_ids=torch.tensor([[1, 2, 3]])).logits.detach()


def test_one_module_can_be_trained_again_on_another_backend(tmp_path):
    model = tiny.causal_lm("llama_tied")
    for _ in range(4):
        plain(model, epochs=1)
    expected = model(input_ids=torch.tensor([[1, 2, 3]])).logits
    torch.testing.assert_close(on_ranks(2, one_after_another, tmp_path), [expected] * 2, atol=1e-5, rtol=0)


class FinishOnRank1(engines.Callback):
    def on_step(self, record, model):
        return record["step"] == 2 and os.environ["RANK"] == "1"


def finished_early(folder):
    return train_on(
        "zero2", "llama", tiny.rows(10), {"callbacks": [FinishOnRank1()]}, output_dir=folder, **PLAIN
    ).metrics


def test_a_callback_on_one_rank_finishes_the_run_on_all(tmp_path):
    assert [metrics["step"] for metrics in on_ranks(2, finished_early, tmp_path)] == [2, 2]


def test_the_callers_generators_and_modes_are_left_as_they_were(tmp_path):
    model, rows = tiny.causal_lm("gpt2_dropout").eval(), tiny.rows(4)
    before = torch.get_rng_state(), random.getstate(), model.config._attn_implementation
    train(tmp_path, model, rows)
    assert torch.equal(torch.get_rng_state(), before[0])
    assert (random.getstate(), model.config._attn_implementation, model.training) == (*before[1:], False)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(tiny.rows(4))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"extras": {"optimizer": torch.optim.SGD([torch.zeros(1)])}}, "Pass a factory: optimizer=lambda parameters"),
        ({"data": DataLoader(tiny.rows(4), sampler=WeightedRandomSampler([1] * 4, 4))}, "custom sampler"),
        ({"data": DataLoader(tiny.rows(4)), "shuffle": True}, "the DataLoader's shuffle is false, but Settings"),
        ({"data": Stream()}, "Pass a map-style dataset"),
        ({"data": []}, "train_data has no examples"),
        ({"data": [{"input_ids": [1, 999]}]}, "example 0 has token 999, but the model's vocabulary has 264"),
        ({"data": [{"input_ids": [1, 2], "labels": [2]}]}, "labels are not shifted"),
        ({"model": "gpt2"}, r"engines.Pretrained\(name\), not a str"),
        ({"deepspeed": "zero2"}, "Call train_clm_ds"),
        ({"learning_rate": "fast"}, "--learning_rate must be a number, not 'fast'"),
        ({"extras": {"loss_fn": lambda outputs, labels, model: outputs.logits}}, "must return a mean"),
    ],
)
def test_what_cannot_be_honoured_is_refused(arguments, message, tmp_path):
    with pytest.raises(engines.UsageError, match=message):
        train(tmp_path, **arguments)


def with_an_engine(folder):
    import deepspeed

    train_on("zero1", "llama", tiny.rows(1), output_dir=folder / "first", **PLAIN)
    engine, *_ = deepspeed.initialize(model=tiny.causal_lm(), config={"train_batch_size": 1})
    train(folder / "second", engine)


def test_a_ready_deepspeed_engine_is_refused_with_the_factory_form(tmp_path):
    with pytest.raises(engines.UsageError, match=r"wrapped in a DeepSpeedEngine.*optimizer=lambda parameters"):
        on_ranks(1, with_an_engine, tmp_path)
