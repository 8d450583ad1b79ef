"""A module's forward and backward pass on a tile of tokens at a time, as one node of the autograd graph.

Only the inputs are saved, and the backward pass computes each tile again. Each weight gets one gradient, summed over
the tiles in fp32, so the hooks of DDP and ZeRO fire once however many tiles there are.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import get_device_states, set_device_states

from engines.kernels import accumulation, torch_adapter
from engines.models.overriding import overriding
from engines.system.memory import trim_heap


def token_count(hidden: Tensor) -> int:
    return math.prod(hidden.shape[:-1])


def can_tile(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether a call's first argument is hidden states, and its other tensors have a row for each of their tokens."""
    if not (args and isinstance(args[0], Tensor) and args[0].is_floating_point() and args[0].ndim > 1):
        return False
    tokens = args[0].shape[:-1]
    has_rows = all(_is_scalar(arg) or (isinstance(arg, Tensor) and arg.shape[:-1] == tokens) for arg in args)
    return has_rows and tokens.numel() > 0 and all(map(_is_scalar, kwargs.values()))


def in_tiles(
    module: nn.Module, forward: Callable[..., Tensor], max_tokens: int, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Tensor:
    """Return `forward(*args, **kwargs)`, computed on at most `max_tokens` at a time. Its weights are `module`'s."""
    call, inputs = _Call(forward, max_tokens, args, kwargs), [arg for arg in args if isinstance(arg, Tensor)]
    if not torch.is_grad_enabled():
        return call.outputs(inputs)
    replay = _Replay(module, inputs[0].device)
    saved = _Save.apply(inputs[0].new_empty(0).requires_grad_(), *(tensor.detach() for tensor in inputs))
    return _Tiled.apply(call, replay, saved, *inputs, *replay.weights)


def _is_scalar(value: Any) -> bool:
    return isinstance(value, bool | int | float | str | None)


class _Call:
    """A call without its tensors, which it must not keep alive."""

    def __init__(
        self, forward: Callable[..., Tensor], max_tokens: int, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        self._forward, self._kwargs = forward, kwargs
        self._scalars = {place: arg for place, arg in enumerate(args) if not isinstance(arg, Tensor)}
        self._count = math.ceil(token_count(args[0]) / max_tokens)

    def __call__(self, tile: Sequence[Tensor]) -> Tensor:
        args = list(tile)
        for place, scalar in self._scalars.items():
            args.insert(place, scalar)
        return self._forward(*args, **self._kwargs)

    def tiles(self, tensor: Tensor) -> Sequence[Tensor]:
        """Split a tensor evenly by token, as one row of a batch. The tiles of a contiguous tensor are views."""
        return tensor.reshape(*[1] * (tensor.ndim - 2), -1, tensor.shape[-1]).tensor_split(self._count, dim=-2)

    def outputs(self, inputs: Sequence[Tensor]) -> Tensor:
        results = map(self, zip(*map(self.tiles, inputs), strict=True))
        first = next(results)
        outputs = first.new_empty(*inputs[0].shape[:-1], first.shape[-1])
        first_tile, *other_tiles = self.tiles(outputs)
        first_tile.copy_(first)
        del first
        for tile in other_tiles:
            tile.copy_(next(results))
        self.release_memory(outputs)
        return outputs

    def release_memory(self, tensor: Tensor) -> None:
        """On a CPU, the tiles leave holes in the heap that no tensor of all tokens can use."""
        if tensor.is_cpu and self._count > 1:
            trim_heap()


class _Replay:
    """The state in which a module ran: its weights, its submodules' overrides, autocast and the random numbers."""

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        parts = list(module.modules())
        self._forwards = {part: vars(part)["forward"] for part in parts[1:] if "forward" in vars(part)}
        # Tensor parallelism may have put a function of a parameter in its place, for the length of this call.
        self._places = {
            (part, name): getattr(part, name)
            for part in parts
            for name, parameter in part.named_parameters(recurse=False)
            if parameter.requires_grad
        }
        self.weights: list[Tensor] = list(dict.fromkeys(self._places.values()))
        """Those that train."""
        self._device = device.type
        self._autocast = torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)
        self._host_generator = torch.get_rng_state()
        self._gpus, self._gpu_generators = get_device_states(torch.empty(0, device=device))

    @contextmanager
    def restored(self, stand_ins: Mapping[Tensor, nn.Parameter]) -> Iterator[None]:
        """Within the block, the tiles draw the same random numbers again, and read `stand_ins` for the weights."""
        with ExitStack() as stack:
            for part, forward in self._forwards.items():
                stack.enter_context(overriding(part, forward=forward))
            for (part, name), weight in self._places.items():
                stack.enter_context(torch_adapter.replacing_parameter(part, name, stand_ins[weight]))
            stack.enter_context(torch.random.fork_rng(devices=self._gpus))
            torch.set_rng_state(self._host_generator)
            if self._gpus:
                set_device_states(self._gpus, self._gpu_generators, device_type=self._device)
            yield

    def autocast(self) -> torch.autocast:
        return torch.autocast(self._device, *self._autocast)


class _Save(torch.autograd.Function):
    """Saves the inputs of `_Tiled` before that runs, where its own would be saved after.

    Gradient checkpointing stops recomputing a block at the last tensor that is saved. A block that ends in its MLP
    then stops here, and the MLP runs twice in all, as it does without tiles.
    """

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        return anchor.clone()

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, replay: _Replay, saved: Tensor, *tensors: Tensor) -> Tensor:
        """`tensors` are the inputs, and then the weights."""
        ctx.call, ctx.replay, ctx.saver = call, replay, saved.grad_fn
        return call.outputs([tensor.detach() for tensor in tensors[: len(tensors) - len(replay.weights)]])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        call, replay, inputs = ctx.call, ctx.replay, ctx.saver.saved_tensors
        grad_inputs = {
            place: tensor.new_zeros(tensor.shape)
            for place, tensor in enumerate(inputs)
            if ctx.needs_input_grad[3 + place]
        }
        grad_tiles = {place: call.tiles(grad) for place, grad in grad_inputs.items()}
        sums = {weight: _sum_for(weight) for weight in replay.weights}
        with replay.restored({weight: _stand_in(weight, total) for weight, total in sums.items()}):
            for number, (grad_output, *tile) in enumerate(zip(*map(call.tiles, (gradient, *inputs)), strict=True)):
                leaves = [tensor.detach() for tensor in tile]
                for place, tiles in grad_tiles.items():
                    leaves[place].requires_grad_().grad = tiles[number]
                with torch.enable_grad(), replay.autocast():
                    output = call(leaves)
                if output.requires_grad:
                    output.backward(grad_output)
        call.release_memory(gradient)
        grad_weights = (None if weight.is_leaf and total is weight.grad else total for weight, total in sums.items())
        return None, None, None, *map(grad_inputs.get, range(len(inputs))), *grad_weights


def _sum_for(weight: Tensor) -> Tensor:
    """Return the tensor that a weight's gradient is summed in: its own `.grad`, where that can be added to."""
    if accumulation.is_due(weight):
        return accumulation.gradient_so_far(weight)
    return torch.zeros_like(weight, dtype=torch.promote_types(weight.dtype, torch.float32))


def _stand_in(weight: Tensor, total: Tensor) -> nn.Parameter:
    """Return a parameter with the weight's values and none of its hooks, whose gradient is added to `total`."""
    stand_in = nn.Parameter(weight.detach())
    stand_in.grad_dtype = total.dtype
    stand_in.grad = total
    return stand_in
