"""Where a model can be partitioned, with the module names of architectures that publish no parallel plan."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from engines.errors import UsageError
from engines.models import transformers_adapter


class CannotPartition(Exception):
    """The message is the reason, as a clause about the model. The caller adds the flag and the remedy."""


@dataclass(frozen=True)
class FeedForward:
    """A feed-forward block's modules, for a bottleneck inside it.

    The block ends in `norm(result + residual)`, and `first` is its first matrix.
    """

    before: tuple[str, ...]
    first: str
    result: str
    norm: str


@dataclass(frozen=True)
class Family:
    """An architecture's module names, relative to the base model. All other modules run after the last layer."""

    embeddings: tuple[str, ...]
    layers: str
    layer_returns_pair: bool = False
    with_first_layer: tuple[str, ...] = ()
    shared: tuple[str, ...] = ()
    """Modules that every pipeline stage runs."""
    tp_plan: Mapping[str, str] | None = None
    """In the form of transformers' `base_model_tp_plan`."""
    feed_forward: FeedForward | None = None


_BERT = Family(
    ("embeddings",),
    "encoder.layer",
    tp_plan={
        "encoder.layer.*.attention.self.query": "colwise",
        "encoder.layer.*.attention.self.key": "colwise",
        "encoder.layer.*.attention.self.value": "colwise",
        "encoder.layer.*.attention.output.dense": "rowwise",
        "encoder.layer.*.intermediate.dense": "colwise",
        "encoder.layer.*.output.dense": "rowwise",
    },
    feed_forward=FeedForward(("attention",), "intermediate.dense", "output.dropout", "output.LayerNorm"),
)

_FAMILIES = {
    "bert": _BERT,
    "roberta": _BERT,
    "xlm-roberta": _BERT,
    "distilbert": Family(
        ("embeddings",),
        "transformer.layer",
        feed_forward=FeedForward(("attention", "sa_layer_norm"), "ffn.lin1", "ffn", "output_layer_norm"),
    ),
    "deberta-v2": Family(
        ("embeddings",),
        "encoder.layer",
        layer_returns_pair=True,
        with_first_layer=("encoder.conv",),
        shared=("encoder.rel_embeddings", "encoder.LayerNorm"),
    ),
    "gpt2": Family(("wte", "wpe"), "h"),
}


@dataclass(frozen=True)
class ModelStructure:
    """A transformers model, and the places of its embeddings and layers."""

    model: Any
    family: Family

    @classmethod
    def for_split_training(cls, model: nn.Module) -> "ModelStructure":
        inner = stock_model(model)
        known = [name for name, family in _FAMILIES.items() if family.feed_forward]
        if inner is None or inner.config.model_type not in known:
            name = type(transformers_adapter.inner_model(model) or model).__name__
            raise UsageError(
                f"split training does not know how to partition a {name}. It takes transformers' models of the types "
                f"{', '.join(known)}. ZeRO (--deepspeed zero3) shards any model."
            )
        return cls(inner, _FAMILIES[inner.config.model_type])

    @property
    def layers(self) -> list[Any]:
        return list(self.model.base_model.get_submodule(self.family.layers))

    @property
    def hidden_size(self) -> int:
        return self.model.config.get_text_config().hidden_size

    def modules(self, names: tuple[str, ...]) -> list[nn.Module]:
        """Return the named modules that exist under this model's config."""
        present = dict(self.model.base_model.named_modules()) if names else {}
        return [present[name] for name in names if name in present]


def stock_model(model: nn.Module) -> Any:
    """Return the model without any PEFT wrapper if its class is one of transformers' own, and None otherwise."""
    inner = transformers_adapter.inner_model(model)
    # Remote code may do anything under a known class name.
    return inner if type(inner).__module__.startswith("transformers.models.") else None


def listed_family(model: Any) -> Family | None:
    """Return the model's built-in entry, if it has one. The parity tests cover these, so they need no check."""
    return _FAMILIES.get(model.config.model_type)


def text_backbone(model: Any) -> Any:
    """Return the innermost transformers model with the input embeddings: of a multimodal model, the language model."""
    if (embeddings := transformers_adapter.input_embeddings(model)) is None:
        raise CannotPartition("it does not say which layer embeds its tokens")
    models = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    return next(inner for inner in reversed(models) if embeddings in inner.modules())
