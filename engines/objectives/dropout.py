"""Switches dropout off while a model stays in training mode, which activation checkpointing needs."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import nn

from engines.models.overriding import overriding

logger = logging.getLogger(__name__)


class DisabledDropout:
    """Finds the dropout probabilities of a model: its Dropout modules, and numbers in its layers and configs.

    With no model, it does nothing.
    """

    def __init__(self, model: nn.Module | None = None) -> None:
        modules = [] if model is None else list(model.modules())
        configs = {id(config): config for module in modules if (config := vars(module).get("config")) is not None}
        self._zeros = [(owner, zeros) for owner in (*modules, *configs.values()) if (zeros := _zeros_for(owner))]
        if self._zeros:
            logger.info("Dropout is off, also in any adapters. To keep it, pass --disable_dropout false.")

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as stack:
            for owner, zeros in self._zeros:
                stack.enter_context(overriding(owner, **zeros))
            yield


def _zeros_for(owner: object) -> dict[str, float]:
    attributes = getattr(owner, "__dict__", {})
    names = ["p"] if isinstance(owner, nn.Dropout) else [name for name in attributes if "dropout" in name]
    return {name: 0.0 for name in names if isinstance(attributes[name], float) and attributes[name]}
