"""Checks that the fast paths of an encoder-decoder match its own forward pass.

Each `check_` function returns the reason why its path cannot be used, or None.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from engines.data.batch import Batch
from engines.kernels.attention.packed import UnsupportedAttentionError
from engines.kernels.cross_entropy import LogitTransform
from engines.kernels.probe import LONGEST_DOCUMENT, documents, seeded
from engines.objectives.fast_paths import agrees, outputs_of
from engines.objectives.seq2seq import packing
from engines.objectives.seq2seq.collator import Seq2SeqCollator
from engines.objectives.seq2seq.loss import fused_loss, plain_loss

# Longest source first, as the collator orders them. The last two share a group, and both of its sides have padding.
_SOURCES, _TARGETS = (LONGEST_DOCUMENT, 7, 5), (9, 3, 6)
_CALL_COST = 100


def check_packing(probe: Any, collator: Seq2SeqCollator) -> str | None:
    name, examples = type(probe).__name__, _examples(probe)
    collator = replace(collator, packed=True, call_cost=_CALL_COST)
    reversed_neighbours = [
        example if number == 1 else {key: ids.flip(0) for key, ids in example.items()}
        for number, example in enumerate(examples)
    ]
    try:
        with packing.applied(probe):
            packed, among_others = (_outputs(probe, collator, each) for each in (examples, reversed_neighbours))
    except UnsupportedAttentionError as error:
        return f"{name} {error}"
    except (KeyError, RuntimeError, TypeError, ValueError):
        return f"{name} has attention or positions of its own, which cannot keep examples apart"
    if not agrees(packed, _alone(probe, collator, examples)):
        return f"{name} gives a packed example other outputs than it gives that example alone"
    # The shapes are the same in both passes, and so is the rounding. Even the smallest leak shows.
    if not torch.equal(packed.split(_TARGETS)[1], among_others.split(_TARGETS)[1]):
        return f"{name} has layers that do not keep packed examples apart"
    return None


def check_padding(probe: Any, collator: Seq2SeqCollator) -> str | None:
    examples = _examples(probe)
    if agrees(_outputs(probe, collator, examples), _alone(probe, collator, examples)):
        return None
    return f"{type(probe).__name__} gives a padded example other outputs than it gives that example alone"


def check_own_loss(probe: Any, collator: Seq2SeqCollator) -> str | None:
    """Check that the model, given only labels, shifts them as the collator does and has no other term in its loss."""
    batch = _short_batch(probe, collator)
    with seeded():
        own = probe(input_ids=batch.inputs["input_ids"], labels=batch.labels, use_cache=False).loss
    with seeded():
        ours = plain_loss(probe, batch) / batch.targets
    return None if _is_close(ours, own) else f"{type(probe).__name__} computes another loss from its labels"


def find_logit_transform(model: Any, probe: Any, collator: Seq2SeqCollator) -> LogitTransform | str:
    """Return the transform under which the fused loss equals the probe model's, or the reason why none does."""
    # An adapter may have replaced the real model's output layer.
    if type(head := model.get_output_embeddings()) is not nn.Linear:
        return f"the output layer is a {type(head).__name__}, not a plain Linear"
    batch = _short_batch(probe, collator)
    # Some numbers in the probe model's config differ from the model's.
    candidates = (LogitTransform.candidates(each.get_decoder().config) for each in (probe, model))
    # A new model's logits are too small to show a cap.
    with probe.get_output_embeddings().register_forward_pre_hook(lambda _, arguments: (arguments[0] * 50,)):
        with seeded():
            own = plain_loss(probe, batch)
        for probe_transform, transform in dict.fromkeys(zip(*candidates, strict=True)):
            with seeded():
                if _is_close(fused_loss(probe, batch, probe_transform), own):
                    return transform
    return (
        f"{type(model).__name__} changes the logits after its output layer, in a way that the fused loss does not know"
    )


def _examples(probe: Any) -> list[dict[str, Tensor]]:
    texts = documents(probe, _SOURCES + _TARGETS)
    pairs = zip(texts[: len(_SOURCES)], texts[len(_SOURCES) :], strict=True)
    return [{"input_ids": source, "labels": target} for source, target in pairs]


def _short_batch(probe: Any, collator: Seq2SeqCollator) -> Batch:
    return replace(collator, packed=False).collate(_examples(probe)[1:2], [0])


def _outputs(probe: Any, collator: Seq2SeqCollator, examples: Sequence[Any]) -> Tensor:
    """Return the output layer's input for each target token."""
    batch = collator.collate(examples, range(len(examples)))
    return outputs_of(probe, batch.inputs).flatten(0, 1)[batch.extras["positions"]]


def _alone(probe: Any, collator: Seq2SeqCollator, examples: Sequence[Any]) -> Tensor:
    return torch.cat([_outputs(probe, replace(collator, packed=False), [example]) for example in examples])


def _is_close(ours: Tensor, own: Tensor) -> bool:
    return math.isclose(ours.item(), own.item(), rel_tol=1e-5)
