"""An output layer's log-probabilities and their gradients, by the fused kernel and from the full logits."""

import torch
from torch import nn

from engines.kernels.cross_entropy import LogitTransform
from engines.kernels.log_probs import token_log_probs

TOKENS, HIDDEN, VOCABULARY = 600, 16, 101
PLAIN = LogitTransform()


class Head(nn.Module):
    """A model that is given its last hidden states."""

    def __init__(self, vocabulary, *, has_bias):
        super().__init__()
        self.head = nn.Linear(HIDDEN, vocabulary, has_bias)

    def get_output_embeddings(self):
        return self.head

    def forward(self, hidden):
        return self.head(hidden)


def problem(device="cpu", *, trained=("weight", "bias"), has_bias=True, count=TOKENS, vocabulary=VOCABULARY):
    """By default the positions make two chunks on a CPU. The first position occurs twice."""
    torch.manual_seed(0)
    model = Head(vocabulary, has_bias=has_bias).to(device)
    for name, parameter in model.head.named_parameters():
        parameter.requires_grad_(name in trained)
    hidden = (3 * torch.randn(1, max(count, 1), HIDDEN, device=device)).requires_grad_()
    positions = (torch.arange(count, device=device) - 1).clamp(min=0)
    return model, hidden, positions, torch.randint(vocabulary, (count,), device=device)


def fused(model, hidden, positions, tokens, transform=PLAIN):
    return token_log_probs(model, {"hidden": hidden}, positions, tokens, transform)


def plain(model, hidden, positions, tokens, transform=PLAIN):
    logits = transform.apply(model(hidden)[0, positions].float())
    return logits.log_softmax(dim=1).gather(1, tokens[:, None])[:, 0]


def with_gradients(function, model, hidden, *others, scale=1.0, dtype=None):
    """Two micro-batches, so that the second adds to `.grad`."""
    leaves = [hidden, *(parameter for parameter in model.parameters() if parameter.requires_grad)]
    for leaf in leaves:
        leaf.grad = None
    for seed in range(2):
        with torch.autocast(hidden.device.type, dtype, enabled=dtype is not None):
            result = function(model, hidden, *others)
        result.backward(scale * torch.randn(len(result), generator=torch.Generator().manual_seed(seed)).to(result))
    return [result.detach(), *(leaf.grad for leaf in leaves)]


@torch.no_grad()
def errors(ours, theirs):
    pairs = zip(ours, theirs, strict=True)
    return [float((own - right).double().norm() / right.double().norm()) for own, right in pairs]
