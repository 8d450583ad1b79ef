"""Activations in the channels-last memory format, which cuDNN's 16-bit convolutions work in.

Only the images are converted. A convolution's output follows its input's format, so the weights stay contiguous, as
ZeRO's flat buffers and the checkpoints need them.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn


def convert_images(model: nn.Module) -> None:
    """Hook the first convolution, since an adapter's wrapper calls the model in a way that skips its own hooks."""
    for convolution in _convolutions(model)[:1]:
        convolution.register_forward_pre_hook(lambda _, inputs: (_converted(inputs[0]), *inputs[1:]))


def reason_against(skeleton: nn.Module, input_size: Sequence[int]) -> str | None:
    """Try the format on the meta device, and return the error if any. A model that calls `view` may fail."""
    model = copy.deepcopy(skeleton).to("meta")
    convert_images(model)
    # On the meta device, a convolution does not propagate the format.
    for convolution in _convolutions(model):
        convolution.register_forward_hook(_converted_output)
    try:
        model.train()(torch.empty(2, *input_size, device="meta")).sum().backward()
    except (AssertionError, AttributeError, RuntimeError) as error:
        return str(error).partition("\n")[0].rstrip(".")
    return None


def _convolutions(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, nn.Conv2d)]


def _converted(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last)


def _converted_output(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    return _converted(output)
