"""A model's modules under the names that its tensor-parallel plan knows, whatever adapters wrap them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from torch import Tensor, nn

from engines.models.families import CannotPartition
from engines.models.quantised_linear import QuantisedLinear


class Member(NamedTuple):
    name: str
    """Without adapters. A module that trains in full shares it with its frozen original."""
    module: Any
    parent: Any


class Projection(NamedTuple):
    """A linear layer. The model calls `layer`, which is `base` or LoRA around it."""

    layer: Any
    base: Any
    downs: Sequence[Any] = ()
    ups: Sequence[Any] = ()
    magnitudes: Sequence[Any] = ()

    @classmethod
    def of(cls, member: Member) -> "Projection":
        layer = member.module
        parts = _peft().lora_parts(layer) if _is_pefts(layer) else None
        projection = cls(layer, *parts) if parts else cls(layer, layer)
        if type(base := projection.base) is not nn.Linear and not isinstance(base, QuantisedLinear):
            raise CannotPartition(f"its plan shards {member.name}, which is a {type(base).__name__} and not a Linear")
        return projection

    def size(self, dimension: int) -> int:
        """Of the unsharded weight."""
        return self.base.in_features if dimension else self.base.out_features

    def sharded_parameters(self, dimension: int) -> Iterator[nn.Parameter]:
        """Those that are sharded along the same dimension as the weight."""
        modules = [self.base, *self.downs] if dimension else [self.base, *self.ups, *self.magnitudes]
        for module in modules:
            yield from (each for each in module.parameters(recurse=False) if each.ndim > dimension)

    def replicated_modules(self, dimension: int) -> Sequence[Any]:
        """The adapter's other modules. Each rank has all of their weights, but only a term of their gradients."""
        return [*self.ups, *self.magnitudes] if dimension else self.downs


def members_of(root: nn.Module) -> list[Member]:
    """Every module within `root`, once, but for the parts of an adapted layer."""
    found: dict[nn.Module, Member] = {}

    def visit(parent: nn.Module, prefix: str) -> None:
        for key, child in parent.named_children():
            for module in _in_place_of(child, prefix + key):
                if module not in found:
                    found[module] = Member(prefix + key, module, parent)
                    if not _is_pefts(module):
                        visit(module, f"{prefix}{key}.")

    visit(root, "")
    return list(found.values())


def adapter_dropouts(module: nn.Module) -> list[nn.Module]:
    return _peft().lora_dropouts(module) if _is_pefts(module) else []


def passing_norms(magnitude: nn.Module, through: Callable[[Tensor], Tensor]) -> AbstractContextManager[None]:
    return _peft().passing_norms(magnitude, through)


def _in_place_of(module: nn.Module, name: str) -> list[nn.Module]:
    if not _is_pefts(module):
        return [module]
    if method := _peft().other_method(module):
        raise CannotPartition(f"its adapter for {name} is {method}, and only LoRA and DoRA on layers are sharded")
    return _peft().copies_in(module) if _peft().is_full_copy(module) else [module]


def _is_pefts(module: nn.Module) -> bool:
    return type(module).__module__.startswith("peft.")


def _peft() -> Any:
    """peft takes seconds to import, and only its users should wait for that."""
    from engines.models.adapters import peft_adapter

    return peft_adapter
