"""The probe model: a cheap copy of a model, built from its config, on which fast paths are checked before use.

It keeps the model's hidden sizes, heads, experts and vocabulary, so no constraint between those sizes can break. It is
cheap because its weights are strided, and because it runs only one layer of each kind.
"""

import copy
import dataclasses
import functools
import re
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from engines.models import multimodal, transformers_adapter
from engines.models.strided_weights import CheapMatmuls, random_weight

LONGEST_DOCUMENT = 18

_SHORT = 4
_LENGTH_NAMES = re.compile(
    r"window|chunk|capacity|index_(topk|compression)|(local|sink)_tokens|floor_scale|original_max_position"
)
_SHAPE_NAMES = re.compile(
    r"hidden|intermediate|ffn|dim|width|depth|head|layer|expert|rank|vocab|token|embe?d|channel|state|theta"
    r"|_id$|^(d|n|num)_"
)


def probe_model(model: Any) -> Any:
    """Build a copy in fp32 and evaluation mode, with windows and other lengths so short that a few tokens exceed them.

    A model that cannot run with every likely length shortened, or with layers skipped, gets a more faithful copy.
    """
    for is_length, skips_layers in ((_may_be_length, True), (_is_length, True)):
        try:
            return _working_probe(model, is_length, skips_layers=skips_layers)
        except Exception:  # noqa: BLE001 - the last attempt raises whatever is wrong with the model itself
            continue
    return _working_probe(model, _is_length, skips_layers=False)


def documents(probe: Any, lengths: tuple[int, ...]) -> tuple[Tensor, ...]:
    """Return random documents, with no special token and, if the vocabulary allows, no repeated one."""
    config = probe.config.get_text_config()
    special = {value for name, value in vars(config).items() if name.endswith("_token_id") and isinstance(value, int)}
    # A multimodal model's image tokens lie late in its vocabulary.
    vocab_size = min(getattr(config, "vocab_size", None) or 128, 128)
    ids = torch.tensor([token for token in range(vocab_size) if token not in special])
    order = torch.randperm(max(len(ids), sum(lengths)), generator=torch.Generator().manual_seed(0))
    ids = ids[order[: sum(lengths)] % len(ids)]
    if config.is_encoder_decoder and isinstance(config.eos_token_id, int):
        # BART's and T5's heads read the state of this token.
        ids[torch.tensor(lengths).cumsum(0) - 1] = config.eos_token_id
    return ids.split(lengths)


@contextmanager
def seeded() -> Iterator[None]:
    """Use the same CPU random numbers each time, without advancing the run's generator."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield


def rotary_embeddings(model: Any) -> dict[str, nn.Module]:
    """Return CPU copies of the modules that compute RoPE's tables for text, by name."""
    copies, owners = {}, {}
    for name, module in multimodal.language_modules(model).items():
        if isinstance(module, PreTrainedModel):
            owners[f"{name}.".lstrip(".")] = module
        if "Rotary" in type(module).__name__ and not list(module.parameters()):
            copies[name] = copy.deepcopy(module)
            _fill_buffers(owners[max(filter(name.startswith, owners), key=len)], copies[name])
            copies[name].cpu()
    return copies


def _working_probe(model: Any, is_length: Callable[[str, int], bool], *, skips_layers: bool) -> Any:
    config = copy.deepcopy(model.config)
    _shorten(config if config.is_encoder_decoder else config.get_text_config(), is_length)
    transformers_adapter.use_portable_kernels(config)
    with torch.device("meta"):
        probe = type(model)(config).eval()
    skipped = _skip_repeated_layers(probe) if skips_layers else set()
    with seeded(), torch.no_grad():
        with torch.device("cpu"):
            _fill_buffers(probe, probe, skipped)
            _fill_parameters(probe, skipped, {})
            _replace_zero_buffers(model, probe)
        # RoPE keeps its real thresholds, which the run respects by other means.
        names = dict(probe.named_modules())
        for name, rotary in rotary_embeddings(model).items():
            if name in names:
                probe.set_submodule(name, rotary.float())
        if not all(parameter.is_contiguous() for parameter in probe.parameters()):
            probe.forward = _with_cheap_matmuls(probe.forward)
        (ids,) = documents(probe, (LONGEST_DOCUMENT,))
        if not probe(**plain_inputs(probe, ids))[0].isfinite().all():
            raise ValueError("its outputs are not finite")
    return probe


def plain_inputs(probe: Any, ids: Tensor) -> dict[str, Any]:
    """Return the model's inputs for a single document, neither packed nor padded."""
    if not probe.can_generate():
        return {"input_ids": ids[None]}
    target = {"decoder_input_ids": ids[None]} if probe.config.is_encoder_decoder else {}
    return {"input_ids": ids[None], **target, "use_cache": False}


def _is_length(name: str, value: int) -> bool:
    return value > _SHORT and _LENGTH_NAMES.search(name) is not None


def _may_be_length(name: str, value: int) -> bool:
    """Whether a config value may be a length. An unknown one may be a threshold that short documents never reach."""
    return _is_length(name, value) or (value >= LONGEST_DOCUMENT and _SHAPE_NAMES.search(name) is None)


def _shorten(holder: Any, is_length: Callable[[str, int], bool]) -> None:
    """Shorten a config's lengths, also in nested parts such as its RoPE parameters and per-layer overrides."""
    values = holder if isinstance(holder, dict) else vars(holder)
    for name, value in values.items():
        if isinstance(value, dict | PreTrainedConfig) or dataclasses.is_dataclass(value):
            _shorten(value, is_length)
        elif type(value) is int and is_length(str(name), value):
            values[name] = _SHORT
        elif isinstance(value, list):
            values[name] = [_SHORT if type(item) is int and _is_length(str(name), item) else item for item in value]


def _skip_repeated_layers(probe: Any) -> set[nn.Module]:
    """Run only each stack's last layer and the first of each kind. Return the skipped layers, which need no weights."""
    config, skipped = probe.config.get_text_config(), set()
    for stack in _stacks(probe, getattr(config, "num_hidden_layers", None)):
        by_layer = [value for value in vars(config).values() if isinstance(value, list) and len(value) == len(stack)]
        # A list with no repeat numbers the layers, and tells no kinds apart.
        by_layer = [values for values in by_layer if len(set(map(repr, values))) < len(values)]
        latest: dict[str, Any] = {}
        kinds = set()
        for index, layer in enumerate(stack):
            kind = _kind_of(layer), repr([values[index] for values in by_layer])
            if kind in kinds and layer is not stack[-1]:
                # Whatever else a layer returns besides the hidden states, the one before it has returned too.
                layer.forward = lambda *_, latest=latest, **__: latest["output"]
                skipped.add(layer)
            else:
                layer.register_forward_hook(lambda _, __, output, latest=latest: latest.update(output=output))
            kinds.add(kind)
    return skipped


def _stacks(module: nn.Module, depth: int | None) -> Iterator[nn.ModuleList]:
    """Yield the outermost lists of layers, which leaves out lists of experts."""
    for child in module.children():
        if not isinstance(child, nn.ModuleList):
            yield from _stacks(child, depth)
        elif len(child) == depth or any(isinstance(layer, GradientCheckpointingLayer) for layer in child):
            yield child


def _kind_of(layer: nn.Module) -> tuple[Any, ...]:
    """Describe a layer by its modules, shapes and flags. Numbers are left out, since one is the layer's index."""
    return tuple(
        (
            type(module),
            tuple(parameter.shape for parameter in module.parameters(recurse=False)),
            tuple(item for item in vars(module).items() if isinstance(item[1], bool | str | None)),
        )
        for module in layer.modules()
    )


def _fill_parameters(module: nn.Module, skipped: set[nn.Module], made: dict[Tensor, nn.Parameter]) -> None:
    """Give the parameters random values. `made` keeps tied weights tied.

    Not all are on the meta device: XLNet's are made by `torch.FloatTensor`, and hold whatever was in that memory.
    """
    for name, old in list(module.named_parameters(recurse=False)):
        if old not in made:
            values = random_weight(old.shape) if old.is_floating_point() else torch.zeros_like(old, device="cpu")
            new = nn.Parameter(values, requires_grad=False)
            made[old] = made[new] = new
        setattr(module, name, made[old])
    for child in module.children():
        if child not in skipped:
            _fill_parameters(child, skipped, made)


def _fill_buffers(owner: Any, module: nn.Module, skipped: Container[nn.Module] = ()) -> bool:
    """Initialise meta buffers as `from_pretrained` does, and return whether there were any.

    `owner` is the innermost transformers model that contains `module`.
    """
    owner = module if isinstance(module, PreTrainedModel) else owner
    empty = {name: buffer for name, buffer in module.named_buffers(recurse=False) if buffer.is_meta}
    for name, buffer in empty.items():
        setattr(module, name, torch.zeros_like(buffer, device="cpu"))
    within = [_fill_buffers(owner, child, skipped) for child in module.children() if child not in skipped]
    # A buffer may get its values from any module above it, as Falcon-H1's multipliers do.
    if empty or any(within):
        transformers_adapter.initialise(owner, module)
    return bool(empty) or any(within)


def _replace_zero_buffers(model: Any, probe: Any) -> None:
    """Fill buffers that are all zero, which could switch off a part of the probe model and hide what it does."""
    own, stored = dict(model.named_buffers()), probe.state_dict().keys()
    for name, buffer in probe.named_buffers():
        if buffer.is_meta or buffer.any():
            continue
        if name in stored and buffer.is_floating_point():
            buffer.copy_(random_weight(buffer.shape))
        elif name not in stored and name in own and own[name].shape == buffer.shape and not own[name].is_meta:
            # Remote code may compute it only in a constructor, which here ran on the meta device.
            buffer.copy_(own[name])


def _with_cheap_matmuls(forward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(forward)
    def cheaply(*args: Any, **kwargs: Any) -> Any:
        with CheapMatmuls():
            return forward(*args, **kwargs)

    return cheaply
