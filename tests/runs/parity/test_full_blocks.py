"""Blocks of joined documents train as plain PyTorch does: on each document alone, or on the block as one text."""

import itertools

import numpy as np
import pytest
import torch

import engines
from finetune.inputs.chat.records import Document
from finetune.inputs.clm.encoding import Encoded
from finetune.inputs.clm.fitting import Fitter, example_of
from finetune.inputs.clm.options import ClmDataOptions
from tests.support import reference, tiny
from tests.support.model_parallel import PADDED, PIPELINE, Case, assert_match_plain_pytorch, zero
from tests.support.ranks import on_ranks

BLOCK = 20
ONE_EPOCH = {"num_train_epochs": 1}
DELTA = PIPELINE | {"activation_compression": "delta", "forward_bits": 8}
LONG_ROPE = {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 8.0}}


def joined(documents, count, **flags):
    fitter = Fitter(ClmDataOptions(group_texts=True, **flags), BLOCK)
    blocks = [block for ids in documents for block in fitter.add(None, Encoded(Document, ids, [(0, len(ids))]))[0]]
    return [{key: cell.tolist() for key, cell in example_of(block.cells()).items()} for block in blocks[:count]]


def documents_in(block):
    """Found by their EOS, and not by the block's `document_lengths`."""
    ids = block["input_ids"]
    ends = sorted({0, len(ids), *(place + 1 for place, token in enumerate(ids) if token == 256)})
    return [ids[start:end] for start, end in itertools.pairwise(ends)]


class Apart(Case):
    def rows(self, count=10, seed=0, **flags):
        return joined([[*row["input_ids"][1:], 256] for row in tiny.rows(20, seed)], count, **flags)

    def loss(self, model, rows):
        texts = [ids for row in rows for ids in self.texts(row)]
        return torch.cat(
            [reference.token_losses(model, {"input_ids": ids, "labels": ids}) for ids in texts if ids[1:]]
        ).mean()

    def texts(self, row):
        return documents_in(row)


class Across(Apart):
    def rows(self, count=10, seed=0):
        return super().rows(count, seed, attend_across_documents=True)

    def texts(self, row):
        return [row["input_ids"]]


def test_full_blocks_match_plain_pytorch_packed_or_padded_on_every_kind_of_layout(tmp_path):
    layouts = [{}, PADDED | zero("zero3") | {"per_device_train_batch_size": 1}, PIPELINE | PADDED]
    layouts.append({"sequence_parallel_size": 2})
    cases = [Apart("llama", layout | ONE_EPOCH) for layout in layouts]
    cases += [Apart("gpt2", ONE_EPOCH | {"max_tokens_per_microbatch": 1, "packing": False}), Across("llama", ONE_EPOCH)]
    assert_match_plain_pytorch(2, cases, tmp_path)


def histories(cases, folder):
    return [case.train(folder / str(number)).history for number, case in enumerate(cases)]


def test_delta_compression_keeps_the_activations_of_whole_blocks(tmp_path):
    cases = [Apart("llama", DELTA), Apart("llama", DELTA | PADDED)]
    expected = [line["loss"] for line in cases[0].expected()[1]]
    for history in on_ranks(2, histories, cases, tmp_path)[0]:
        assert [line["loss"] for line in history] == pytest.approx(expected, rel=1e-3)
        assert history[3]["link_bytes"] < history[0]["link_bytes"] / 2


@pytest.mark.parametrize(
    ("settings", "changes"),
    [({}, {}), (PADDED, {}), ({}, LONG_ROPE | {"max_position_embeddings": 10})],
    ids=["packed", "padded", "a long document would change its neighbours' RoPE"],
)
def test_compute_metrics_gets_each_blocks_logits_with_its_documents_apart(settings, changes):
    case, given = Apart("llama", {}, changes), []
    rows, settings = case.rows(7), engines.Settings(bf16=False, max_tokens_per_microbatch=30, **settings)
    engines.evaluate(case.model(), rows, settings, compute_metrics=lambda each: given.extend(each) or {})
    # Dynamic RoPE remembers its longest input, so each document gets a new model.
    logits = [torch.cat([case.model()(torch.tensor([ids])).logits[0] for ids in documents_in(row)]) for row in rows]
    np.testing.assert_allclose(given[0], torch.stack(logits).detach(), atol=1e-5)
    assert given[1].tolist() == [[label for ids in documents_in(row) for label in (-100, *ids[1:])] for row in rows]
