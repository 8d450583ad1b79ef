"""How many layers each stage gets."""

import math

from engines.errors import UsageError
from engines.models import quantised
from engines.models.families import ModelStructure
from engines.settings import Settings


def layers_by_stage(structure: ModelStructure, settings: Settings) -> list[int]:
    stages, layers, asked = settings.pipeline_parallel_size, structure.layers, list(settings.pipeline_layers)
    if stages > len(layers):
        raise UsageError(
            f"--pipeline_parallel_size {stages} is more stages than the model's {len(layers)} layers. "
            f"Use at most {len(layers)}."
        )
    if asked and (len(asked) != stages or sum(asked) != len(layers)):
        raise UsageError(
            f"--pipeline_layers must be {stages} numbers, one for each stage, that add up to the model's {len(layers)} "
            f"layers, such as {' '.join(map(str, balanced(len(layers), stages, 0)))}."
        )
    # A token's cost in a matrix is its size. Looking an embedding up is free, and a classifier's head sees one token.
    head = structure.model.get_output_embeddings()
    head_size = 0 if head is None else structure.model.config.get_text_config().vocab_size * structure.hidden_size
    layer_size = sum(map(quantised.parameter_count, layers)) / len(layers)
    return asked or balanced(len(layers), stages, head_size / layer_size)


def balanced(layers: int, stages: int, head: float) -> list[int]:
    """The split whose slowest stage is quickest, where the last also has a head that costs so many layers.

    Earlier stages keep more micro-batches' activations, so a layer that is left over goes to a later one.
    """

    def slowest(last: int) -> float:
        return max(last + head, math.ceil((layers - last) / (stages - 1)))

    last = min(range(layers - stages + 1, 0, -1), key=slowest)
    each, left_over = divmod(layers - last, stages - 1)
    return [each] * (stages - 1 - left_over) + [each + 1] * left_over + [last]
