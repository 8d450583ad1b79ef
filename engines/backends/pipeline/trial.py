"""Finds where a model can be partitioned into stages, and checks that on a probe model."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from engines.backends.partition_trials import (
    TRIAL_TOKENS,
    compare,
    output_gradient,
    pass_results,
    probe_forward,
    reference_pass,
    trainable_probe,
    trial,
)
from engines.backends.pipeline.parts import stages_of
from engines.models.families import CannotPartition, Family, ModelStructure, text_backbone


def try_pipeline(model: Any) -> Family:
    """Returns how the model is built, or raises `CannotPartition`.

    Each kind of layer is tried as a stage of its own, so the result holds for any number of stages.
    """
    with trial():
        probe = trainable_probe(model)
        trace = _Trace(probe, lambda: probe_forward(probe))
        expected = reference_pass(probe)
    try:
        with trial():
            compare(_staged_pass(ModelStructure(probe, trace.family)), expected)
    except CannotPartition as error:
        if name := trace.learned_input():
            raise CannotPartition(
                f"its layers take `{name}` from other layers or from the embeddings, and only hidden states cross "
                "between stages"
            ) from error
        raise
    return trace.family


def _staged_pass(structure: ModelStructure) -> dict[str, Tensor]:
    probe = structure.model
    real = {module: dict(module.named_parameters(recurse=False)) for module in probe.modules()}
    # As on a real rank, the weights of other stages have no values.
    absent = {
        module: {name: nn.Parameter(p.to("meta"), p.requires_grad) for name, p in own.items()}
        for module, own in real.items()
    }

    def assign(weights: Mapping[nn.Module, Mapping[str, nn.Parameter]], modules: Iterable[nn.Module]) -> None:
        for module in modules:
            for name, parameter in weights[module].items():
                setattr(module, name, parameter)

    # The layers that the probe skips have no weights, and go with the one before them.
    starts = [n for n, layer in enumerate(structure.layers) if not any(p.is_meta for p in layer.parameters())]
    assign(absent, real)
    inputs: list[Tensor] = []
    outputs: list[Tensor] = []
    for part in stages_of(structure, [end - start for start, end in pairwise([*starts, len(structure.layers)])]):
        if outputs:
            inputs.append(outputs[-1].detach().requires_grad_())
        assign(real, modules := part.modules())
        outputs.append(part.run(lambda: probe_forward(probe), inputs[-1] if inputs else None))
        assign(absent, modules)
    assign(real, real)
    outputs[-1].backward(output_gradient(outputs[-1]))
    for output, received in zip(reversed(outputs[:-1]), reversed(inputs), strict=True):
        output.backward(received.grad)
    return pass_results(probe, outputs[-1])


@dataclass
class _LayerCall:
    layer: nn.Module
    inputs: list[tuple[str, Tensor]]
    """Each tensor among its arguments, with that argument's name. The hidden states come first."""
    output: Any = None


class _Trace:
    """Reads the model's `family` from its `base_model_pp_plan`, and from `forward`, which runs the probe model."""

    def __init__(self, probe: Any, forward: Callable[[], object]) -> None:
        layers, embeddings = _layers_of(text_backbone(probe)), probe.get_input_embeddings()
        self._calls: list[_LayerCall] = []
        earlier = self._trace(probe, layers, forward)
        self._check_calls(layers, probe.config.get_text_config().hidden_size)
        names = {module: name for name, module in probe.base_model.named_modules()}
        # Such as position embeddings. They are small, so every stage keeps them, and none needs a stub.
        shared = [names[module] for module in earlier if module not in embeddings.modules()]
        returns_pair = isinstance(self._calls[0].output, tuple | list)
        self.family = Family((names[embeddings],), names[layers], returns_pair, shared=tuple(shared))

    def learned_input(self) -> str | None:
        """An argument of a layer, besides the hidden states, that was computed from weights outside that layer."""
        return next((name for call in self._calls for name, tensor in call.inputs[1:] if tensor.requires_grad), None)

    def _trace(self, probe: Any, layers: nn.ModuleList, forward: Callable[[], object]) -> list[nn.Module]:
        """Records the layers' calls. Returns the other modules with weights that run before the last layer."""
        earlier: dict[nn.Module, None] = {}

        def before_layer(layer: nn.Module, args: Any, kwargs: Any) -> None:
            arguments = inspect.signature(type(layer).forward).bind(layer, *args, **kwargs).arguments
            inputs = [(name, tensor) for name, value in arguments.items() for tensor in _tensors_in(value)]
            self._calls.append(_LayerCall(layer, inputs))

        def after_layer(layer: nn.Module, args: Any, output: Any) -> None:
            self._calls[-1].output = output

        def after_other(module: nn.Module, args: Any, output: Any) -> None:
            if len(self._calls) < len(layers):
                earlier[module] = None

        within = set(layers.modules())
        with ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(layer.register_forward_pre_hook(before_layer, with_kwargs=True))
                hooks.enter_context(layer.register_forward_hook(after_layer))
            for module in probe.modules():
                if module not in within and list(module.parameters(recurse=False)):
                    hooks.enter_context(module.register_forward_hook(after_other))
            forward()
        return list(earlier)

    def _check_calls(self, layers: nn.ModuleList, hidden_size: int) -> None:
        if [call.layer for call in self._calls] != list(layers):
            raise CannotPartition("it does not run each of its layers once, in order")
        made: set[Tensor] = set()
        for call in self._calls:
            (_, hidden), *others = call.inputs
            if hidden.ndim != 3 or (len(hidden), hidden.shape[2]) != (1, hidden_size):
                raise CannotPartition("its layers pass on more than one vector for each token")
            if hidden.shape[1] != TRIAL_TOKENS:
                raise CannotPartition(
                    "it changes the length of its input, and only the tokens' states cross between stages"
                )
            # Choices such as sparse attention's may be the same in a trial whether they are passed on or made anew.
            if passed := [name for name, tensor in others if tensor in made]:
                raise CannotPartition(f"its layers pass `{passed[0]}` on, and only hidden states cross between stages")
            made |= set(_tensors_in(call.output)) - {tensor for _, tensor in others}


def _layers_of(backbone: Any) -> nn.ModuleList:
    """Those that the plan names; with no plan, the list that has the most weights."""
    planned = [getattr(backbone, name, None) for name in backbone.config.base_model_pp_plan or {}]
    for modules in (planned, backbone.modules()):
        if lists := [module for module in modules if isinstance(module, nn.ModuleList)]:
            return max(lists, key=lambda layers: sum(parameter.numel() for parameter in layers.parameters()))
    raise CannotPartition("it has no list of layers")


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping):
        yield from _tensors_in(list(value.values()))
    elif isinstance(value, tuple | list):
        for inner in value:
            yield from _tensors_in(inner)
