"""BatchNorm in a forward pass of one example, which an epoch's last step or an uneven share can leave."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

_KINDS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


@contextmanager
def bearing_lone_examples(model: nn.Module) -> Iterator[None]:
    """A layer that meets a single value for each channel uses its running statistics, where PyTorch would raise."""

    def before(layer: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        layer.training = layer.training and arguments[0].numel() > arguments[0].shape[1]

    def after(layer: nn.Module, *_: Any) -> None:
        layer.training = True

    with ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, _KINDS) and layer.training:
                hooks.enter_context(layer.register_forward_pre_hook(before))
                hooks.enter_context(layer.register_forward_hook(after, always_call=True))
        yield
