"""Finds the layers that an adapter would have no effect on, by one forward pass through a probe model."""

import copy
import functools
import logging
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from engines.models import transformers_adapter
from engines.models.families import stock_model
from engines.models.rnn_adapter import drop_weak_references
from engines.models.strided_weights import CheapMatmuls, random_weight

logger = logging.getLogger(__name__)

_TOKENS = (11, 12, 13, 14, 15, 16)


class LayerTrace(NamedTuple):
    unused: set[str]
    """Layers whose output gets no gradient, or that are never called. Their parent may read their weight itself."""
    not_linear: set[str]
    """Subclasses of Linear whose output cannot take a LoRA update, such as a router that returns its choices."""


def trace_layers(model: Any, names: Collection[str]) -> LayerTrace:
    """Trace the layers `names` of a transformers model that is on the meta device."""
    calls: dict[str, set[Node | None]] = defaultdict(set)
    not_linear: set[str] = set()
    is_stock = stock_model(model) is not None

    def group_of(name: str) -> str:
        # Remote code may give its list of experts any name.
        return _for_any_expert(name) if "expert" in name or not is_stock else name

    def record(name: str, layer: nn.Module, inputs: tuple[Any, ...], output: Any) -> Any:
        if isinstance(layer, nn.Linear) and inputs and not _has_linear_shape(layer, inputs[0], output):
            not_linear.add(name)
        elif torch.is_grad_enabled() and isinstance(output, Tensor):
            # An adapter's update would join the autograd graph here.
            output = output + output.new_zeros((), requires_grad=True)
            calls[group_of(name)].add(output.grad_fn)
        return output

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
                outputs = probe(**_inputs(probe))
        # A caller's own class may use a layer's output only when it is given labels.
        if is_stock:
            graph = _autograd_graph(outputs)
            calls = {name: nodes for name, nodes in calls.items() if nodes & graph}
    except Exception as error:  # noqa: BLE001 - a model may need a GPU, or its real weights, in any way
        logger.warning(
            "A forward pass on a probe model failed (%s: %s), so layers that are never called may get adapters.",
            type(error).__name__,
            str(error).partition("\n")[0].rstrip("."),
        )
        return LayerTrace(set(), not_linear)
    return LayerTrace({name for name in names if group_of(name) not in calls}, not_linear)


def _with_random_weights(model: Any) -> Any:
    probe = copy.deepcopy(model).eval()
    transformers_adapter.use_portable_kernels(probe.config)
    drop_weak_references(probe)
    for parameter in probe.parameters():
        if parameter.is_floating_point():
            values = random_weight(parameter.shape)
        else:
            values = torch.zeros_like(parameter, device="cpu")
        torch.utils.swap_tensors(parameter, nn.Parameter(values, requires_grad=False))
    return probe


def _inputs(model: Any) -> dict[str, Any]:
    config, ids = model.config.get_text_config(), list(_TOKENS)
    if model.config.is_encoder_decoder and not model.can_generate():
        # BART's and T5's heads read the state of this token.
        ids.append(config.eos_token_id)
    inputs = {"input_ids": torch.tensor([ids]) % getattr(config, "vocab_size", max(ids) + 1)}
    if model.config.is_encoder_decoder and model.can_generate():
        inputs["decoder_input_ids"] = inputs["input_ids"]
    return inputs | {"use_cache": False} if model.can_generate() else inputs


def _autograd_graph(outputs: Any) -> set[Node]:
    """Return every node that a backward pass from the model's outputs would reach."""
    tensors = outputs.values() if isinstance(outputs, Mapping) else outputs
    pending = [tensor.grad_fn for tensor in tensors if isinstance(tensor, Tensor)]
    reached = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in reached:
            reached.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return reached


def _has_linear_shape(layer: nn.Linear, inputs: Tensor, output: Any) -> bool:
    return isinstance(output, Tensor) and output.shape == (*inputs.shape[:-1], layer.out_features)


def _for_any_expert(name: str) -> str:
    """Replace expert indices with `*`, since a few tokens do not reach every expert. The first index is the layer's."""
    parts = name.split(".")
    for index in [index for index, part in enumerate(parts) if part.isdigit()][1:]:
        parts[index] = "*"
    return ".".join(parts)
