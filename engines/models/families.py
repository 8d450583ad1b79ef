"""The modules at which a model is partitioned, and their names for the architectures that publish no plan."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from engines.errors import UsageError
from engines.models import transformers_adapter


class CannotPartition(Exception):
    """Its text is the cause, as a clause about the model. The caller knows the flag and the way out."""


@dataclass(frozen=True)
class FeedForward:
    """A layer's modules, for a cut within it: `norm(result + residual)`, with `first` the first matrix."""

    before: tuple[str, ...]
    first: str
    result: str
    norm: str


@dataclass(frozen=True)
class Family:
    """Names are relative to the base model. What none of them covers runs after the last layer."""

    embeddings: tuple[str, ...]
    layers: str
    layer_returns_pair: bool = False
    with_first_layer: tuple[str, ...] = ()
    shared: tuple[str, ...] = ()
    """What every pipeline stage runs."""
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
    """A transformers model, and where its parts are."""

    model: Any
    family: Family

    @classmethod
    def for_split_training(cls, model: nn.Module) -> "ModelStructure":
        inner = stock_model(model)
        known = [name for name, family in _FAMILIES.items() if family.feed_forward]
        if inner is None or inner.config.model_type not in known:
            name = type(transformers_adapter.inner_model(model) or model).__name__
            raise UsageError(
                f"split training does not know how to cut a {name}. It takes transformers' models of the types "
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
        """Those of the named that this model's config gives it."""
        present = dict(self.model.base_model.named_modules()) if names else {}
        return [present[name] for name in names if name in present]


def stock_model(model: nn.Module) -> Any:
    """The model, without any PEFT wrapper, if its class is one of transformers' own; else None."""
    inner = transformers_adapter.inner_model(model)
    # A model's own code may do anything under a known name.
    return inner if type(inner).__module__.startswith("transformers.models.") else None


def listed_family(model: Any) -> Family | None:
    """The parity tests prove these entries, so they need no trial."""
    return _FAMILIES.get(model.config.model_type)


def text_backbone(model: Any) -> Any:
    """The innermost transformers model that has the input embeddings: in a multimodal one, the language model."""
    embeddings = model.get_input_embeddings()
    models = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    return next(inner for inner in reversed(models) if embeddings in inner.modules())
