"""A low-rank cut: a place in an encoder where all that later layers know of a token is a few numbers."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from engines.errors import UsageError
from engines.models.families import ModelStructure

CONFIG_KEY = "low_rank_cut"
DOWN, UP = "cut_down", "cut_up"
STEM_PREFIX = "cut_"
"""The weights of such a model have a file name of their own, so that a loader that knows nothing of the cut fails,
where it would otherwise give wrong answers."""


@dataclass(frozen=True)
class Bottleneck:
    """In `layer`, counted from 1: on its output for `pca`, and in its first feed-forward matrix for `svd`."""

    method: Literal["pca", "svd"]
    layer: int
    rank: int

    @classmethod
    def of(cls, config: Any) -> "Bottleneck | None":
        record = getattr(config, CONFIG_KEY, None)
        try:
            cut = None if record is None else cls(**record)
        except TypeError as error:
            raise UsageError(
                f"{CONFIG_KEY} in the model's config is not one that this release knows: {record}."
            ) from error
        if cut is not None and cut.method not in ("pca", "svd"):
            raise UsageError(f"the model has a cut by {cut.method!r}, which this release does not know. Upgrade it.")
        return cut

    def write_to(self, config: Any) -> None:
        setattr(config, CONFIG_KEY, dataclasses.asdict(self))

    def install(self, model: Any) -> None:
        """Give a model the factors, as two modules beside its head, and route its forward pass through them."""
        structure = encoder_structure(model)
        layer, names = structure.layers[self.layer - 1], structure.family.feed_forward
        assert names is not None
        width = structure.hidden_size if self.method == "pca" else first_matrix(model, self.layer).out_features
        model.add_module(DOWN, Down(structure.hidden_size, self.rank))
        model.add_module(UP, nn.Linear(self.rank, width))
        projection = _Projection(model)
        if self.method == "pca":
            layer.register_forward_hook(projection.after_layer)
            return
        layer.set_submodule(names.first, projection)
        # The residual would carry the whole activation past the cut.
        layer.get_submodule(names.result).register_forward_hook(projection.note_result)
        layer.get_submodule(names.norm).register_forward_pre_hook(projection.result_alone)


class Down(nn.Module):
    """`scale * (weight @ x + bias)`: ΣVᵀ, with the two kept apart so that each trains at its own size."""

    def __init__(self, width: int, rank: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(rank, width))
        self.bias = nn.Parameter(torch.empty(rank))
        self.scale = nn.Parameter(torch.empty(rank))

    def forward(self, hidden: Tensor) -> Tensor:
        return nn.functional.linear(hidden, self.weight, self.bias) * self.scale


class _Projection(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        # Not as a child. The factors are looked up on each call, since an adapter puts copies in their place.
        vars(self)["_model"] = model
        self._result: list[Tensor] = []

    def forward(self, hidden: Tensor) -> Tensor:
        return getattr(self._model, UP)(getattr(self._model, DOWN)(hidden))

    def after_layer(self, layer: nn.Module, arguments: Any, hidden: Tensor) -> Tensor:
        return self(hidden).to(hidden.dtype)

    def note_result(self, module: nn.Module, arguments: Any, result: Tensor) -> None:
        self._result[:] = [result]

    def result_alone(self, norm: nn.Module, arguments: Any) -> tuple[Tensor]:
        return (self._result.pop().to(arguments[0].dtype),)


def encoder_structure(model: nn.Module) -> ModelStructure:
    return ModelStructure.for_split_training(model)


def first_matrix(model: nn.Module, layer: int) -> Any:
    """The Linear that an `svd` cut in this layer replaces."""
    structure = encoder_structure(model)
    assert structure.family.feed_forward is not None
    return structure.layers[layer - 1].get_submodule(structure.family.feed_forward.first)


def factor_name(name: str) -> str | None:
    """For a tensor of the cut, or an adapter's copy of one, its name among the factors."""
    *modules, own = name.split(".")
    return next((f"{module}.{own}" for module in modules if module in (DOWN, UP)), None)


def stem_for(config: Any, stem: str) -> str:
    """`config` is a transformers config, or its JSON."""
    record = config.get(CONFIG_KEY) if isinstance(config, dict) else getattr(config, CONFIG_KEY, None)
    return STEM_PREFIX + stem if record else stem
