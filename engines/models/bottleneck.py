"""A low-rank bottleneck in an encoder: later layers see only `rank` values for each token."""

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
"""Prefixes the name of such a model's weights file.

A loader that does not know the bottleneck then fails, where it would otherwise give wrong predictions.
"""


@dataclass(frozen=True)
class Bottleneck:
    """A bottleneck in `layer`, counted from 1: on its output for `pca`, in its first feed-forward matrix for `svd`."""

    method: Literal["pca", "svd"]
    layer: int
    rank: int

    @classmethod
    def of(cls, config: Any) -> "Bottleneck | None":
        record = getattr(config, CONFIG_KEY, None)
        try:
            bottleneck = None if record is None else cls(**record)
        except TypeError as error:
            raise UsageError(
                f"{CONFIG_KEY} in the model's config is not one that this release knows: {record}."
            ) from error
        if bottleneck is not None and bottleneck.method not in ("pca", "svd"):
            raise UsageError(f"this release does not know the model's {bottleneck.method!r} bottleneck. Upgrade it.")
        return bottleneck

    def write_to(self, config: Any) -> None:
        setattr(config, CONFIG_KEY, dataclasses.asdict(self))

    def install(self, model: Any) -> None:
        """Add the two low-rank factors to the model, beside its head, and route its forward pass through them."""
        structure = encoder_structure(model)
        layer, names = structure.layers[self.layer - 1], structure.family.feed_forward
        assert names is not None
        out_features = structure.hidden_size if self.method == "pca" else first_matrix(model, self.layer).out_features
        model.add_module(DOWN, Down(structure.hidden_size, self.rank))
        model.add_module(UP, nn.Linear(self.rank, out_features))
        projection = _Projection(model)
        if self.method == "pca":
            layer.register_forward_hook(projection.after_layer)
            return
        layer.set_submodule(names.first, projection)
        # The residual would carry the whole activation past the bottleneck.
        layer.get_submodule(names.result).register_forward_hook(projection.save_result)
        layer.get_submodule(names.norm).register_forward_pre_hook(projection.drop_residual)


class Down(nn.Module):
    """Computes `scale * (weight @ x + bias)`. This is ΣVᵀ, kept in two parts so each trains at its own scale."""

    def __init__(self, hidden_size: int, rank: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(rank, hidden_size))
        self.bias = nn.Parameter(torch.empty(rank))
        self.scale = nn.Parameter(torch.empty(rank))

    def forward(self, hidden: Tensor) -> Tensor:
        return nn.functional.linear(hidden, self.weight, self.bias) * self.scale


class _Projection(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        # Not registered as a submodule. The factors are looked up on each call, since an adapter replaces them with
        # copies.
        vars(self)["_model"] = model
        self._result: list[Tensor] = []

    def forward(self, hidden: Tensor) -> Tensor:
        return getattr(self._model, UP)(getattr(self._model, DOWN)(hidden))

    def after_layer(self, layer: nn.Module, arguments: Any, hidden: Tensor) -> Tensor:
        return self(hidden).to(hidden.dtype)

    def save_result(self, module: nn.Module, arguments: Any, result: Tensor) -> None:
        self._result[:] = [result]

    def drop_residual(self, norm: nn.Module, arguments: Any) -> tuple[Tensor]:
        return (self._result.pop().to(arguments[0].dtype),)


def encoder_structure(model: nn.Module) -> ModelStructure:
    return ModelStructure.for_split_training(model)


def first_matrix(model: nn.Module, layer: int) -> Any:
    """Return the Linear that an `svd` bottleneck in this layer replaces."""
    structure = encoder_structure(model)
    assert structure.family.feed_forward is not None
    return structure.layers[layer - 1].get_submodule(structure.family.feed_forward.first)


def factor_name(name: str) -> str | None:
    """Return a bottleneck tensor's name within the factors, also for an adapter's copy. None for other tensors."""
    *modules, own = name.split(".")
    return next((f"{module}.{own}" for module in modules if module in (DOWN, UP)), None)


def stem_for(config: Any, stem: str) -> str:
    """Return the stem of the weights file's name. `config` is a transformers config, or its JSON."""
    record = config.get(CONFIG_KEY) if isinstance(config, dict) else getattr(config, CONFIG_KEY, None)
    return STEM_PREFIX + stem if record else stem
