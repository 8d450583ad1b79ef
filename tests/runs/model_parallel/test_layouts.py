"""What each rank holds, what stays equal between ranks, and which layouts are refused."""

import pytest
import torch

import engines
from tests.support import classifiers, plain_peft, tiny
from tests.support.clm_job import ROOT
from tests.support.model_parallel import PIPELINE, TENSOR, Case, zero
from tests.support.ranks import on_ranks, run_command
from tests.support.reference import assert_same_curve, assert_same_weights
from tests.support.runs import history, train


class Held(engines.Callback):
    """The parameters that have memory on this rank, after the last step."""

    def on_step(self, record, model):
        self.tensors = {name: p.detach().clone() for name, p in model.named_parameters() if not p.is_meta}


def held_under(case, folder, model=None):
    case.train(folder, model, callbacks=[held := Held()])
    return held.tensors


def held_of_a_folder(folder):
    cases = [Case("llama", parallelism) for parallelism in (TENSOR, PIPELINE, PIPELINE | {"pipeline_layers": (1, 3)})]
    return [held_under(case, folder / str(n), engines.Pretrained(folder / "base")) for n, case in enumerate(cases)]


def test_each_ranks_parameter_bytes_shrink_as_they_should(tmp_path):
    tiny.save_causal_lm(tmp_path / "base", num_hidden_layers=4)
    table, norm, matrices = 4 * tiny.VOCABULARY * 32, 4 * 32, 4 * 32 * (32 + 16 + 16 + 32 + 3 * 48)
    layer = matrices + 2 * norm
    sizes = [
        [sum(t.nbytes for t in held.values()) for held in rank] for rank in on_ranks(2, held_of_a_folder, tmp_path)
    ]
    sharded = 2 * table + norm + 4 * (matrices // 2 + 2 * norm)
    # The output layer costs a little more than a layer here, so the balanced stages have three layers and one.
    assert sizes[0] == [sharded, table + 3 * layer, table + layer]
    assert sizes[1] == [sharded, layer + norm + table, 3 * layer + norm + table]


def with_dropout(folder):
    dropout = {"hidden_dropout_prob": 0.2, "attention_probs_dropout_prob": 0.5}
    case = Case("classify bert", TENSOR | {"optim": "adamw", "gradient_checkpointing": True}, dropout)
    model, dropped = case.model(), []
    # The first token's heads are all the same, but for the dropout within them.
    first = model.bert.encoder.layer[0].attention.self
    for projection in (first.query, first.key, first.value):
        projection.weight.data[:] = projection.weight.data[:8].repeat(4, 1)
    first.register_forward_hook(lambda _, __, output: dropped.append(output[0].detach()))
    return held_under(case, folder, model), dropped[0]


def test_with_dropout_on_replicated_weights_stay_equal_and_heads_drop_apart(tmp_path):
    (first, first_heads), (second, second_heads) = on_ranks(2, with_dropout, tmp_path)
    start = classifiers.classifier().state_dict()
    replicated = [name for name in first if first[name].shape == start[name].shape]
    assert any("LayerNorm" in name for name in replicated)
    for name in replicated:
        assert torch.equal(first[name], second[name]), name
        assert not torch.equal(first[name], start[name]), name
    assert not torch.allclose(first_heads, second_heads)


def in_bf16(cases, folder):
    return [case.train(folder / str(number)).history for number, case in enumerate(cases)]


def test_bf16_follows_fp32(tmp_path):
    layouts = (TENSOR, TENSOR | zero("zero1"), TENSOR | zero("zero2"), PIPELINE)
    cases = [Case("qwen", layout | {"bf16": True, "max_grad_norm": 0.3}) for layout in layouts]
    for lines in on_ranks(2, in_bf16, cases, tmp_path)[0]:
        assert_same_curve(lines, cases[0].expected()[1], tolerance=0.02)


def one_after_another(folder):
    for number, (layout, parallelism) in enumerate(
        [("zero2", TENSOR), ("zero2", {}), ("ddp", PIPELINE), ("zero3", {})]
    ):
        train(layout, folder / str(number), parallelism)


def test_a_process_can_train_on_one_layout_after_another(tmp_path):
    on_ranks(2, one_after_another, tmp_path)
    for number in "123":
        assert_same_curve(history(tmp_path / number), history(tmp_path / "0"))


ADAPTERS = {
    "new rows": ["--added_special_tokens", "<|a|>", "--freeze_embeddings"],
    "quantised": ["--load_in_4bit", "--use_dora"],
    "none in the first stage": ["--lora_target_modules", "layers.1.mlp.up_proj", "--gradient_checkpointing"],
}


@pytest.mark.parametrize("flags", ADAPTERS.values(), ids=ADAPTERS)
def test_a_pipeline_with_lora_matches_one_process(flags, tmp_path):
    base = tiny.save_causal_lm(tmp_path / "base", "llama_tied", hidden_size=64, vocab_size=257)
    job = ["clm", "--model_name_or_path", base, "--train_file", ROOT / "data/clm_train.jsonl", "--use_peft", *flags]
    job += ["--max_train_samples", 6, "--max_length", 200, "--global_batch_size", 4, "--bf16", "false"]
    job += ["--optim", "sgd", "--learning_rate", 0.5, "--num_train_epochs", 2]
    assert run_command(1, *job, "--output_dir", tmp_path / "one")[0] == [0]
    assert run_command(2, *job, "--output_dir", tmp_path / "two", "--pipeline_parallel_size", 2)[0] == [0, 0]
    assert_same_curve(history(tmp_path / "two"), history(tmp_path / "one"))
    assert_same_weights(*(plain_peft.saved_weights(tmp_path / name) for name in ("two", "one")))


def with_a_callers_losses(folder):
    def spoilt(outputs, labels, model):
        return torch.nn.functional.cross_entropy(outputs.logits, labels) * (torch.nan if len(steps) == 1 else 1)

    def penalty(outputs, labels, model):
        return outputs.logits.sum() + sum(parameter.square().sum() for parameter in model.parameters())

    class Counting(engines.Callback):
        def on_step(self, record, model):
            steps.append(record)

    histories = []
    for number, parallelism in enumerate(({}, TENSOR, PIPELINE)):
        steps = []
        histories.append(
            Case("classify bert", parallelism)
            .train(folder / str(number), loss_fn=spoilt, callbacks=[Counting()])
            .history
        )
    with pytest.raises(engines.UsageError, match=r"loss_fn reads bert\.embeddings"):
        Case("classify bert", PIPELINE).train(folder / "penalty", loss_fn=penalty)
    with pytest.raises(engines.UsageError, match="sets output_hidden_states"):
        Case("classify bert", PIPELINE, {"output_hidden_states": True}).train(folder / "hidden")
    return histories


def test_all_ranks_skip_a_spoilt_step_and_a_loss_that_reads_other_stages_is_refused(tmp_path):
    (data_parallel, *others), _ = on_ranks(2, with_a_callers_losses, tmp_path)
    for lines in others:
        assert [line["step"] for line in lines if line.get("skipped")] == [2]
        assert_same_curve(lines[2:], data_parallel[2:])


REFUSED = {
    "--tensor_parallel_size 3": "needs 3 ranks",
    "--tensor_parallel_size 2 --model_name_or_path {}/odd": "the model's 3 key/value heads. Use a size of 3",
    "--tensor_parallel_size 2 --model_name_or_path {}/gpt2": "has no base_model_tp_plan",
    "--tensor_parallel_size 2 --use_peft --load_in_4bit --model_name_or_path {}/whole": "inside a block of 64 4-bit",
    "--freeze_embeddings --added_tokens a1 a2 a3 a4 a5 a6 a7 a8 --model_name_or_path {}/whole": "tokens unlearned",
    "--tensor_parallel_size 2 --deepspeed zero3": "Use --deepspeed zero2 or zero1",
    "--tensor_parallel_size 2 --pipeline_parallel_size 2": "do not combine",
    "--pipeline_parallel_size 2 --deepspeed zero2": "does not combine with ZeRO-2.*Use --deepspeed zero1",
    "--pipeline_parallel_size 2 --deepspeed zero3": "does not combine with ZeRO-3",
    "--pipeline_parallel_size 2 --model_name_or_path {}/shallow": "more stages than the model's 1 layers",
    "--tensor_parallel_size 2 --model_name_or_path {}/mixtral": "MixtralForCausalLM: it is a mixture of experts",
    "--pipeline_parallel_size 2 --pipeline_layers 1 2": "add up to the model's 2 layers, such as 1 1",
    "--pipeline_parallel_size 2 --pipeline_layers 2 0": "at least 1 each",
    "--pipeline_layers 1 1": "needs --pipeline_parallel_size 2",
    "--activation_compression delta": "Set --pipeline_parallel_size",
    "--forward_bits 9": "at most 8",
}


def refusals(folder):
    from finetune import clm

    job = f"--model_name_or_path {folder}/base --train_file {ROOT}/data/clm_train.jsonl --output_dir {folder}/run"
    for flags, message in REFUSED.items():
        with pytest.raises(engines.UsageError, match=message):
            clm.main(f"{job} --max_train_samples 4 {flags.format(folder)}".split())
    job += f" --max_train_samples 4 --model_name_or_path {folder}/whole --pipeline_parallel_size 2"
    for flag in ("forward_bits", "max_tokens_per_microbatch"):
        with pytest.raises(engines.UsageError, match="is not the same on rank 1 as on rank 0"):
            clm.main(f"{job} --{flag} {3 + torch.distributed.get_rank()}".split())


def test_a_layout_that_cannot_work_is_refused_before_loading_and_names_what_would(tmp_path):
    models = {"base": ("llama", {}), "gpt2": ("gpt2", {}), "mixtral": ("mixtral", {})}
    models["odd"] = "llama", {"hidden_size": 48, "num_attention_heads": 6, "num_key_value_heads": 3}
    models["shallow"] = "llama", {"num_hidden_layers": 1}
    for folder, (name, changes) in models.items():
        (tiny.save_causal_lm(tmp_path / folder, name, **changes) / "model.safetensors").unlink()
    tiny.save_causal_lm(tmp_path / "whole")
    on_ranks(2, refusals, tmp_path)
    assert not (tmp_path / "run").exists()
