"""Compressed activations in a running pipeline."""

import logging
import math

import pytest
import torch

import engines
from engines.links import activation_buffer
from tests.support import tiny
from tests.support.model_parallel import PADDED, PIPELINE, Case
from tests.support.ranks import Ranks, on_ranks
from tests.support.reference import assert_same_curve

HIDDEN_SIZE = 32
DIRECT = PIPELINE | {"activation_compression": "direct", "forward_bits": 3, "backward_bits": 6}
DELTA = DIRECT | {"activation_compression": "delta"}


def histories(cases, folder):
    return [case.train(folder / str(number)).history for number, case in enumerate(cases)]


def test_link_bytes_count_real_tokens_in_their_bits_and_tied_gradients_apart(tmp_path):
    alone = {"max_tokens_per_microbatch": 1}
    cases = [Case("llama", PIPELINE | PADDED), Case("llama", DIRECT | alone), Case("llama", DELTA | alone)]
    cases += [Case("llama_tied", PIPELINE), Case("llama_tied", PIPELINE | {"freeze_embeddings": True})]
    (uncompressed, direct, delta, tied, frozen), _ = on_ranks(2, histories, cases, tmp_path)
    lengths = [len(row["input_ids"]) for row in tiny.rows(10)]
    steps = [lengths[start : start + 4] for start in (0, 4, 8)]

    def size(step, bits):
        return sum(length * HIDDEN_SIZE * bits // 8 + (2 * HIDDEN_SIZE if bits < 32 else 0) for length in step)

    assert [line["link_bytes"] for line in uncompressed] == [2 * size(step, 32) for step in steps * 2]
    assert [line["link_bytes"] for line in direct] == [size(step, 3) + size(step, 6) for step in steps * 2]
    expected = [size(step, bits) + size(step, 6) for bits in (32, 3) for step in steps]
    assert [line["link_bytes"] for line in delta] == expected
    assert {line["tied_bytes"] for line in tied} == {2 * 4 * tiny.VOCABULARY * HIDDEN_SIZE}
    assert not any("tied_bytes" in line for line in uncompressed + frozen)
    model = tiny.causal_lm("llama_tied")
    model.get_input_embeddings().requires_grad_(False)
    assert_same_curve(frozen, cases[-1].expected(model)[1])


def test_delta_stays_far_closer_to_the_uncompressed_run_than_direct_does(tmp_path):
    slow = {"learning_rate": 0.002, "num_train_epochs": 4, "forward_bits": 2, "backward_bits": 8}
    cases = [Case("classify bert", mode | slow) for mode in (PIPELINE, DIRECT, DELTA)]
    (uncompressed, *compressed), _ = on_ranks(2, histories, cases, tmp_path)
    direct, delta = (
        math.dist(*([line["loss"] for line in lines[3:]] for lines in (uncompressed, each))) for each in compressed
    )
    assert 0 < delta < direct / 5


def with_buffers_watched(folder):
    """Each write to this rank's activation buffers, and the run's metrics and model."""
    writes, write = [], activation_buffer.ActivationBuffer.write

    def watched(self, example, values):
        write(self, example, values)
        writes.append((example, self.read(example).tolist()))

    activation_buffer.ActivationBuffer.write = watched
    case = Case("classify bert", DELTA | PADDED | {"shuffle": True, "num_train_epochs": 3, "eval_strategy": "epoch"})
    result = case.train(folder, eval_data=case.rows(7, seed=1))
    return writes, result.metrics, result.model


def test_activation_buffers_agree_through_shuffling_short_steps_and_two_replicas(tmp_path):
    outcomes = on_ranks(4, with_buffers_watched, tmp_path)
    for replica in range(2):
        sent, received = outcomes[replica][0], outcomes[2 + replica][0]
        assert sent == received
        assert sorted(example for example, _ in sent) == sorted([*range(replica, 10, 2)] * 3)
    # Evaluation is sent uncompressed.
    _, metrics, model = outcomes[0]
    case = Case("classify bert", {})
    with torch.no_grad():
        assert metrics["eval_loss"] == pytest.approx(case.loss(model.eval(), case.rows(7, seed=1)).item(), rel=1e-5)


def resumed_and_told(folder):
    logging.basicConfig(level=logging.INFO)
    flags = DELTA | {"num_train_epochs": 4, "save_steps": 6}
    first = Case("llama", flags).train(folder / "first").history
    again = Case("llama", flags | {"resume_from_checkpoint": folder / "first/checkpoint-6"}).train(folder / "again")
    logging.info("One epoch follows.")
    Case("llama", DELTA | {"num_train_epochs": 1}).train(folder / "short")
    return first, again.history


def test_a_resume_resets_both_activation_buffers_and_a_short_run_is_warned(tmp_path):
    with Ranks(2, resumed_and_told, tmp_path) as ranks:
        (first, again), _ = ranks.outcomes()
        long, short = ranks.output().split("One epoch follows.")
    sizes = [line["link_bytes"] for line in first]
    assert [line["link_bytes"] for line in again] == sizes[:6] * 2
    assert [line["loss"] for line in again] == pytest.approx([line["loss"] for line in first], rel=1e-3)
    assert "holds 198 tokens in 0.0 MB" in long
    assert "Activation buffers are not saved" in long
    assert "too short to gain" in short
    assert "too short to gain" not in long


def with_a_collator(folder):
    loader = torch.utils.data.DataLoader(tiny.rows(4), batch_size=1, collate_fn=torch.utils.data.default_convert)
    engines.train_clm_dist(tiny.causal_lm(), loader, engines.Settings(output_dir=folder, **DELTA))


def test_delta_refuses_a_collator_that_could_change_the_tokens(tmp_path):
    with pytest.raises(engines.UsageError, match="collate_fn"):
        on_ranks(2, with_a_collator, tmp_path)
