"""The start-up trial: what both objectives ask of a model's twin, and what a run does with the answers."""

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
from engines.objectives.rope import LengthDependentRope

logger = logging.getLogger(__name__)

_TOLERANCE = 1e-4


class FastPathChecker:
    """`model` is a transformers model, or None. Its twin is built when it is first needed, and only once."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self.rope = LengthDependentRope(model)

    @property
    def probe(self) -> Any:
        if isinstance(self._probe_or_error, Exception):
            raise self._probe_or_error
        return self._probe_or_error

    def objection(self, check: Callable[[Any], str | None]) -> str | None:
        """For a path that is taken unless the twin speaks against it. With no twin, there is no objection."""
        if self._model is None or isinstance(self._probe_or_error, Exception):
            return None
        return _objection_of(lambda: check(self.probe))

    def checked_layers(self, layers: FusedLayers, asked: bool | None) -> FusedLayers:
        """Each class of layer has passed a trial of its own. With a twin, they must also pass together."""
        objection = functools.partial(self.objection, _fused_layers_objection)
        if not layers.fusions or is_allowed("fused_layers", asked, "the model's own layers run", objection):
            return layers
        return FusedLayers()

    def longest_shared(self, check_padding: Callable[[Any], str | None] | None) -> int | None:
        """The most tokens of an example that may share a micro-batch. Give the check if examples are to be padded."""
        if check_padding is not None and (reason := self.objection(check_padding)):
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
        except Exception as error:  # noqa: BLE001 - each check that needs the twin reports it
            return error


def is_allowed(flag: str, asked: bool | None, instead: str, objection: Callable[[], str | None]) -> bool:
    """Whether to take a fast path. If there is an objection, say so; or stop, if the path was asked for by name."""
    if asked is False:
        return False
    reason = _objection_of(objection)
    if reason is not None and asked:
        raise UsageError(f"--{flag} cannot be used: {reason}. Leave the flag out, and {instead}.")
    if reason is not None:
        logger.warning("--%s is off, and %s: %s.", flag, instead, reason)
    return reason is None


def outputs_of(probe: Any, inputs: dict[str, Any]) -> Tensor:
    """A classifier's logits. For a language model, whose logits are many, what its output layer is given."""
    head = probe.get_output_embeddings() if probe.can_generate() else None
    given = []

    def keep(module: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
        given.append(arguments[0])
        return arguments[0][:, :1]

    with seeded():
        if not isinstance(head, nn.Linear):
            return probe(**inputs).logits
        with head.register_forward_pre_hook(keep):
            logits = probe(**inputs).logits
    return given[0] if given else logits


def agrees(ours: Tensor, own: Tensor) -> bool:
    return ours.shape == own.shape and bool((ours - own).abs().max() <= _TOLERANCE * own.abs().max())


def check_isolation(
    probe: Any, own_ids: Tensor, neighbours: Sequence[Tensor], outputs: Callable[[], Tensor]
) -> str | None:
    """Finds what a comparison of outputs might miss. `outputs` runs a packed row, and gives one document's part."""
    name = type(probe).__name__
    try:
        with packed.strict_attention(probe):
            leaks = _sees_neighbours(probe, own_ids, neighbours, outputs)
    except packed.UnsupportedAttentionError as error:
        return f"{name} {error}"
    except ValueError as error:
        # transformers' recurrent layers say so themselves, and ask for kernels that no trial on a CPU could prove.
        if "packed sequences apart" not in str(error):
            raise
        leaks = True
    return f"{name} has layers that do not keep packed documents apart" if leaks else None


def _fused_layers_objection(probe: Any) -> str | None:
    (ids,) = documents(probe, (LONGEST_DOCUMENT,))
    own = outputs_of(probe, plain_inputs(probe, ids))
    with FusedLayers(probe).applied():
        fused = outputs_of(probe, plain_inputs(probe, ids))
    return None if agrees(fused, own) else f"{type(probe).__name__} gives other outputs with its layers fused"


def _sees_neighbours(probe: Any, own_ids: Tensor, neighbours: Sequence[Tensor], outputs: Callable[[], Tensor]) -> bool:
    """Between documents that are kept apart the gradient is exactly zero, so a leak shows however small it is."""
    foreign = torch.cat(list(neighbours))
    foreign = foreign[~torch.isin(foreign, own_ids)]
    with _recording_embeddings(probe) as embedded, torch.enable_grad():
        result = outputs()
        with seeded():
            result.backward(torch.randn_like(result))
    return any(rows.grad is not None and bool(rows.grad[torch.isin(ids, foreign)].any()) for ids, rows in embedded)


@contextmanager
def _recording_embeddings(probe: Any) -> Iterator[list[tuple[Tensor, Tensor]]]:
    """Gives the ids of each look-up, and its result as a leaf."""
    embedded: list[tuple[Tensor, Tensor]] = []

    def record(module: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
        rows = output.detach().requires_grad_()
        embedded.append((arguments[0], rows))
        # Some models go on to change it in place.
        return rows.clone()

    with probe.get_input_embeddings().register_forward_hook(record):
        yield embedded


def _objection_of(objection: Callable[[], str | None]) -> str | None:
    try:
        with torch.no_grad():
            return objection()
    except Exception as error:  # noqa: BLE001 - a model that fails the trial in any way takes the plain path
        cause = str(error).partition("\n")[0].rstrip(".")
        return f"a trial on a small copy of the model failed ({type(error).__name__}: {cause})"
