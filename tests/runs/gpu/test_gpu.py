"""What only a CUDA device can show: its kernels, fp16, NCCL, streams, bitsandbytes, and running out of its memory.

pytest's own process sees no GPU, and computes what is expected. In a rehearsal (see tests/support/ranks.py)
the same bodies run on the CPU.
"""

import itertools
import resource
import signal

import psutil
import pytest
import torch
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

import engines
from engines.config import precision as precisions
from engines.kernels.attention import packed
from engines.system.host_buffer import HostBuffer
from finetune import cli
from tests.support import adapter_runs, classifier_runs, classifiers, images, plain_peft, sides, tiny
from tests.support.clm_job import flags_for
from tests.support.gpus import (
    TIMEOUT,
    allow_fp16,
    device,
    failed_trials,
    in_precision,
    job_on_a_gpu,
    logged,
    on_gpus,
    wider_qwen,
)
from tests.support.layouts import LAYOUTS, train_on
from tests.support.model_parallel import PIPELINE, SEQUENCE, TENSOR
from tests.support.parity import LR, PLAIN, trained
from tests.support.ranks import IS_REHEARSAL, Ranks, gpu_count, on_ranks
from tests.support.reference import assert_same_curve, assert_same_weights, plain_training, sgd
from tests.support.runs import AUTO, Signal, history, status, train
from tests.support.tickets import tickets, write_csv

pytestmark = pytest.mark.gpu
RANKS = min(max(gpu_count(), 1), 2)
TOLERANCES = {"fp32": 1e-5, "bf16": 0.02, "fp16": 0.02}


def plain_llama():
    model = tiny.causal_lm("llama_tied")
    return model, plain_training(model, tiny.rows(10), batch_size=4, epochs=2, make_optimizer=sgd(LR))


def on_every_layout(folder, settings):
    allow_fp16()
    return {layout: trained(layout, "llama_tied", 10, folder / layout, settings) for layout in LAYOUTS}


@pytest.mark.parametrize("precision", TOLERANCES)
def test_every_layout_on_a_gpu_matches_plain_pytorch_on_the_cpu(precision, tmp_path):
    model, expected = plain_llama()
    for layout, (lines, weights) in on_gpus(RANKS, on_every_layout, tmp_path, in_precision(precision)).items():
        print(layout)
        assert_same_curve(lines, expected, TOLERANCES[precision])
        if precision == "fp32":
            assert_same_weights(weights, model.state_dict())


def model_parallel(folder, settings):
    layouts = [("ddp", TENSOR), ("zero2", TENSOR), ("ddp", PIPELINE), ("zero1", PIPELINE)]
    layouts += [("ddp", SEQUENCE), ("zero3", SEQUENCE)]
    return [
        trained(layout, "llama_tied", 10, folder / str(n), settings | parallelism)[0]
        for n, (layout, parallelism) in enumerate(layouts)
    ]


@pytest.mark.skipif(RANKS < 2, reason="needs two GPUs")
@pytest.mark.parametrize("precision", TOLERANCES)
def test_shards_stages_and_slices_on_gpus_match_plain_pytorch_on_the_cpu(precision, tmp_path):
    for lines in on_gpus(2, model_parallel, tmp_path, in_precision(precision)):
        assert_same_curve(lines, plain_llama()[1], TOLERANCES[precision])


def over_gloo(layout, folder, settings):
    """NCCL takes one rank a GPU."""
    torch.distributed.init_process_group("gloo")
    return {
        precision: trained(layout, "llama_tied", 10, folder / precision, settings | in_precision(precision))[0]
        for precision in ("fp32", "bf16")
    }


@pytest.mark.parametrize(
    ("layout", "settings"),
    [("ddp", {}), ("zero2", {}), ("zero3", {}), ("ddp", TENSOR), ("zero1", PIPELINE)],
    ids=["ddp", "zero2", "zero3", "shards", "stages"],
)
def test_two_ranks_on_one_gpu_match_plain_pytorch(layout, settings, tmp_path):
    for precision, lines in on_gpus(2, over_gloo, layout, tmp_path, settings, env={"LOCAL_RANK": 0}).items():
        assert_same_curve(lines, plain_llama()[1], TOLERANCES[precision])


def masked_attention(query, key, value, lengths, is_causal, window):
    document = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    distance = torch.arange(sum(lengths))[:, None] - torch.arange(sum(lengths))
    distance = distance if is_causal else distance.abs()
    mask = (document[:, None] == document) & (distance >= 0) & (distance < (window or sum(lengths)))
    return scaled_dot_product_attention(query, key, value, mask, enable_gqa=True).transpose(1, 2)


def attention_errors(head_size):
    """Of the output and of each gradient, as a fraction of the norm that the CPU gives in fp32. And the log."""
    # Over 128 tokens, torch may change to another kernel.
    lengths, errors = [150, 1, 23], {}
    inputs = packed.Documents.model_inputs(lengths)
    inputs = {name: value.to(device()) if torch.is_tensor(value) else value for name, value in inputs.items()}
    torch.manual_seed(0)
    with logged() as log:
        for key_heads, is_causal, window in itertools.product((4, 2), (True, False), (None, 40)):
            states = [torch.randn(1, heads, sum(lengths), head_size).bfloat16() for heads in (4, key_heads, key_heads)]
            ours = [state.to(device(), copy=True).requires_grad_() for state in states]
            plain = [state.float().requires_grad_() for state in states]
            rule = {"is_causal": is_causal, "sliding_window": window}
            output, _ = packed.attend(torch.nn.Identity(), *ours, None, **rule, **inputs)
            expected = masked_attention(*plain, lengths, is_causal, window)
            upstream = torch.randn(expected.shape).bfloat16()
            found = (output, *torch.autograd.grad(output, ours, upstream.to(device())))
            right = (expected, *torch.autograd.grad(expected, plain, upstream.float()))
            for name, own, other in zip(("output", "query", "key", "value"), found, right, strict=True):
                errors[key_heads, is_causal, window, name] = ((own.cpu().float() - other).norm() / other.norm()).item()
        return errors, log()


@pytest.mark.parametrize("head_size", [64, 96, 128, 256])
def test_attention_over_a_pack_matches_fp32_forward_and_backward(head_size):
    errors, log = on_gpus(1, attention_errors, head_size)
    assert {case: error for case, error in errors.items() if not error < 0.02} == {}
    assert not failed_trials(log)
    assert IS_REHEARSAL or "Using" in log


def with_default_precision(folder, settings):
    with logged() as log:
        result = train_on("ddp", wider_qwen(), tiny.rows(10), output_dir=folder, bf16=None, **PLAIN | settings)
        return result.history, log(), precisions.has_bf16(device())


@pytest.mark.parametrize("settings", [{}, {"torch_compile": True}], ids=["eager", "compiled"])
def test_bf16_is_the_default_where_the_gpu_has_it_and_every_kernel_passes_its_trial(settings, tmp_path):
    lines, log, has_bf16 = on_gpus(1, with_default_precision, tmp_path, settings)
    expected = plain_training(wider_qwen(), tiny.rows(10), batch_size=4, epochs=2, make_optimizer=sgd(LR))
    assert_same_curve(lines, expected, 0.02)
    assert ("in bf16" in log) == has_bf16
    assert not failed_trials(log)
    assert IS_REHEARSAL or "Using Liger" in log
    assert ("Using torch.compile" in log) == bool(settings)
    assert "uncompiled" not in log


def with_tf32(folder):
    return trained("ddp", "llama_tied", 10, folder, {"tf32": True})[0], torch.get_float32_matmul_precision()


def test_tf32_follows_fp32_and_lasts_only_for_the_run(tmp_path):
    lines, afterwards = on_gpus(1, with_tf32, tmp_path)
    assert_same_curve(lines, plain_llama()[1], 0.005)
    assert afterwards == "highest"


def with_a_scale_that_overflows(folder):
    allow_fp16()
    config = {"zero_optimization": {"stage": 2}, "fp16": {"enabled": True, "initial_scale_power": 24}}
    settings = {"deepspeed": config, "bf16": None, "max_steps": 20}
    train("zero2", folder / "unbroken", settings)
    train("zero2", folder / "resumed", settings | {"resume_from_checkpoint": folder / "unbroken/checkpoint-4"})


def test_fp16_finds_its_loss_scale_and_carries_it_over_a_resume(tmp_path):
    on_gpus(RANKS, with_a_scale_that_overflows, tmp_path)
    unbroken, resumed = history(tmp_path / "unbroken"), history(tmp_path / "resumed")
    assert unbroken[0]["skipped"]
    assert "skipped" not in unbroken[-1]
    assert [line["loss_scale"] for line in resumed] == [line["loss_scale"] for line in unbroken]


def test_a_checkpoint_from_a_gpu_resumes_on_the_cpu(tmp_path):
    on_gpus(RANKS, train, "zero3_offload", tmp_path / "gpu")
    on_ranks(1, train, "ddp", tmp_path / "cpu", {"resume_from_checkpoint": tmp_path / "gpu/checkpoint-4"})
    assert_same_curve(history(tmp_path / "cpu"), history(tmp_path / "gpu"))


def saved_in_the_background(folder):
    train("zero2", folder, {"max_steps": 3, "save_in_background": True})
    buffer, values = HostBuffer(device()), torch.arange(10**6, device=device())
    (copy,) = buffer.copy([values])
    assert torch.equal(copy, torch.arange(10**6))
    assert IS_REHEARSAL or copy.is_pinned()


def test_a_background_save_goes_through_pinned_memory_and_resumes_on_the_cpu(tmp_path):
    on_gpus(1, saved_in_the_background, tmp_path / "gpu")
    settings = {"max_steps": 3, "resume_from_checkpoint": tmp_path / "gpu/checkpoint-2"}
    on_ranks(1, train, "ddp", tmp_path / "cpu", settings)
    assert_same_curve(history(tmp_path / "cpu"), history(tmp_path / "gpu"))


def stopped_and_resumed(layout, folder):
    train(layout, folder / "unbroken", {"bf16": True})
    with pytest.raises(engines.TrainingStopped) as stop:
        train(layout, folder / "resumed", {"bf16": True}, {"callbacks": [Signal(3)]})
    train(layout, folder / "resumed", {"bf16": True, **AUTO})
    return stop.value.signal, stop.value.checkpoint.name


@pytest.mark.parametrize("layout", ["ddp", "zero2"])
def test_a_run_that_a_signal_stops_resumes_on_the_same_curve(layout, tmp_path):
    assert on_gpus(1, stopped_and_resumed, layout, tmp_path) == (signal.SIGTERM, "checkpoint-3")
    assert_same_curve(history(tmp_path / "resumed"), history(tmp_path / "unbroken"), 0.02)


def quantised(folder, bits):
    """A step at learning rate 0 leaves the adapter as it starts."""
    adapter_runs.trained("ddp", folder / "base", folder / "start", {}, bits, {"learning_rate": 0, "max_steps": 1})
    return [
        adapter_runs.trained(layout, folder / "base", folder / layout, {}, bits, {"bf16": True})[0]
        for layout in ("ddp", "zero2")
    ]


def quantised_with_plain_peft(folder, bits):
    model = plain_peft.adapted(folder / "base", folder / "start", bits)
    return plain_training(model, adapter_runs.ROWS, batch_size=4, epochs=1, make_optimizer=sgd(adapter_runs.LR))


@pytest.mark.parametrize("bits", [4, 8])
def test_qlora_follows_plain_peft_on_the_cpu(bits, tmp_path):
    tiny.save_causal_lm(tmp_path / "base", hidden_size=64, intermediate_size=128)
    runs = on_gpus(1, quantised, tmp_path, bits)
    (expected,) = on_ranks(1, quantised_with_plain_peft, tmp_path, bits)
    for lines in runs:
        assert_same_curve(lines, expected, 0.03)


def with_8bit_adamw(folder):
    settings = PLAIN | {"optim": "adamw_8bit", "learning_rate": 1e-3}
    results = [
        train_on(name, wider_qwen(), tiny.rows(10), output_dir=folder / name, **settings) for name in ("ddp", "zero2")
    ]
    return [result.history for result in results]


def test_8bit_adamw_follows_torchs_adamw(tmp_path):
    """bitsandbytes quantises the state only of tensors with 4,096 values or more, which this model has."""

    def adamw(model):
        return torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0)

    expected = [
        line["loss"]
        for line in plain_training(wider_qwen(), tiny.rows(10), batch_size=4, epochs=2, make_optimizer=adamw)
    ]
    assert expected[3] < 0.95 * expected[0]
    for lines in on_gpus(1, with_8bit_adamw, tmp_path):
        assert [line["loss"] for line in lines] == pytest.approx(expected, rel=0.02)


def test_the_clm_job_trains_evaluates_and_generates(tmp_path):
    more = ["--validation_file", tmp_path / "held_out.jsonl", "--sample_answers", 1, "--max_steps", 2]
    (tmp_path / "held_out.jsonl").write_text('{"prompt": "One, two,", "completion": " three."}\n')
    flags = [*flags_for(tmp_path), *more, "--bf16", "true", "--deepspeed", "zero2", "--output_dir", tmp_path / "run"]
    job_on_a_gpu("clm", *flags)
    # A model of random weights is about as good as a guess.
    assert history(tmp_path / "run")[-1]["eval_perplexity"] == pytest.approx(tiny.VOCABULARY, rel=0.3)


def classifiers_in_both_precisions(folder):
    rows = classifiers.rows(9)
    return {
        (precision, packing): classifier_runs.trained(
            "ddp",
            ("bert",),
            rows,
            folder / f"{precision}-{packing}",
            {"packing": packing, **in_precision(precision)},
            {},
        )[0]
        for precision, packing in itertools.product(("fp32", "bf16"), (True, False))
    }


def test_a_classifier_matches_plain_pytorch_packed_and_padded(tmp_path):
    def loss(model, rows):
        return cross_entropy(classifiers.logits_alone(model, rows), classifiers.labels_of(rows))

    expected = classifiers.plain_training(classifiers.classifier(), classifiers.rows(9), loss, lr=classifier_runs.LR)
    for (precision, _), lines in on_gpus(1, classifiers_in_both_precisions, tmp_path).items():
        assert_same_curve(lines, expected, 1e-4 if precision == "fp32" else 0.1)


def test_the_classify_job_learns_with_dropout(tmp_path):
    """With dropout, attention takes another path."""
    setup = sides.Setup.of(tmp_path, **sides.DROPOUT)
    write_csv(tmp_path / "train.csv", tickets(48))
    more = ["--bf16", "true", "--learning_rate", 0.003, "--global_batch_size", 8, "--num_train_epochs", 4]
    job_on_a_gpu("classify", *setup.job, *more, "--output_dir", tmp_path / "run")
    assert history(tmp_path / "run")[-1]["eval_accuracy"] > 0.8


@pytest.mark.parametrize(("name", "precision"), [("resnet", "fp32"), ("resnet", "bf16"), ("vit", "bf16")])
def test_the_vision_job_follows_plain_pytorch(name, precision, tmp_path):
    model = images.load_model(images.save_model(tmp_path / "base", name, classes="abc"))
    expected = images.plain_training(model, images.save_class_folders(tmp_path / "images"))
    flags = {"model_name_or_path": tmp_path / "base", "data_dir": tmp_path / "images", "output_dir": tmp_path / "run"}
    flags |= images.PLAIN | in_precision(precision) | {"freeze_batch_norm": name == "resnet"}
    job_on_a_gpu("vision", *(f"--{flag}={value}" for flag, value in flags.items()))
    assert_same_curve(history(tmp_path / "run"), expected, 1e-4 if precision == "fp32" else 0.1)


def test_the_split_job_follows_one_process(tmp_path):
    setup = sides.Setup.of(tmp_path)
    setup.run("run", *sides.PLAIN, "--split_rank", 0, "--split_layer", 1, gpu=True)
    expected = classifiers.plain_training(
        sides.base_of(setup), setup.rows(), classifiers.loss_of, lr=sides.LR, max_norm=0.3
    )
    assert_same_curve(history(tmp_path / "run"), expected, 1e-4)


def with_no_overcommit(argv):
    """Linux may promise memory that it does not have."""
    if IS_REHEARSAL:
        limit = psutil.Process().memory_info().vms + 2**32
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    return cli.main(argv)


def test_a_job_that_runs_out_of_memory_says_what_to_change(tmp_path):
    """The logits would take 524 GB in one allocation, which fails with no harm to others on the same GPU."""
    sizes = {"vocab_size": 2_000_000, "hidden_size": 8, "num_attention_heads": 1, "num_key_value_heads": 1}
    base = tiny.save_causal_lm(tmp_path / "base", "llama_tied", num_hidden_layers=1, **sizes)
    (tmp_path / "book.txt").write_text("Once upon a time. " * 4000)
    flags = {"model_name_or_path": base, "train_file": tmp_path / "book.txt", "output_dir": tmp_path / "run"}
    flags |= {"max_length": 256, "global_batch_size": 256, "max_tokens_per_microbatch": 2**16, "max_steps": 1}
    flags |= {"fused_loss": False, "bf16": False}
    argv = ["clm", *(f"--{flag}={value}" for flag, value in flags.items())]
    with Ranks(1, with_no_overcommit, argv, gpu=True) as running:
        outcomes, output = running.outcomes(TIMEOUT), running.output()
    assert outcomes == [1], output
    assert "error: out of memory" in output
    assert IS_REHEARSAL or "CUDA out of memory" in output
    assert "--max_tokens_per_microbatch 32768" in output
    assert "Traceback" not in output
    assert status(tmp_path / "run") == "failed"
