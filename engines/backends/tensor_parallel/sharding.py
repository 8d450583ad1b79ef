"""Shards a stock model by its plan. A Llama layer gets two all-reduces each way, as in Megatron-LM.

LoRA follows its layer. Where that is sharded by its outputs, so are B and DoRA's magnitudes, and where by its inputs,
so is A. The adapter's other weights are replicated, and their gradients are all-reduced.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from engines.backends.tensor_parallel.members import Projection, adapter_dropouts, passing_norms
from engines.backends.tensor_parallel.plan import SHARDED_DIMENSION, Style, TensorPlan, head_size_of, is_multi_query
from engines.distributed.mesh import Mesh
from engines.distributed.world import peers_alive
from engines.models.overriding import overriding
from engines.models.quantised_linear import Partition, QuantisedLinear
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
        for parameter in plan.per_head:
            parameter.data = self._group.own_part(parameter.data, 0)
        for member, style in plan.styles.items():
            if style is Style.SHARED_BY_HEADS:
                # Each rank sees only its own heads' part of the gradient.
                self._exchange_gradients(member.module, list(member.module.modules()), self._summing_gradient)
            elif style is Style.SINGLE_HEAD:
                self._override(member.module, partial(self._single_head, member.module))
            else:
                self._shard_projection(plan.projections[member], style)
        for member in plan.members:
            for dropout in adapter_dropouts(member.module):
                self._override(dropout, partial(self._adapter_dropout, dropout, plan.dimension_of(member) == 1))
        for block in plan.blocks_with(Style.COLWISE_GATHER_OUTPUT):
            # Every rank computes these in full, but a GPU's attention rounds its gradient differently each time.
            self._exchange_gradients(block, plan.unplanned_modules(block), self._averaging_gradient)
        for block in plan.blocks_with(Style.COLWISE, Style.COLWISE_GATHER_OUTPUT):
            self._undo.enter_context(block.register_forward_hook(lambda *_: self._leave_block(), always_call=True))
        for block in plan.blocks_with(Style.COLWISE):
            if head_size_of(block) is not None:
                self._count_own_heads(block)

    def _shard_projection(self, projection: Projection, style: Style) -> None:
        group, dimension = self._group, SHARDED_DIMENSION[style]
        for parameter in projection.sharded_parameters(dimension):
            parameter.data = group.own_part(parameter.data, dimension)
        if isinstance(projection.base, QuantisedLinear):
            projection.base.partition = Partition(dimension, group.rank, group.size)
        if dimension == 1:
            for magnitude in projection.magnitudes:
                self._undo.enter_context(passing_norms(magnitude, self._complete_norms))
        forwards = {
            Style.COLWISE: self._colwise,
            Style.ROWWISE: self._rowwise,
            Style.COLWISE_GATHER_OUTPUT: self._colwise_gathering_output,
            Style.ROWWISE_SPLIT_INPUT: self._rowwise_splitting_input,
        }
        self._override(projection.layer, partial(forwards[style], projection))

    def _override(self, module: nn.Module, forward: Callable[[Tensor], Tensor]) -> None:
        # Hooks on these layers would stop the feed-forward block from being fused.
        self._undo.enter_context(overriding(module, forward=forward))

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

    def _colwise(self, projection: Projection, inputs: Tensor) -> Tensor:
        if projection.layer.training:
            self._choose_generator(inputs.device, is_own=True)
        return self._own_outputs(projection, self._shared_input(inputs), dimension=0)

    def _colwise_gathering_output(self, projection: Projection, inputs: Tensor) -> Tensor:
        own = self._own_outputs(projection, self._shared_input(inputs), dimension=0)
        return _Exchange.apply(own, partial(self._group.all_gather, what="outputs"), self._group.own_part)

    def _single_head(self, layer: Any, inputs: Tensor) -> Tensor:
        return self._summing_gradient(type(layer).forward(layer, inputs))

    def _rowwise(self, projection: Projection, inputs: Tensor) -> Tensor:
        self._leave_block()
        bias = projection.base.bias
        with overriding(projection.base, bias=None):
            total = self._own_outputs(projection, inputs, dimension=1)
        # Unseen by autograd, since the sum's gradient is each term's.
        self._group.all_reduce(total.data, "outputs")
        return total if bias is None else total + bias.to(total.dtype)

    def _rowwise_splitting_input(self, projection: Projection, inputs: Tensor) -> Tensor:
        own = _Exchange.apply(inputs, self._group.own_part, partial(self._group.all_gather, what="gradients"))
        return self._rowwise(projection, own)

    def _own_outputs(self, projection: Projection, inputs: Tensor, dimension: int) -> Tensor:
        """The layer's own forward pass on this rank's shards. An adapter's, too, is a sum over the input's columns."""
        with ExitStack() as call:
            for module in projection.replicated_modules(dimension):
                # By attribute, since a tiled MLP puts stand-ins in the parameters' places.
                names = [name for name, _ in module.named_parameters(recurse=False)]
                weights = {name: self._summing_gradient(getattr(module, name)) for name in names}
                if "bias" in weights:
                    # Every rank adds it to its term of the sum.
                    weights["bias"] = weights["bias"] / self._group.size
                call.enter_context(overriding(module, **weights))
            return type(projection.layer).forward(projection.layer, inputs)

    def _complete_norms(self, norms: Tensor) -> Tensor:
        """From the norms of this rank's part of each row."""
        return self._group.all_reduce(norms.detach().float().square(), "norms").sqrt().to(norms.dtype)

    def _adapter_dropout(self, dropout: nn.Module, has_own_input: bool, inputs: Tensor) -> Tensor:
        """The ranks' masks must make up one mask: equal for an input that all have, and unrelated for their own."""
        if not dropout.training:
            return inputs
        was_own = self._own_generator is not None
        self._choose_generator(inputs.device, is_own=has_own_input)
        outputs = type(dropout).forward(dropout, inputs)
        self._choose_generator(inputs.device, is_own=was_own)
        return outputs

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

    def _choose_generator(self, device: torch.device, *, is_own: bool) -> None:
        """A replica's ranks draw the same random numbers, but their heads must not all get the same dropout mask."""
        if not is_own:
            self._share_generator()
        elif self._own_generator is None:
            seed, self._own_generator = int(torch.randint(2**62, (), device="cpu")), ExitStack()
            self._own_generator.enter_context(torch.random.fork_rng(devices=[device] if device.type == "cuda" else []))
            seed_all(device, seed, self._group.rank)

    def _share_generator(self) -> None:
        if self._own_generator is not None:
            self._own_generator.close()
        self._own_generator = None

    def _leave_block(self) -> None:
        """From here on the ranks have the same values again, and must draw the same dropout masks."""
        self._share_generator()
        self._last_input = None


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
