"""Makes the parameters of torch's recurrent layers swappable. It uses a private attribute of `nn.RNNBase`."""

from torch import nn


def drop_weak_references(model: nn.Module) -> None:
    """`torch.utils.swap_tensors` refuses a tensor with a weak reference, and an LSTM keeps one to each of its weights.

    They serve only to notice a replaced parameter, and a swap replaces none.
    """
    for module in model.modules():
        if isinstance(module, nn.RNNBase) and any(parameter.is_meta for parameter in module.parameters()):
            module._flat_weight_refs = [None] * len(module._flat_weight_refs)
