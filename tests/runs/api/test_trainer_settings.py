"""Fractional intervals, the first evaluation, a schedule's arguments and NEFTune: as in the Trainer, and resumed."""

import math
import sys
from dataclasses import replace

import pytest
import torch
import transformers

import engines
from engines.data.loader import MicroBatch
from engines.objectives.embedding_noise import NOISE, noise_of
from engines.objectives.preference.objective import Preference
from engines.objectives.preference.options import PreferenceOptions
from engines.objectives.seq2seq.objective import Seq2Seq
from tests.support import encoder_decoders, preferences, runs, tiny
from tests.support.model_parallel import PADDED, PIPELINE, SEQUENCE, TENSOR, Case, zero
from tests.support.parity import prepared
from tests.support.ranks import on_ranks
from tests.support.reference import assert_same_curve, token_losses

SHARED = {"max_steps": 8, "learning_rate": 1e-2, "warmup_steps": 2, "eval_steps": 0.3, "save_steps": 0.45}
SHARED |= {"eval_on_start": True, "lr_scheduler_type": "warmup_stable_decay"}
SHARED |= {"lr_scheduler_kwargs": {"num_decay_steps": 4, "min_lr_ratio": 0.1}, "neftune_noise_alpha": 5}
VALIDATION = tiny.rows(3, seed=1)


def train(folder, *callbacks, **changes):
    return runs.train_here(folder, extras={"eval_data": VALIDATION, "callbacks": callbacks}, **SHARED | changes)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("finished"))
    return folder


def values_by_step(history, key):
    return {line["step"]: line[key] for line in history if key in line}


def test_the_trainer_evaluates_saves_and_sets_the_learning_rate_at_the_same_steps(finished, tmp_path):
    arguments = transformers.TrainingArguments(
        tmp_path, eval_strategy="steps", logging_steps=1, use_cpu=True, disable_tqdm=True, **SHARED
    )
    rows = [tiny.rows(1)[0]] * 2
    trainer = transformers.Trainer(tiny.causal_lm(), arguments, train_dataset=rows, eval_dataset=rows)
    trainer.train()
    theirs, ours = trainer.state.log_history, runs.history(finished)
    assert {*values_by_step(theirs, "eval_loss"), 8} == {*values_by_step(ours, "eval_loss")} == {0, 3, 6, 8}
    assert runs.saved_steps(finished) == runs.saved_steps(tmp_path) == [4, 8]
    assert values_by_step(ours, "learning_rate") == pytest.approx(values_by_step(theirs, "learning_rate"))


def test_the_first_evaluation_is_of_the_initial_model_without_noise(finished):
    model = tiny.causal_lm("llama_tied")
    expected = torch.cat([token_losses(model, row) for row in VALIDATION]).mean().item()
    assert runs.history(finished)[0]["eval_loss"] == pytest.approx(expected, rel=1e-6)


def test_the_initial_model_is_never_the_best(tmp_path):
    metrics = train(tmp_path, max_steps=1, metric_for_best_model="loss", greater_is_better=True, learning_rate=0)
    assert metrics["best_step"] == 1


def test_all_trackers_are_the_installed_ones_and_get_the_first_evaluation(tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for absent in ("wandb", "mlflow"):
        monkeypatch.setitem(sys.modules, absent, None)
    train(tmp_path, report_to="all", logging_steps=0.5)
    events = EventAccumulator(str(next(tmp_path.rglob("events.out.*")).parent)).Reload()
    assert [point.step for point in events.Scalars("train/loss")] == [4, 8]
    assert [point.step for point in events.Scalars("eval/loss")] == [0, 3, 6, 8]


def test_a_resumed_run_is_identical_and_notices_a_change(finished, tmp_path):
    with pytest.raises(engines.TrainingStopped):
        train(tmp_path, runs.Signal(2))
    with pytest.raises(engines.UsageError, match="neftune_noise_alpha was 5 and is now off"):
        train(tmp_path, **runs.AUTO, neftune_noise_alpha=0)
    with pytest.raises(engines.UsageError, match="--resume_with_changes lr_scheduler_kwargs"):
        train(tmp_path, **runs.AUTO, lr_scheduler_kwargs={"num_decay_steps": 2})
    train(tmp_path, **runs.AUTO)
    runs.assert_identical(tmp_path, finished)


def noise_in_step(step, seed=0):
    objective, collator = prepared(tiny.causal_lm(), neftune_noise_alpha=5, seed=seed, packing=False, fused_loss=False)
    batch = collator.collate(tiny.rows(1), [0])
    return noise_of(*objective.noise.drawn([MicroBatch(batch, [0])], step)[0].batch.extras[NOISE][0], 512)[0]


def test_the_noise_has_the_trainers_distribution_and_is_independent():
    embeddings = torch.nn.Embedding(1, 512)
    embeddings.neftune_noise_alpha = 5
    torch.manual_seed(0)
    theirs = transformers.integrations.neftune_post_forward_hook(embeddings, None, torch.zeros(1, 60, 512))
    ours, bound = noise_in_step(0), 5 / math.sqrt(60 * 512)
    levels = torch.linspace(0, 1, 21)
    torch.testing.assert_close(ours.quantile(levels), theirs.quantile(levels), atol=0.03 * bound, rtol=0)
    others = [ours.roll(1, 0), ours.roll(1, 1), noise_in_step(1), noise_in_step(0, seed=1)]
    assert torch.corrcoef(torch.stack([ours, *others]).flatten(1))[0, 1:].abs().max() < 0.02


def _histories(cases, folder):
    return [case.train(folder / str(n), eval_data=VALIDATION).history for n, case in enumerate(cases)]


def test_the_noise_is_the_same_on_every_layout(tmp_path):
    noisy = {"neftune_noise_alpha": 5, "eval_on_start": True, "num_train_epochs": 1}
    expected = Case("llama_tied", noisy | PADDED).train(tmp_path / "alone").history
    plain = Case("llama_tied", noisy | {"neftune_noise_alpha": 0}).train(tmp_path / "plain").history
    assert abs(expected[0]["grad_norm"] / plain[0]["grad_norm"] - 1) > 0.01
    layouts = [{"gradient_checkpointing": True}, zero("zero3"), TENSOR, PIPELINE, SEQUENCE]
    for history in on_ranks(2, _histories, [Case("llama_tied", noisy | each) for each in layouts], tmp_path)[0]:
        assert history[0]["step"] == 0
        assert_same_curve(history, expected)


def noisy_loss(objective, model, collator, examples):
    """Also gives alpha / sqrt(L) of each side's first text."""
    batch = collator.collate(examples, range(len(examples)))
    (micro,) = objective.noise.drawn([MicroBatch(batch, [0])], step=0)
    with objective.active(model):
        noisy, plain = (objective.compute_loss(model, each).loss.item() for each in (micro.batch, batch))
    assert noisy != pytest.approx(plain, rel=1e-4)
    return noisy, [bounds[0, 0].item() for _, bounds in micro.batch.extras[NOISE]]


def prepared_with_noise(objective, model, packing):
    settings = engines.Settings(neftune_noise_alpha=5, packing=packing, fused_loss=False, fused_layers=False)
    return objective, model, objective.prepare(model, settings, torch.device("cpu"), has_collator=False)


def test_a_pairs_noise_is_the_same_however_it_is_laid_out():
    objective, model, shared = prepared_with_noise(Preference(PreferenceOptions()), tiny.causal_lm(), packing=True)
    pairs = preferences.pairs(3)
    loss, bounds = noisy_loss(objective, model, shared, pairs)
    assert shared.shares_prompts
    assert bounds == pytest.approx([5 / math.sqrt(20 + 9)])
    assert noisy_loss(objective, model, replace(shared, shares_prompts=False), pairs[::-1])[0] == pytest.approx(loss)
    padded = prepared_with_noise(Preference(PreferenceOptions()), model, packing=False)
    assert noisy_loss(*padded, pairs)[0] == pytest.approx(loss)


@pytest.mark.parametrize("name", ["t5", "bart"])
def test_an_encoder_and_its_decoder_each_get_their_texts_noise(name):
    model, rows = encoder_decoders.model(name), encoder_decoders.rows(3)
    objective, _, collator = padded = prepared_with_noise(Seq2Seq(), model, packing=False)
    expected = 0
    for row in rows:
        (micro,) = objective.noise.drawn([MicroBatch(collator.collate([row], [0]), [0])], step=0)
        inputs, sides = micro.batch.inputs, micro.batch.extras[NOISE]
        lengths = torch.tensor([len(row["input_ids"]), len(row["labels"])])
        torch.testing.assert_close(torch.stack([bounds[0, 0] for _, bounds in sides]), 5 / lengths.sqrt())
        source, target = (
            model.get_input_embeddings()(inputs[key]) + noise_of(*side, model.config.d_model)
            for key, side in zip(("input_ids", "decoder_input_ids"), sides, strict=True)
        )
        outputs = model(inputs_embeds=source, decoder_inputs_embeds=target, labels=micro.batch.labels)
        expected += outputs.loss.item() * len(row["labels"])
    assert noisy_loss(*padded, rows)[0] == pytest.approx(expected, rel=1e-5)
    assert noisy_loss(*prepared_with_noise(Seq2Seq(), model, packing=True), rows)[0] == pytest.approx(
        expected, rel=1e-5
    )


def test_a_classifier_refuses_the_noise(tmp_path):
    with pytest.raises(engines.UsageError, match="only for clm, dpo and seq2seq"):
        Case("classify bert", {"neftune_noise_alpha": 5}).train(tmp_path)
