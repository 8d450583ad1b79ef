"""Finds the layers that an adapter would have no effect on, by one forward pass through a probe model."""

import copy
import functools
import logging
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from engines.models import transformers_adapter
from engines.models.strided_weights import CheapMatmuls, random_weight

logger = logging.getLogger(__name__)

_TOKENS = (11, 12, 13, 14, 15, 16)


class LayerTrace(NamedTuple):
    unused: set[str]
    """Layers that training never calls, or calls with no gradient. Their parent may read their weight itself."""
    not_linear: set[str]
    """Subclasses of Linear whose output cannot take a LoRA update, such as a router that returns its choices."""


def trace_layers(model: Any, names: Collection[str]) -> LayerTrace:
    """Trace the layers `names` of a transformers model that is on the meta device."""
    called: set[str] = set()
    not_linear: set[str] = set()

    def record(name: str, layer: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        if torch.is_grad_enabled():
            called.add(_for_any_expert(name))
        if isinstance(layer, nn.Linear) and inputs and not _has_linear_shape(layer, inputs[0], output):
            not_linear.add(name)

    try:
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.default_generator.manual_seed(0)
            probe = _with_random_weights(model)
            for name in names:
                probe.get_submodule(name).register_forward_hook(functools.partial(record, name))
                # Only a parent can bypass a layer. With the entire model in training mode, layers might be dropped at
                # random.
                probe.get_submodule(name.rpartition(".")[0]).training = True
            with CheapMatmuls():
                probe(**_inputs(probe))
    except Exception as error:  # noqa: BLE001 - a model may need a GPU, or its real weights, in any way
        logger.warning(
            "A forward pass on a probe model failed (%s: %s), so layers that are never called may get adapters.",
            type(error).__name__,
            str(error).partition("\n")[0].rstrip("."),
        )
        return LayerTrace(set(), not_linear)
    return LayerTrace({name for name in names if _for_any_expert(name) not in called}, not_linear)


def _with_random_weights(model: Any) -> Any:
    probe = copy.deepcopy(model).eval()
    transformers_adapter.use_portable_kernels(probe.config)
    for parameter in probe.parameters():
        if parameter.is_floating_point():
            values = random_weight(parameter.shape)
        else:
            values = torch.zeros_like(parameter, device="cpu")
        torch.utils.swap_tensors(parameter, nn.Parameter(values, requires_grad=False))
    return probe


def _inputs(model: Any) -> dict[str, Any]:
    config, ids = model.config.get_text_config(), list(_TOKENS)
    if model.config.is_encoder_decoder:
        # BART's and T5's heads read the state of this token.
        ids.append(config.eos_token_id)
    inputs = {"input_ids": torch.tensor([ids]) % config.vocab_size}
    return inputs | {"use_cache": False} if model.can_generate() else inputs


def _has_linear_shape(layer: nn.Linear, inputs: Tensor, output: Any) -> bool:
    return isinstance(output, Tensor) and output.shape == (*inputs.shape[:-1], layer.out_features)


def _for_any_expert(name: str) -> str:
    """Replace expert indices with `*`, since a few tokens do not reach every expert. The first index is the layer's."""
    parts = name.split(".")
    for index in [index for index, part in enumerate(parts) if part.isdigit()][1:]:
        parts[index] = "*"
    return ".".join(parts)
