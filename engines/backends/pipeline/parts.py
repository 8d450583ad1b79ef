"""Runs some consecutive modules of a stock model, through that model's own forward pass.

The modules before them are replaced by stubs, and the first one after them ends the pass. So masks, positions, packing,
adapters and the loss all work as they do in the complete model, and every tensor keeps its name.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from torch import Tensor, nn

from engines.models.families import ModelStructure
from engines.models.formats import named_tensors
from engines.models.overriding import overriding
from engines.models.quantised_linear import QuantisedLinear
from engines.models.source import ModelHandle


@dataclass(frozen=True)
class Block:
    """A module on the path through the model. Its first argument is the hidden states, or the token ids."""

    module: nn.Module
    takes_ids: bool = False
    returns_pair: bool = False
    companions: Sequence[nn.Module] = ()
    """Modules that transform its output, which they take as their second argument."""

    def modules(self) -> list[nn.Module]:
        return [self.module, *self.companions]


def blocks_of(structure: ModelStructure) -> list[Block]:
    """The embeddings, then the layers."""
    family = structure.family
    first = structure.modules(family.with_first_layer)
    return [
        *(Block(module, takes_ids=True) for module in structure.modules(family.embeddings)),
        *(
            Block(layer, False, family.layer_returns_pair, () if n else first)
            for n, layer in enumerate(structure.layers)
        ),
    ]


class _EndOfPart(Exception):
    """Ends the model's forward pass where a part ends."""

    def __init__(self, hidden: Tensor) -> None:
        self.hidden = hidden


@dataclass(frozen=True)
class ModelPart:
    """`blocks[start:end]`; with no `end`, all that follows too, up to the model's output."""

    structure: ModelStructure
    blocks: Sequence[Block]
    start: int
    end: int | None

    def modules(self) -> set[nn.Module]:
        """All the modules that this part runs."""
        shared = self.structure.modules(self.structure.family.shared)
        own = [module for block in self.blocks[self.start : self.end] for module in block.modules()]
        if self.end is not None:
            return {module for root in (*own, *shared) for module in root.modules()}
        earlier = {module for block in self.blocks[: self.start] for module in block.modules()}
        return set(_modules_except(self.structure.model, earlier))

    def parameter_names(self, handle: ModelHandle) -> list[str]:
        """A tied parameter belongs to every part that runs one of its modules."""
        held = {id(parameter) for module in self.modules() for parameter in module.parameters(recurse=False)}
        tensors = named_tensors(handle.model)
        return [name for name in handle.names if id(tensors[name]) in held]

    def leave_out_the_rest(self, handle: ModelHandle) -> list[str]:
        """Mark other parts' quantised layers as not to be loaded. Returns the parameters that this part lacks."""
        own, tensors, held = self.modules(), named_tensors(handle.model), set(self.parameter_names(handle))
        for module in handle.model.modules():
            if isinstance(module, QuantisedLinear):
                module.is_on_other_stage = module not in own
        return [name for name in handle.names if name not in held and isinstance(tensors[name], nn.Parameter)]

    def run(self, forward: Callable[[], Any], hidden: Tensor | None) -> Any:
        """`forward` calls the model. Returns the hidden states at this part's end; for the last part, its result."""
        with ExitStack() as stack:

            def stub(module: nn.Module, function: Callable[..., Any]) -> None:
                # A stub must not be recomputed: by the backward pass, it is gone.
                stack.enter_context(overriding(module, forward=function, gradient_checkpointing=False))

            for number, block in enumerate(self.blocks[: self.start], start=1):
                assert hidden is not None
                stub(block.module, self._stub_forward(block, hidden, is_last=number == self.start))
                if block.takes_ids and (table := _table_of(block)) is not None and table.is_meta:
                    # A multimodal model may read a row of it directly, for positions that are not text.
                    zeros = hidden.new_zeros(()).expand(table.shape)
                    stack.enter_context(overriding(block.module, weight=zeros))
                for companion in block.companions:
                    stub(companion, lambda _, output, *__: output)
            if self.end is not None:
                stub(self.blocks[self.end].module, _end_part)
            try:
                return forward()
            except _EndOfPart as end:
                return end.hidden

    def _stub_forward(self, block: Block, hidden: Tensor, *, is_last: bool) -> Callable[..., Any]:
        def forward(*args: Any, **kwargs: Any) -> Any:
            if is_last:
                output = hidden
            elif block.takes_ids:
                ids = args[0] if args else kwargs["input_ids"]
                hidden_size = self.structure.hidden_size if (table := _table_of(block)) is None else table.shape[1]
                output = hidden.new_zeros(*ids.shape, hidden_size)
            else:
                output = args[0] if args else kwargs["hidden_states"]
            return (output, None) if block.returns_pair else output

        return forward


def stages_of(structure: ModelStructure, layers: Sequence[int]) -> list[ModelPart]:
    """`layers` has the number of layers of each stage."""
    blocks = blocks_of(structure)
    boundaries = list(accumulate(layers[:-1], initial=len(blocks) - len(structure.layers)))[1:]
    return [ModelPart(structure, blocks, *ends) for ends in zip([0, *boundaries], [*boundaries, None], strict=True)]


def _end_part(*args: Any, **kwargs: Any) -> None:
    raise _EndOfPart(args[0] if args else kwargs["hidden_states"])


def _table_of(block: Block) -> Tensor | None:
    """The block's embedding table. None for a module that holds several, as BERT's embeddings do."""
    return getattr(block.module, "weight", None)


def _modules_except(module: nn.Module, excluded: set[nn.Module]) -> list[nn.Module]:
    """The module and its descendants, without the subtrees of those in `excluded`."""
    if module in excluded:
        return []
    return [module, *(below for child in module.children() for below in _modules_except(child, excluded))]
