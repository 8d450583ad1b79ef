"""Shards a stock model by its plan. A Llama layer gets two all-reduces each way, as in Megatron-LM."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from engines.backends.tensor_parallel.plan import Style, TensorPlan, head_size_of, is_multi_query
from engines.distributed.mesh import Mesh
from engines.distributed.world import peers_alive
from engines.models.overriding import overriding
from engines.system.seeds import seed_all
from engines.system.timeline import Timeline

_HEAD_COUNTS = ("num_heads", "num_attention_heads", "num_key_value_heads")


class ShardGroup(ABC):
    """The `size` holders of a model's shards, of which this is number `rank`. `what` names a transfer in a profile."""

    rank: int
    size: int

    @abstractmethod
    def all_reduce(self, tensor: Tensor, what: str) -> Tensor:
        """Sum `tensor`, which is contiguous, over the group in place, and return it."""

    @abstractmethod
    def all_gather(self, tensor: Tensor, what: str) -> Tensor:
        """All the parts, joined along the last dimension."""

    def own_part(self, tensor: Tensor, dimension: int = -1) -> Tensor:
        return _copy(tensor.tensor_split(self.size, dimension)[self.rank])


class RankGroup(ShardGroup):
    """The ranks of one replica. The constructor is collective."""

    def __init__(self, mesh: Mesh, timeline: Timeline) -> None:
        self.rank, self.size = mesh.tp_rank, mesh.tp_size
        self._group, self._timeline = mesh.tp_group(), timeline

    def all_reduce(self, tensor: Tensor, what: str) -> Tensor:
        with self._timeline.span("send", f"add up the shards' {what}"), peers_alive():
            dist.all_reduce(tensor, group=self._group)
        return tensor

    def all_gather(self, tensor: Tensor, what: str) -> Tensor:
        parts = [tensor.new_empty(tensor.shape) for _ in range(self.size)]
        with self._timeline.span("send", f"gather the shards' {what}"), peers_alive():
            dist.all_gather(parts, tensor.contiguous(), group=self._group)
        return torch.cat(parts, dim=-1)


class Sharder:
    """Shards a model in place. Closing `undo` removes the hooks and overrides; the parameters stay sharded."""

    def __init__(self, group: ShardGroup, undo: ExitStack) -> None:
        self._group, self._undo = group, undo
        self._last_input: tuple[Tensor, Tensor] | None = None
        self._own_generator: ExitStack | None = None

    def shard(self, plan: TensorPlan) -> None:
        for parameter, dimension in plan.sharded_parameters():
            parameter.data = self._group.own_part(parameter.data, dimension)
        for name, style in plan.styles.items():
            if style is Style.SHARED_BY_HEADS:
                # Each rank sees only its own heads' part of the gradient.
                norm = plan.root.get_submodule(name)
                self._exchange_gradients(norm, list(norm.modules()), self._summing_gradient)
            elif style is not Style.PER_HEAD:
                self._override_linear(plan.root.get_submodule(name), style)
        for block in plan.blocks_with(Style.COLWISE_GATHER_OUTPUT):
            # Every rank computes these in full, but a GPU's attention rounds its gradient differently each time.
            self._exchange_gradients(block, plan.unplanned_modules(block), self._averaging_gradient)
        for block in plan.blocks_with(Style.COLWISE, Style.COLWISE_GATHER_OUTPUT):
            self._undo.enter_context(block.register_forward_hook(lambda *_: self._leave_block(), always_call=True))
        for block in plan.blocks_with(Style.COLWISE):
            if head_size_of(block) is not None:
                self._count_own_heads(block)

    def _override_linear(self, layer: Any, style: Style) -> None:
        forwards = {
            Style.COLWISE: self._colwise,
            Style.ROWWISE: self._rowwise,
            Style.COLWISE_GATHER_OUTPUT: self._colwise_gathering_output,
            Style.ROWWISE_SPLIT_INPUT: self._rowwise_splitting_input,
            Style.SINGLE_HEAD: self._single_head,
        }
        # Hooks on these layers would stop the feed-forward block from being fused.
        self._undo.enter_context(overriding(layer, forward=partial(forwards[style], layer)))

    def _count_own_heads(self, attention: Any) -> None:
        counts = {name: vars(attention)[name] for name in _HEAD_COUNTS if name in vars(attention)}
        if is_multi_query(attention):
            counts.pop("num_key_value_heads", None)
            counts["num_key_value_groups"] = attention.num_key_value_groups
        own = {name: count // self._group.size for name, count in counts.items()}
        self._undo.enter_context(overriding(attention, **own))

    def _exchange_gradients(
        self, block: nn.Module, modules: Sequence[nn.Module], exchanging: Callable[[Tensor], Tensor]
    ) -> None:
        """While `block` runs, these modules' weights pass through `exchanging`. Hooks leave it free to be fused."""
        call = ExitStack()

        def before(*_: Any) -> None:
            for module in modules:
                weights = {name: exchanging(weight) for name, weight in module.named_parameters(recurse=False)}
                call.enter_context(overriding(module, **weights))

        self._undo.enter_context(block.register_forward_pre_hook(before))
        self._undo.enter_context(block.register_forward_hook(lambda *_: call.close(), always_call=True))

    def _colwise(self, layer: Any, inputs: Tensor) -> Tensor:
        if layer.training and self._own_generator is None:
            self._own_generator = self._fork_generator(inputs.device)
        return nn.functional.linear(self._shared_input(inputs), layer.weight, layer.bias)

    def _colwise_gathering_output(self, layer: Any, inputs: Tensor) -> Tensor:
        own = nn.functional.linear(self._shared_input(inputs), layer.weight, layer.bias)
        return _Exchange.apply(own, partial(self._group.all_gather, what="outputs"), self._group.own_part)

    def _single_head(self, layer: Any, inputs: Tensor) -> Tensor:
        return self._summing_gradient(nn.functional.linear(inputs, layer.weight, layer.bias))

    def _rowwise(self, layer: Any, inputs: Tensor) -> Tensor:
        self._leave_block()
        total = nn.functional.linear(inputs, layer.weight)
        # Unseen by autograd, since the sum's gradient is each term's.
        self._group.all_reduce(total.detach(), "outputs")
        return total if layer.bias is None else total + layer.bias.to(total.dtype)

    def _rowwise_splitting_input(self, layer: Any, inputs: Tensor) -> Tensor:
        own = _Exchange.apply(inputs, self._group.own_part, partial(self._group.all_gather, what="gradients"))
        return self._rowwise(layer, own)

    def _shared_input(self, inputs: Tensor) -> Tensor:
        """Projections of the same input, such as q, k and v, share one all-reduce of its gradient."""
        if self._last_input is None or self._last_input[0] is not inputs:
            self._last_input = inputs, self._summing_gradient(inputs)
        return self._last_input[1]

    def _summing_gradient(self, tensor: Tensor) -> Tensor:
        # Autograd may have handed the same gradient to another branch too.
        return _Exchange.apply(tensor, Tensor.detach, lambda own: self._group.all_reduce(_copy(own), "gradients"))

    def _averaging_gradient(self, tensor: Tensor) -> Tensor:
        group = self._group
        return _Exchange.apply(
            tensor, Tensor.detach, lambda own: group.all_reduce(_copy(own), "gradients") / group.size
        )

    def _fork_generator(self, device: torch.device) -> ExitStack:
        """A replica's ranks draw the same random numbers, but their heads must not all get the same dropout mask."""
        seed, stack = int(torch.randint(2**62, (), device="cpu")), ExitStack()
        stack.enter_context(torch.random.fork_rng(devices=[device] if device.type == "cuda" else []))
        seed_all(device, seed, self._group.rank)
        return stack

    def _leave_block(self) -> None:
        """From here on the ranks have the same values again, and must draw the same dropout masks."""
        if self._own_generator is not None:
            self._own_generator.close()
        self._last_input = self._own_generator = None


class _Exchange(torch.autograd.Function):
    """Applies one function in the forward pass, and another to the gradient in the backward pass."""

    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor, of_value: Callable[[Tensor], Tensor], of_gradient: Callable[[Tensor], Tensor]
    ) -> Tensor:
        ctx.of_gradient = of_gradient
        return of_value(tensor)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return ctx.of_gradient(gradients[0]), None, None


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)
