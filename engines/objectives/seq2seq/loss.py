"""An encoder-decoder's cross-entropy, summed over a batch's target tokens."""

from typing import Any

import torch
from torch import Tensor, nn

from engines.data.batch import Batch
from engines.kernels.cross_entropy import LogitTransform, cross_entropy_in_place, in_place_of_head, linear_cross_entropy
from engines.kernels.linear import compute_dtype
from engines.models import transformers_adapter


def fused_loss(model: Any, batch: Batch, transform: LogitTransform, smoothing: float = 0.0) -> Tensor:
    """Compute the loss in place of the output layer, a chunk of tokens at a time, and never for padding."""
    # BART and its kin add this buffer to the logits. Only Marian's is not zero.
    added = getattr(transformers_adapter.inner_model(model), "final_logits_bias", None)
    labels, output_layer = batch.extras["next_tokens"], model.get_output_embeddings().forward

    def loss_of(rows: Tensor, head: nn.Linear) -> Tensor:
        if not _keeps_logits(rows, head.weight):
            bias = head.bias if added is None else added[0]
            return linear_cross_entropy(rows, head.weight, bias, labels, transform, smoothing)
        logits = output_layer(rows)
        return cross_entropy_in_place(
            logits if added is None else logits + added.to(logits), labels, transform, smoothing
        )

    return in_place_of_head(model, batch.inputs, batch.extras["positions"], loss_of)


def plain_loss(model: Any, batch: Batch, smoothing: float = 0.0) -> Tensor:
    logits = model(**batch.inputs).logits.flatten(0, 1).index_select(0, batch.extras["positions"])
    labels = batch.extras["next_tokens"]
    return nn.functional.cross_entropy(logits.float(), labels, reduction="sum", label_smoothing=smoothing)


def _keeps_logits(rows: Tensor, weight: Tensor) -> bool:
    """Whether a CPU's logits are smaller than the weight's fp32 gradient, which the chunked loss would allocate.

    Targets are often short, and a CPU takes longer to fault that gradient's pages in than to compute it.
    """
    is_smaller = len(rows) <= 2 * weight.shape[1] and compute_dtype(weight) == torch.bfloat16
    return rows.is_cpu and weight.requires_grad and is_smaller
