"""bitsandbytes' paged optimizers keep their state in CUDA's unified memory, which spills to the host when it must.

torch takes such a tensor for one on the CPU, so it is saved like any other. A resume has to ask for it again.
"""

from typing import Any

import torch
from torch import Tensor

_PAGED_KEYS = ("state1", "state2")


def turn_off(optimizer: Any) -> None:
    """For an optimizer that runs on the CPU, where there is nothing to page. The update stays the same."""
    if getattr(optimizer, "is_paged", False):
        optimizer.is_paged = False


def new_state(optimizer: Any, parameter: Tensor, key: str, like: Tensor | None = None) -> Tensor:
    """Return zeros for `optimizer.state[parameter][key]`, in the kind of memory that the optimizer would choose.

    They have the shape and dtype of `like`, which defaults to the parameter.
    """
    like = parameter if like is None else like
    if getattr(optimizer, "is_paged", False) and key in _PAGED_KEYS and like.shape == parameter.shape:
        return optimizer.get_state_buffer(parameter, dtype=like.dtype)
    return torch.zeros_like(like, device=parameter.device)
