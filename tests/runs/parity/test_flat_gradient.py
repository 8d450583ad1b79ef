"""ZeRO-2 reduces once a step where the full fp32 gradient fits, with the same result."""

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import engines
from tests.support import tiny
from tests.support.layouts import train_on
from tests.support.parity import LR, PLAIN, trained
from tests.support.ranks import on_ranks
from tests.support.reference import assert_same_curve, assert_same_weights, plain_training, sgd


def zero2(**options):
    return {"deepspeed": {"zero_optimization": {"stage": 2, "reduce_bucket_size": 10**6, **options}}}


@pytest.mark.parametrize(
    ("ranks", "options", "settings"),
    [
        (2, {}, {}),
        (3, {"round_robin_gradients": True, "parameter_alignment": True}, {}),
        (4, {}, {"tensor_parallel_size": 2}),
    ],
    ids=["plain", "rearranged", "sharded"],
)
def test_one_reduction_a_step_matches_plain_pytorch(ranks, options, settings, tmp_path):
    settings = zero2(**options) | settings | {"max_grad_norm": 0.3}
    model = tiny.causal_lm("llama_tied")
    expected = plain_training(model, tiny.rows(10), batch_size=4, epochs=2, make_optimizer=sgd(LR), max_norm=0.3)
    for history, weights in on_ranks(ranks, trained, "zero2", "llama_tied", 10, tmp_path, settings):
        assert_same_curve(history, expected)
        assert_same_weights(weights, model.state_dict())


class Rebinding(engines.Callback):
    def on_step(self, record, model):
        for parameter in model.parameters():
            parameter.data = parameter.data.clone()


def with_a_frozen_norm():
    model = tiny.causal_lm()
    model.model.norm.weight.register_post_accumulate_grad_hook(lambda weight: setattr(weight, "grad", weight.grad * 0))
    return model


def meddled_with(folder):
    extras = {"callbacks": [Rebinding()]}
    return train_on("zero2", with_a_frozen_norm(), tiny.rows(10), extras, output_dir=folder, **PLAIN).history


def test_a_caller_may_replace_weights_and_gradients_with_other_tensors(tmp_path):
    expected = plain_training(with_a_frozen_norm(), tiny.rows(10), batch_size=4, epochs=2, make_optimizer=sgd(LR))
    assert_same_curve(*on_ranks(1, meddled_with, tmp_path), expected)


class Reduced(TorchDispatchMode):
    values = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        if "allreduce" in str(function):
            # The ranks' messages are all-reduced too, as integers or in float64.
            self.values += sum(tensor.numel() for tensor in arguments[0] if tensor.dtype == torch.float32)
        return function(*arguments, **(keywords or {}))


def gradients_reduced(folder, bucket):
    model, settings = tiny.causal_lm(), {"max_steps": 1, "global_batch_size": 6, "per_device_train_batch_size": 1}
    settings |= {"max_tokens_per_microbatch": None, **zero2(reduce_bucket_size=bucket)}
    with Reduced() as reduced:
        train_on("zero2", model, tiny.rows(1) * 6, output_dir=folder, **PLAIN | settings)
    return reduced.values / model.num_parameters()


@pytest.mark.parametrize(("bucket", "times"), [(10**6, 1), (5000, 3)], ids=["roomy", "tight"])
def test_a_rank_keeps_the_full_gradient_only_if_the_buckets_have_room(bucket, times, tmp_path):
    assert on_ranks(2, gradients_reduced, tmp_path, bucket) == pytest.approx([times] * 2, rel=0.02)


def with_a_loss_that_fails(folder):
    def fail(outputs, labels, model):
        raise ZeroDivisionError(f"on rank {dist.get_rank()}")

    with pytest.raises(ZeroDivisionError):
        engines.train_clm_ds(
            model := tiny.causal_lm(),
            tiny.rows(4),
            engines.Settings(**PLAIN, **zero2(), output_dir=folder),
            loss_fn=fail,
        )
    return [parameter.grad for parameter in model.parameters()]


def test_a_failed_micro_batch_raises_its_own_error_and_leaves_no_gradient(tmp_path):
    assert {gradient for gradients in on_ranks(2, with_a_loss_that_fails, tmp_path) for gradient in gradients} == {None}


def in_bf16(folder, settings):
    """The first step's gradient, by SGD's update, and what the model can do afterwards."""
    model = tiny.causal_lm("llama_tied")
    start = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    one_step = {"bf16": True, "max_steps": 1, "learning_rate": 1.0, "per_device_train_batch_size": 1}
    train_on("zero2", model, tiny.rows(3)[2:] * 32, output_dir=folder, **PLAIN | zero2() | one_step | settings)
    moved = start - torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    model.half()(torch.tensor([[1, 2]])).logits.sum().backward()
    return moved, {parameter.grad.dtype for parameter in model.parameters()}


@pytest.mark.parametrize("fused", [True, False], ids=["fused", "plain"])
def test_bf16_gradients_of_many_micro_batches_are_summed_in_fp32(fused, tmp_path):
    """A bf16 sum of 32 equal terms is off in its third digit. A power of two leaves each term's rounding alone."""
    settings = {"fused_layers": fused, "fused_loss": fused}
    ((one, _),) = on_ranks(1, in_bf16, tmp_path / "one", settings | {"global_batch_size": 1})
    ((many, dtypes),) = on_ranks(1, in_bf16, tmp_path / "many", settings | {"global_batch_size": 32})
    torch.testing.assert_close(many, one, atol=2e-6, rtol=0)
    assert dtypes == {torch.float16}


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [(2, {}), (2, zero2(reduce_bucket_size=5000)), (4, {"tensor_parallel_size": 2})],
    ids=["flat", "in buckets", "sharded"],
)
def test_bf16_follows_plain_pytorch_with_clipped_adamw(ranks, settings, tmp_path):
    """With so large an epsilon, Adam's update shows the scale of the clipped gradient."""
    adam = {"optim": "adamw", "learning_rate": 0.1, "adam_epsilon": 1.0, "max_grad_norm": 0.3, "bf16": True}
    start, model = tiny.causal_lm("llama_tied").state_dict(), tiny.causal_lm("llama_tied")
    expected = plain_training(
        model,
        tiny.rows(10),
        batch_size=4,
        epochs=2,
        make_optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=0.1, eps=1.0, weight_decay=0),
        max_norm=0.3,
    )
    for history, weights in on_ranks(ranks, trained, "zero2", "llama_tied", 10, tmp_path, zero2() | settings | adam):
        assert_same_curve(history, expected, 0.02)
        moved, due = (
            torch.cat([(end[k] - start[k]).flatten() for k in start]) for end in (weights, model.state_dict())
        )
        assert (moved - due).norm() < 0.02 * due.norm()


def with_a_layer_that_runs_twice():
    model = tiny.causal_lm()
    model.model.layers[1].mlp = model.model.layers[0].mlp
    return model


def sharing_a_layer(folder):
    return train_on("zero2", with_a_layer_that_runs_twice(), tiny.rows(10), output_dir=folder, **PLAIN).history


def test_a_layer_may_run_twice_as_in_albert(tmp_path):
    model = with_a_layer_that_runs_twice()
    expected = plain_training(model, tiny.rows(10), batch_size=4, epochs=2, make_optimizer=sgd(LR))
    assert_same_curve(*on_ranks(1, sharing_a_layer, tmp_path), expected)
