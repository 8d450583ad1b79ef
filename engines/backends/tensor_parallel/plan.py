"""How each of a model's modules is sharded under tensor parallelism, read from its `base_model_tp_plan`."""

import enum
import math
import re
from collections.abc import Iterator
from typing import Any

from torch import nn

from engines.backends.tensor_parallel.members import Member, Projection, members_of
from engines.models.families import CannotPartition, listed_family, text_backbone
from engines.models.quantised_linear import QuantisedLinear


class Style(enum.Enum):
    COLWISE = enum.auto()
    """A Linear that is sharded by its outputs. Each rank goes on with its own heads or columns."""
    ROWWISE = enum.auto()
    """A Linear that is sharded by its inputs, which are a rank's own. The ranks' outputs are all-reduced."""
    COLWISE_GATHER_OUTPUT = enum.auto()
    """For fused projections and norms across all heads: every rank goes on with the complete output."""
    ROWWISE_SPLIT_INPUT = enum.auto()
    """Takes its part of a complete input."""
    SHARED_BY_HEADS = enum.auto()
    """An unsharded module, such as a norm, that each rank applies to its own heads."""
    SINGLE_HEAD = enum.auto()
    """The unsharded projection of multi-query attention's one key or value head, which all ranks read."""


_STYLES = {
    "colwise": Style.COLWISE,
    "rowwise": Style.ROWWISE,
    "colwise_gather_output": Style.COLWISE_GATHER_OUTPUT,
    "colwise_rep": Style.COLWISE_GATHER_OUTPUT,
    "rowwise_split_input": Style.ROWWISE_SPLIT_INPUT,
    "rowwise_rep": Style.ROWWISE_SPLIT_INPUT,
    "replicated_with_grad_allreduce": Style.SHARED_BY_HEADS,
}
# Embeddings stay unsharded, and every parameter is a plain local tensor already.
_NOTHING_TO_DO = ("embedding_rowwise", "embedding_colwise", "replicate", "local_params")
SHARDED_DIMENSION = {Style.COLWISE: 0, Style.COLWISE_GATHER_OUTPUT: 0, Style.ROWWISE: 1, Style.ROWWISE_SPLIT_INPUT: 1}
_HEAD_SIZES = ("head_dim", "head_size", "attention_head_size")
_KEYS_AND_VALUES = ("k_proj", "v_proj")


class TensorPlan:
    """`styles` has a style for each member that needs one, and `per_head` the parameters with a value for each head."""

    def __init__(self, model: Any) -> None:
        family = listed_family(model)
        root = model.base_model if family else text_backbone(model)
        self._patterns = (family.tp_plan if family else root.config.base_model_tp_plan) or {}
        # The trial would pass, but each rank would hold nearly all of the model, and repeat most of its work.
        if any(name.endswith(".experts") for name, _ in root.named_modules()):
            raise CannotPartition("it is a mixture of experts, and experts are not sharded")
        self.members = members_of(root)
        self.styles = dict(self._read_styles())
        self.per_head = list(self._read_parameters())
        self.projections = {
            member: Projection.of(member) for member, style in self.styles.items() if style in SHARDED_DIMENSION
        }
        if not self.projections:
            raise CannotPartition("its config has no base_model_tp_plan for its layers")

    def dimension_of(self, member: Member) -> int | None:
        """The dimension along which a member's weight is sharded, if it is."""
        return SHARDED_DIMENSION[self.styles[member]] if member in self.projections else None

    def blocks_with(self, *styles: Style) -> set[Any]:
        """The attention and feed-forward modules that have a Linear of one of these styles."""
        return {member.parent for member, style in self.styles.items() if style in styles}

    def unplanned_modules(self, block: nn.Module) -> list[nn.Module]:
        """Those within the block that have weights, and no style."""
        planned = {part for member in self.styles for part in member.module.modules()}
        return [each for each in block.modules() if each not in planned and list(each.parameters(recurse=False))]

    def check_size(self, shards: int) -> None:
        """Every rank must get equally many whole heads, equally many columns, and whole blocks of quantised values."""
        counts = sorted(set(self._counts()))
        common = math.gcd(*(count for count, _ in counts))
        for count, what in counts:
            if count % shards:
                sizes = [str(size) for size in range(2, common + 1) if common % size == 0]
                advice = f". Use a size of {' or '.join(sizes)}" if sizes else ""
                raise CannotPartition(f"{shards} does not divide the model's {count} {what}{advice}")
        for member, projection in self.projections.items():
            consecutive = projection.size(1) * (1 if self.dimension_of(member) else projection.size(0)) // shards
            if isinstance(projection.base, QuantisedLinear) and consecutive % projection.base.block_size:
                raise CannotPartition(
                    f"a shard of {member.name} would end inside a block of {projection.base.block_size} 4-bit values, "
                    "which share a scale. --load_in_8bit has no such blocks"
                )

    def _read_styles(self) -> Iterator[tuple[Member, Style]]:
        for member in self.members:
            if (planned := self._planned(member.name)) is None:
                continue
            if planned not in _STYLES:
                raise CannotPartition(f"its plan has the style {planned!r} for {member.name}, which is not supported")
            style = _STYLES[planned]
            if style is Style.COLWISE and member.name.endswith(_KEYS_AND_VALUES) and is_multi_query(member.parent):
                style = Style.SINGLE_HEAD
            yield member, style

    def _read_parameters(self) -> Iterator[nn.Parameter]:
        for member in self.members:
            for key, parameter in member.module.named_parameters(recurse=False):
                if (planned := self._planned(name := f"{member.name}.{key}")) is None:
                    continue
                if planned != "colwise" or parameter.ndim != 1:
                    raise CannotPartition(f"its plan has the style {planned!r} for {name}, which is not supported")
                yield parameter

    def _planned(self, name: str) -> str | None:
        planned = self._patterns.get(re.sub(r"\b\d+\b", "*", name))
        return None if planned in _NOTHING_TO_DO else planned

    def _counts(self) -> Iterator[tuple[int, str]]:
        """What the number of shards must divide. Read from the modules, since it may differ from layer to layer."""
        for member, projection in self.projections.items():
            name, style = member.name, self.styles[member]
            size, head_size = projection.size(SHARDED_DIMENSION[style]), head_size_of(member.parent)
            if style not in (Style.COLWISE, Style.ROWWISE) or size % (head_size or 1):
                yield size, f"columns of {name.rpartition('.')[2]}"
            elif head_size is None:
                yield size, "feed-forward columns"
            else:
                yield size // head_size, "key/value heads" if name.endswith(_KEYS_AND_VALUES) else "attention heads"


def head_size_of(module: nn.Module) -> int | None:
    """The size of one attention head; None if the module is not attention."""
    return next((size for name in _HEAD_SIZES if isinstance(size := getattr(module, name, None), int)), None)


def is_multi_query(module: Any) -> bool:
    """Whether it is an attention module whose several heads all share one key and one value."""
    groups, head_size = getattr(module, "num_key_value_groups", 1), head_size_of(module)
    if groups == 1 or head_size is None or not hasattr(module, "o_proj"):
        return False
    return module.o_proj.in_features == groups * head_size
