"""--torch_compile gives plain PyTorch's curve from one graph, or says why it is off and trains all the same.

Every run is on ranks of its own, since the compiler keeps its graphs for the life of a process.
"""

import logging

import peft
import pytest
import torch
from torch._dynamo.backends.debugging import aot_eager
from torch._dynamo.utils import counters
from torch._inductor import config as inductor_config

import engines
from engines.kernels.compiling import CompiledBlocks
from engines.models import quantised
from tests.support import classifiers, tiny
from tests.support.layouts import deepspeed_config
from tests.support.ranks import on_ranks
from tests.support.reference import assert_same_curve, assert_same_weights, plain_training, sgd, token_losses

LR = 0.05
PLAIN = {"optim": "sgd", "learning_rate": LR, "lr_scheduler_type": "constant", "shuffle": False, "save_steps": 0}
PLAIN |= {"global_batch_size": 4, "num_train_epochs": 1, "max_grad_norm": 0, "max_tokens_per_microbatch": 40}
PLAIN |= {"bf16": False, "torch_compile": True}
ROWS = 14
OFF = "--torch_compile is off, and the model runs uncompiled: "


def llama(lora=False):
    model = tiny.causal_lm(num_hidden_layers=3)
    return peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False)) if lora else model


def without_inductor(graph, inputs, **_):
    return aot_eager(graph, inputs)


def failing_on_blocks(graph, inputs, **_):
    if any(isinstance(value, torch.nn.Parameter) for value in inputs):
        raise RuntimeError("no lowering")
    return graph


def trained(folder, runs, backend=without_inductor, evaluates=False):
    """For each run's settings: its history, its weights, how many graphs it added, and the messages on compiling."""
    if backend is not None:
        torch.compiler.set_stance(force_backend=backend)
    # The trial of the compiler takes a graph too.
    CompiledBlocks.of(llama(), engines.Settings(torch_compile=True), torch.device("cpu"))
    outcomes = []
    for number, settings in enumerate(runs):
        before, messages, handler = counters["stats"]["unique_graphs"], [], logging.Handler()
        handler.emit = lambda record, messages=messages: messages.append(record.getMessage())
        logging.getLogger("engines.kernels.compiling").handlers = [handler]
        model = llama(settings.pop("lora", False))
        attributes = [set(vars(module)) for module in model.modules()]
        train = engines.train_clm_ds if "deepspeed" in settings else engines.train_clm_dist
        result = train(
            model,
            tiny.rows(ROWS),
            engines.Settings(output_dir=folder / str(number), **PLAIN | settings),
            eval_data=tiny.rows(5, seed=1) if evaluates else None,
        )
        if not settings:
            assert [set(vars(module)) for module in model.modules()] == attributes
        weights = result.model and result.model.state_dict()
        outcomes.append((result.history, weights, counters["stats"]["unique_graphs"] - before, " ".join(messages)))
    return outcomes


def assert_like_plain_pytorch(history, weights=None, lora=False):
    model = llama(lora)
    assert_same_curve(history, plain_training(model, tiny.rows(ROWS), batch_size=4, epochs=1, make_optimizer=sgd(LR)))
    if weights is not None:
        assert_same_weights(weights, model.state_dict())
    return model


def trained_with_inductor(folder):
    # Probing the CPU's vector instructions, and compiling for them, would take most of the time.
    inductor_config.cpp.vec_isa_ok = False
    return trained(folder, [{}], None)


def test_inductor_compiles_one_graph_for_all_layers_and_packs(tmp_path):
    """The micro-batches differ in their tokens and documents, and the first is a single document."""
    env = {"TORCHINDUCTOR_COMPILE_THREADS": "1", "TORCHINDUCTOR_CACHE_DIR": tmp_path / "cache"}
    (((history, weights, graphs, said),),) = on_ranks(1, trained_with_inductor, tmp_path, env=env, timeout=600)
    assert (graphs, OFF in said) == (1, False)
    assert_like_plain_pytorch(history, weights)


def test_layouts_that_recompute_share_the_graph_or_say_why_they_have_none(tmp_path):
    layouts = [
        {},
        {"deepspeed": deepspeed_config("zero1")},
        {"deepspeed": deepspeed_config("zero2")},
        {"pipeline_parallel_size": 2},
        {"deepspeed": deepspeed_config("zero3")},
        {"tensor_parallel_size": 2},
    ]
    runs = [layout | {"gradient_checkpointing": True} for layout in layouts]
    # What `accelerate launch --dynamo_backend` sets must not compile the model a second time.
    outcomes, _ = on_ranks(2, trained, tmp_path, runs, env={"ACCELERATE_DYNAMO_BACKEND": "INDUCTOR"})
    histories, _, graphs, said = zip(*outcomes, strict=True)
    for history in histories:
        assert_like_plain_pytorch(history)
    assert graphs == (1, 0, 0, 0, 0, 0)
    assert [OFF in text for text in said] == [False] * 4 + [True] * 2
    assert "ZeRO-3" in said[4] and "tensor parallelism" in said[5]


def test_adapters_train_and_are_evaluated(tmp_path):
    (((history, weights, graphs, _),),) = on_ranks(1, trained, tmp_path, [{"lora": True}], without_inductor, True)
    model = assert_like_plain_pytorch(history, weights, lora=True)
    expected = torch.cat([token_losses(model, row) for row in tiny.rows(5, seed=1)]).mean().item()
    assert [line["eval_loss"] for line in history if "eval_loss" in line] == pytest.approx([expected], rel=1e-5)
    # The first layer, whose input needs no gradient; the others; evaluation.
    assert graphs == 3


def test_bf16_under_zero2_takes_one_graph_and_follows_the_uncompiled_run(tmp_path):
    """There a bf16 parameter has an fp32 `.grad`."""
    run = {"deepspeed": "zero2", "bf16": True}
    ((compiled, uncompiled),) = on_ranks(1, trained, tmp_path, [run, run | {"torch_compile": False}])
    assert (compiled[2], uncompiled[2]) == (1, 0)
    assert_same_curve(compiled[0], uncompiled[0], tolerance=1e-2)


def test_a_quantised_model_is_not_compiled(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("engines"), "propagate", True)
    model = llama().requires_grad_(False)
    quantised.replace_layers(model, 4, excluded=())
    with CompiledBlocks.of(model, engines.Settings(torch_compile=True), torch.device("cpu")).applied() as compiled:
        assert not compiled
    assert OFF + "a compiled block may keep its quantised weights dequantised" in caplog.text


def trained_with_no_compiler(folder, *arguments):
    # Inductor has read CXX by the time that a rank is forked.
    inductor_config.cpp.cxx = (str(folder / "no-compiler"),)
    return trained(folder, *arguments)


@pytest.mark.parametrize(
    ("backend", "reason"), [(None, "it needs a working C++ compiler"), (failing_on_blocks, "failed to compile")]
)
def test_a_run_goes_on_when_the_compiler_fails(backend, reason, tmp_path):
    env, runs = {"TORCHINDUCTOR_CACHE_DIR": tmp_path / "cache"}, [{"gradient_checkpointing": True}]
    (((history, weights, _, said),),) = on_ranks(1, trained_with_no_compiler, tmp_path, runs, backend, env=env)
    assert said.count(OFF) == 1 and reason in said
    assert_like_plain_pytorch(history, weights)


def classified(folder):
    torch.compiler.set_stance(force_backend=without_inductor)
    # Dropout that drops nothing takes an encoder's path, and can be compared.
    model = classifiers.classifier(num_hidden_layers=3, attention_probs_dropout_prob=1e-12)
    result = engines.train_dist(model, classifiers.rows(ROWS), engines.Settings(output_dir=folder, **PLAIN))
    return result.history, counters["stats"]["unique_graphs"]


def test_an_encoder_with_dropout_takes_one_graph_and_keeps_the_hook_in_its_last_block(tmp_path):
    def loss(model, rows):
        return torch.nn.functional.cross_entropy(classifiers.logits_alone(model, rows), classifiers.labels_of(rows))

    ((history, graphs),) = on_ranks(1, classified, tmp_path)
    expected = classifiers.plain_training(
        classifiers.classifier(num_hidden_layers=3), classifiers.rows(ROWS), loss, lr=LR, epochs=1
    )
    assert_same_curve(history, expected)
    # One is the trial's.
    assert graphs == 2
