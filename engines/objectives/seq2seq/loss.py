"""An encoder-decoder's cross-entropy, summed over a batch's target tokens."""

from typing import Any

from torch import Tensor, nn

from engines.data.batch import Batch
from engines.kernels.cross_entropy import LogitTransform, in_place_of_head, linear_cross_entropy
from engines.models import transformers_adapter


def fused_loss(model: Any, batch: Batch, transform: LogitTransform, smoothing: float = 0.0) -> Tensor:
    """Compute the loss in place of the output layer, a chunk of tokens at a time, and never for padding."""
    # BART and its kin add this buffer to the logits. Only Marian's is not zero.
    added = getattr(transformers_adapter.inner_model(model), "final_logits_bias", None)

    def loss_of(rows: Tensor, head: nn.Linear) -> Tensor:
        bias = head.bias if added is None else added[0]
        return linear_cross_entropy(rows, head.weight, bias, batch.extras["next_tokens"], transform, smoothing)

    return in_place_of_head(model, batch.inputs, batch.extras["positions"], loss_of)


def plain_loss(model: Any, batch: Batch, smoothing: float = 0.0) -> Tensor:
    logits = model(**batch.inputs).logits.flatten(0, 1).index_select(0, batch.extras["positions"])
    labels = batch.extras["next_tokens"]
    return nn.functional.cross_entropy(logits.float(), labels, reduction="sum", label_smoothing=smoothing)
