"""Starts the clock at the same point for both sides, without knowing how either computes its reference."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Clock:
    started: float

    @contextmanager
    def waiting_for_a_forward_pass(self) -> Iterator[None]:
        """Sets `started` when a model first embeds tokens. Loading, tokenising and start-up checks come before that."""
        from torch import nn

        def start(module: nn.Module, _: Any) -> None:
            # The embeddings of a probe model are a strided view.
            if isinstance(module, nn.Embedding) and module.weight.is_contiguous():
                self.started = time.time()
                hook.remove()

        with nn.modules.module.register_module_forward_pre_hook(start) as hook:
            yield
