"""The architectures that can be cut apart, and the names of the modules at which they are cut."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from engines.errors import UsageError
from engines.models import transformers_adapter


@dataclass(frozen=True)
class Sharding:
    """A layer's modules under tensor parallelism. Matrices cut by their outputs feed those cut by their inputs."""

    by_outputs: tuple[str, ...]
    by_inputs: tuple[str, ...]
    heads: str
    columns: str
    """This and `heads` are the modules whose input goes to the matrices that are cut by outputs, and nowhere else."""
    head_norms: tuple[str, ...] = ()
    """Norms that all heads share, so that each rank sees only a part of their gradient."""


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
    """What every layer reads."""
    sharding: Sharding | None = None
    feed_forward: FeedForward | None = None


_BERT = Family(
    ("embeddings",),
    "encoder.layer",
    sharding=Sharding(
        ("attention.self.query", "attention.self.key", "attention.self.value", "intermediate.dense"),
        ("attention.output.dense", "output.dense"),
        "attention.self",
        "intermediate",
    ),
    feed_forward=FeedForward(("attention",), "intermediate.dense", "output.dropout", "output.LayerNorm"),
)
_LLAMA_SHARDING = Sharding(
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj"),
    ("self_attn.o_proj", "mlp.down_proj"),
    "self_attn",
    "mlp",
)
_LLAMA = Family(("embed_tokens",), "layers", sharding=_LLAMA_SHARDING)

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
    "gpt_neox": Family(("embed_in",), "layers"),
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": replace(_LLAMA, sharding=replace(_LLAMA_SHARDING, head_norms=("self_attn.q_norm", "self_attn.k_norm"))),
}


@dataclass(frozen=True)
class Anatomy:
    """A transformers model of a known family."""

    model: Any
    family: Family

    @classmethod
    def of(cls, model: nn.Module, purpose: str, suits: Callable[[Family], object] = bool) -> "Anatomy":
        """`purpose` is for the message to a user whose model is of no family that `suits`."""
        inner = transformers_adapter.inner_model(model)
        known = [name for name, family in _FAMILIES.items() if suits(family)]
        # A model's own code may do anything under a known name.
        is_stock = inner is not None and type(inner).__module__.startswith("transformers.models.")
        if not is_stock or inner.config.model_type not in known:
            raise UsageError(
                f"{purpose} does not know how to cut a {type(inner or model).__name__}. It takes transformers' models "
                f"of the types {', '.join(known)}. ZeRO (--deepspeed zero3) shards any model."
            )
        return cls(inner, _FAMILIES[inner.config.model_type])

    @property
    def layers(self) -> list[Any]:
        return list(self.model.base_model.get_submodule(self.family.layers))

    @property
    def width(self) -> int:
        return self.model.config.hidden_size

    def modules(self, names: tuple[str, ...]) -> list[nn.Module]:
        """Those of the named that this model's config gives it."""
        present = dict(self.model.base_model.named_modules())
        return [present[name] for name in names if name in present]
