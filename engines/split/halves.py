"""How an encoder is partitioned between the edge and the cloud."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from engines.backends.pipeline.parts import Block, ModelPart, blocks_of
from engines.data.dataset import digest
from engines.errors import UsageError
from engines.models import bottleneck
from engines.models.formats import FolderFormat, named_tensors
from engines.models.pretrained import Pretrained, with_new_bottleneck
from engines.models.source import ModelHandle

# The edge's tokenizer and task decide these, and the cloud never looks a token up.
_TASK_KEYS = ("parameter count", "vocab_size", "pad_token_id", "problem_type")


@dataclass(frozen=True)
class SplitPoint:
    """The edge has the first `layer` layers. With no `rank`, there is no low-rank bottleneck."""

    layer: int
    rank: int
    method: Literal["pca", "svd"]

    def applied_to(self, base: Pretrained) -> Pretrained:
        if not self.rank:
            return base
        return with_new_bottleneck(base, bottleneck.Bottleneck(self.method, self.layer, self.rank))

    def parts(self, handle: ModelHandle) -> tuple[ModelPart, ModelPart]:
        """The edge's part of the model, and the cloud's."""
        structure = bottleneck.encoder_structure(handle.model)
        blocks, layer = blocks_of(structure), structure.layers[self.layer - 1]
        boundary = len(blocks) - len(structure.layers) + self.layer
        if self.rank:
            # Each side's forward pass ends or starts within this layer, so the layer cannot be recomputed.
            layer.gradient_checkpointing = False
            own = blocks[:boundary]
            if self.method == "svd":
                assert structure.family.feed_forward is not None
                attention, *norms = map(layer.get_submodule, structure.family.feed_forward.before)
                own[-1:] = [Block(attention, returns_pair=True), *map(Block, norms)]
            down, up = (Block(structure.model.get_submodule(name)) for name in (bottleneck.DOWN, bottleneck.UP))
            blocks, boundary = [*own, down, up], len(own) + 1
        return ModelPart(structure, blocks, 0, boundary), ModelPart(structure, blocks, boundary, None)

    def check(self, config: Any) -> None:
        layers, hidden_size = config.num_hidden_layers, config.hidden_size
        if bottleneck.Bottleneck.of(config):
            raise UsageError(
                "the model has a low-rank bottleneck already. Start from one without, or train it with `classify`."
            )
        if not 0 < self.layer < layers:
            raise UsageError(
                f"--split_layer {self.layer} leaves a side with none of the model's {layers} layers. "
                + (f"Use 1 to {layers - 1}." if layers > 1 else "Use a model with two or more.")
            )
        if self.rank > hidden_size:
            raise UsageError(
                f"--split_rank {self.rank} is more than the model's hidden size. Use {hidden_size} at most, or 0."
            )


def before_bottleneck(edge: ModelPart) -> ModelPart:
    """The edge's part without its last block, the projection."""
    assert edge.end is not None
    return replace(edge, end=edge.end - 1)


class HalfFormat(FolderFormat):
    """The tensors that one side trains, by the model's names. Its files have a name that no model loader opens."""

    stem = "half"

    def __init__(self, handle: ModelHandle, part: ModelPart) -> None:
        super().__init__(handle.model)
        tensors = named_tensors(handle.model)
        self.names = [name for name in part.parameter_names(handle) if tensors[name].requires_grad]


def model_identity(handle: ModelHandle, cloud: ModelPart) -> dict[str, Any]:
    """What must be the same on both sides."""
    tensors = named_tensors(handle.model)
    signature = [
        [name, list(tensors[name].shape), tensors[name].requires_grad] for name in cloud.parameter_names(handle)
    ]
    own = {key: value for key, value in handle.identity().items() if not key.endswith(_TASK_KEYS)}
    return own | {"the set of the cloud's tensors": digest(signature)}
