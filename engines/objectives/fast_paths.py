"""Checks fast paths on a probe model at start-up, and decides which of them a run takes.

A check takes the probe model, and returns the reason why its path cannot be used, or None if it can.
"""

import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from engines.errors import UsageError
from engines.kernels.attention import packed
from engines.kernels.fusing import FusedLayers
from engines.kernels.probe import LONGEST_DOCUMENT, documents, plain_inputs, probe_model, seeded
from engines.kernels.tiling.finding import tokenwise_mlps
from engines.kernels.tiling.mlps import TILE_TOKENS, TiledMlps
from engines.objectives.base import logits_of
from engines.objectives.model_errors import ModelErrors
from engines.objectives.rope import LengthDependentRope
from engines.settings import Settings

logger = logging.getLogger(__name__)

_TOLERANCE = 1e-4


class FastPathChecker:
    """Runs checks for a transformers model, or for None. The probe model is built once, when it is first needed."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self.rope = LengthDependentRope(model)
        self.errors = ModelErrors(model)

    @property
    def probe(self) -> Any:
        if isinstance(self._probe_or_error, Exception):
            raise self._probe_or_error
        return self._probe_or_error

    def run(self, check: Callable[[Any], str | None]) -> str | None:
        """Return the reason why the check fails, or None if it passes or there is no probe model."""
        if self._model is None or isinstance(self._probe_or_error, Exception):
            return None
        return _run_check(lambda: check(self.probe))

    def checked_layers(self, layers: FusedLayers, asked: bool | None) -> FusedLayers:
        """Return `layers` if they also pass together on the probe model, as each class did alone; else no fusions."""
        check = functools.partial(self.run, _check_fused_layers)
        if not layers.fusions or is_allowed("fused_layers", asked, "the model's own layers run", check):
            return layers
        return FusedLayers()

    def tiled_mlps(self, model: nn.Module, settings: Settings, device: torch.device, *, has_loss_fn: bool) -> TiledMlps:
        """Return the MLPs to tile with gradient checkpointing. As with fused layers, a `loss_fn` has to ask."""
        if self._model is None or not settings.gradient_checkpointing or (has_loss_fn and not settings.fused_layers):
            return TiledMlps()
        mlps: list[nn.Module] = []

        def find() -> str | None:
            mlps.extend(tokenwise_mlps(model, self.probe))
            return None if mlps else f"{type(self._model).__name__} has no MLP module that treats each token alone"

        if reason := _run_check(find):
            logger.info("The MLPs of long micro-batches are not tiled: %s.", reason)
        return TiledMlps(mlps, TILE_TOKENS[device.type])

    def longest_shared(self, check_padding: Callable[[Any], str | None] | None) -> int | None:
        """Return the length above which an example needs its own micro-batch. Pass the check if examples are padded."""
        if check_padding is not None and (reason := self.run(check_padding)):
            logger.warning("Each example runs in a micro-batch of its own, which is slower: %s.", reason)
            return 0
        if self.rope.limit is not None:
            logger.info(
                "An example of more than %s tokens runs alone, since it would change the RoPE of those beside it.",
                f"{self.rope.limit:,}",
            )
        return self.rope.limit

    @functools.cached_property
    def _probe_or_error(self) -> Any:
        try:
            return probe_model(self._model)
        except Exception as error:  # noqa: BLE001 - each check that needs the probe model reports it
            self.errors.probe_error = repr(error)
            return error


def is_allowed(flag: str, asked: bool | None, fallback: str, check: Callable[[], str | None]) -> bool:
    """Whether to take a fast path. If its check fails, warn; or raise, if the flag asked for the path explicitly."""
    if asked is False:
        return False
    reason = _run_check(check)
    if reason is not None and asked:
        raise UsageError(f"--{flag} cannot be used: {reason}. Leave the flag out, and {fallback}.")
    if reason is not None:
        logger.warning("--%s is off, and %s: %s.", flag, fallback, reason)
    return reason is None


def outputs_of(probe: Any, inputs: dict[str, Any]) -> Tensor:
    """Return a classifier's logits. For a language model, whose logits are large, return its output layer's input."""
    head = probe.get_output_embeddings() if probe.can_generate() else None
    given = []

    def keep(module: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
        given.append(arguments[0])
        return arguments[0][:, :1]

    with seeded():
        if not isinstance(head, nn.Linear):
            return logits_of(probe(**inputs))
        with head.register_forward_pre_hook(keep):
            logits = probe(**inputs).logits
    return given[0] if given else logits


def agrees(ours: Tensor, own: Tensor) -> bool:
    return ours.shape == own.shape and bool((ours - own).abs().max() <= _TOLERANCE * own.abs().max())


def check_isolation(
    probe: Any, own_ids: Tensor, neighbours: Sequence[Tensor], outputs: Callable[[], Tensor]
) -> str | None:
    """Check that no information crosses between packed documents, which a comparison of outputs might miss.

    `outputs` runs a packed row, and returns the part of the document `own_ids`.
    """
    name = type(probe).__name__
    try:
        with packed.strict_attention(probe):
            leaks = _sees_neighbours(probe, own_ids, neighbours, outputs)
    except packed.UnsupportedAttentionError as error:
        return f"{name} {error}"
    except ValueError as error:
        # transformers' recurrent layers raise this themselves, and ask for kernels that cannot be checked on a CPU.
        if "packed sequences apart" not in str(error):
            raise
        leaks = True
    return f"{name} has layers that do not keep packed documents apart" if leaks else None


def _check_fused_layers(probe: Any) -> str | None:
    (ids,) = documents(probe, (LONGEST_DOCUMENT,))
    own = outputs_of(probe, plain_inputs(probe, ids))
    with FusedLayers(probe).applied():
        fused = outputs_of(probe, plain_inputs(probe, ids))
    return None if agrees(fused, own) else f"{type(probe).__name__} gives other outputs with its layers fused"


def _sees_neighbours(probe: Any, own_ids: Tensor, neighbours: Sequence[Tensor], outputs: Callable[[], Tensor]) -> bool:
    """Whether a gradient reaches the neighbours. Without a leak it is exactly zero, so even the smallest one shows."""
    foreign = torch.cat(list(neighbours))
    foreign = foreign[~torch.isin(foreign, own_ids)]
    with _recording_embeddings(probe) as embedded, torch.enable_grad():
        result = outputs()
        with seeded():
            result.backward(torch.randn_like(result))
    return any(rows.grad is not None and bool(rows.grad[torch.isin(ids, foreign)].any()) for ids, rows in embedded)


@contextmanager
def _recording_embeddings(probe: Any) -> Iterator[list[tuple[Tensor, Tensor]]]:
    """Yield a list that collects each embedding lookup's ids, and its result as a leaf tensor."""
    embedded: list[tuple[Tensor, Tensor]] = []

    def record(module: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
        rows = output.detach().requires_grad_()
        embedded.append((arguments[0], rows))
        # Some models go on to change it in place.
        return rows.clone()

    with probe.get_input_embeddings().register_forward_hook(record):
        yield embedded


def _run_check(check: Callable[[], str | None]) -> str | None:
    try:
        with torch.no_grad():
            return check()
    except Exception as error:  # noqa: BLE001 - a model that fails the check in any way takes the plain path
        cause = str(error).partition("\n")[0].rstrip(".")
        return f"a check on a small copy of the model failed ({type(error).__name__}: {cause})"
