"""Measures a micro-batch's memory by running the job's forward and backward pass on fake tensors."""

import copy
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from engines.config.run_config import RunConfig
from engines.data.batch import Batch, Collator
from engines.data.dataset import as_data
from engines.errors import UsageError
from engines.kernels import accumulation, ops
from engines.kernels.attention import packed, sdpa
from engines.kernels.cross_entropy import chunk_rows
from engines.kernels.tiling.mlps import TILE_TOKENS, TiledMlps
from engines.models import quantised, transformers_adapter
from engines.models.overriding import overriding
from engines.models.source import enable_activation_checkpointing
from engines.objectives.base import Objective, fused_layers
from engines.objectives.causal_lm.objective import CausalLM
from engines.objectives.masked_lm.objective import MaskedLM
from engines.objectives.preference.objective import Preference
from engines.objectives.seq2seq.objective import Seq2Seq
from finetune.commands.plan.meta_model import MetaModel, weights_with_working_copies
from finetune.commands.plan.tensor_shards import shard
from finetune.commands.plan.torch_adapter import MemoryMeter, fake_tensor_mode, swap_parameters

logger = logging.getLogger(__name__)

_CPU = torch.device("cpu")
# In 16 bits, per token, layer and hidden unit: Korthikanti et al., 2022, without the attention scores.
_BYTES_BY_RULE = 34
# A recurrent layer loops over the tokens in Python, so each of its trials would take minutes.
_MAX_OPERATIONS = 30_000
_WITHOUT_DROPOUT = f"{packed.PACKED_ATTENTION}_without_dropout"


@dataclass(frozen=True)
class MicroBatchShape:
    lengths: tuple[int, ...]
    """The tokens of each example; 1 for an image."""
    dtype: torch.dtype
    is_autocast: bool
    """Whether the trainable weights are in fp32, as they are without ZeRO."""
    gradient_checkpointing: bool
    is_quantised: bool = False


class Measured(NamedTuple):
    forward: float
    loss_backward: float
    layers_backward: float
    """Apart from the loss's, since it grows faster. Both include each gradient until the backend has taken it."""
    block_input: float
    """The hidden states that enter one layer."""


class Trials:
    """They run on CPU kernels, which keep the same tensors as GPU kernels, except for the cases handled here."""

    def __init__(self, meta_model: MetaModel, run_config: RunConfig) -> None:
        self._meta_model, self._workload = meta_model, meta_model.workload
        self._run_config, self._device, settings = run_config, run_config.world.device, run_config.settings
        # A compiled block cannot run on fake tensors, and offload would take real memory.
        self._settings = replace(settings, torch_compile=False, offload_activations=False)
        self._prepared: dict[bool, tuple[nn.Module, Objective, Collator]] = {}
        self._measured: dict[MicroBatchShape, Measured] = {}
        self._mode = fake_tensor_mode()
        self._keeps_bf16 = fused_layers(meta_model.model, settings, has_loss_fn=False).keeps_bf16
        self._is_too_slow = False
        self.is_rough = False
        """Whether a rule of thumb replaced any trial."""

    def measure(self, shape: MicroBatchShape) -> Measured:
        if shape not in self._measured:
            self._measured[shape] = self._by_trial(shape) or self._by_rule(shape)
        return self._measured[shape]

    def supports_gradient_checkpointing(self) -> bool:
        try:
            self._prepare(gradient_checkpointing=True)
        except UsageError:
            return False
        return True

    def supports_sequence_parallelism(self) -> bool:
        if not isinstance(objective := self._new_objective(), CausalLM):
            return False
        settings = replace(self._settings, sequence_parallel_size=2, gradient_checkpointing=False, fused_layers=False)
        try:
            objective.prepare(self._meta_model.model, settings, _CPU, has_collator=False)
        except UsageError:
            return False
        return True

    def _by_trial(self, shape: MicroBatchShape) -> Measured | None:
        if self._is_too_slow:
            return None
        model, objective, collator = self._prepare(shape.gradient_checkpointing)
        batch = collator.collate(list(map(self._workload.example, shape.lengths)), range(len(shape.lengths)))
        meter = MemoryMeter(_MAX_OPERATIONS) if self._workload.max_length else MemoryMeter()
        try:
            layers = _as_if_quantised(model) if shape.is_quantised else nullcontext()
            with self._mode, layers, objective.active(model), self._as_on_the_device(model, shape):
                _allocate_parameters(model, shape)
                tried = _with_one_target(batch) if self._workload.predicts_tokens else batch
                tried = tried.map(self._mode.from_tensor)
                with (
                    _skipping_middle_layers(_layers(model), meter) as skipped_bytes,
                    _skipping_middle_layers(_decoder_layers(model), meter) as skipped_in_decoder,
                    _watching_last_layer(model, meter) as last_layer,
                    meter,
                ):
                    with torch.autocast("cpu", shape.dtype, enabled=shape.is_autocast):
                        loss = objective.compute_loss(model, tried).loss
                    forward, meter.peak = meter.peak, meter.live
                    loss.backward()
        except Exception as error:  # a model that needs its values to run may fail in any way
            if self._workload.max_length is None:
                raise
            if not self.is_rough:
                logger.info("A trial without weights failed: %s", str(error).partition("\n")[0])
            self.is_rough, self._is_too_slow = True, meter.is_over_limit
            return None
        # A real run keeps autocast's weight copies for the whole step, so the plan counts them as weights.
        is_cast = shape.is_autocast and not shape.gradient_checkpointing
        cast = weights_with_working_copies(model, self._settings) if is_cast else []
        copies = sum(weight.numel() for weight in cast) * shape.dtype.itemsize
        in_forward, in_backward = self._loss_buffers(model, objective, batch, shape.dtype)
        correction = sum(skipped_bytes) + sum(skipped_in_decoder) - copies
        return Measured(
            forward=forward + in_forward + correction,
            loss_backward=last_layer.peak_before_backward + in_backward + correction,
            layers_backward=meter.peak + in_backward + correction,
            block_input=last_layer.input_bytes,
        )

    def _loss_buffers(self, model: Any, objective: Objective, batch: Batch, dtype: torch.dtype) -> tuple[int, int]:
        """Return what the fused loss holds in each pass: the hidden states, their gradient, and one chunk of logits."""
        if isinstance(objective, MaskedLM) and objective.fuses_loss:
            # The trial has run this loss on all its targets, but in a CPU's smaller chunks.
            rows = chunk_rows(len(batch.labels), self._device) - chunk_rows(len(batch.labels), _CPU)
            return rows * len(model.get_output_embeddings().weight) * dtype.itemsize, 0
        if not (isinstance(objective, CausalLM | Seq2Seq) and objective.fuses_loss):
            return 0, 0
        head, positions = model.get_output_embeddings().weight, len(batch.extras["positions"])
        vocabulary, hidden_size = head.shape
        states = 2 * positions * hidden_size * dtype.itemsize
        logits = chunk_rows(positions, self._device) * vocabulary * dtype.itemsize
        if isinstance(objective, Seq2Seq) and head.requires_grad:
            # With the trial's one target, a CPU computes the weight's gradient without this fp32 buffer.
            states += 4 * head.numel()
        # For a preference loss, the backward pass of a trained output layer computes the logits again.
        is_recomputed = isinstance(objective, Preference) and head.requires_grad
        return states + logits, states + logits if is_recomputed else states

    @contextmanager
    def _as_on_the_device(self, model: nn.Module, shape: MicroBatchShape) -> Iterator[None]:
        inner, is_gpu = transformers_adapter.inner_model(model), self._device.type == "cuda"
        with ExitStack() as stack:
            stack.enter_context(overriding(accumulation, add_matmul=_add_nothing))
            stack.enter_context(overriding(logging.getLogger(TiledMlps.__module__), disabled=True))
            if shape.gradient_checkpointing and sum(shape.lengths) > TILE_TOKENS[self._device.type]:
                stack.enter_context(_one_layer_backward(model))
            if is_gpu and inner is not None and transformers_adapter.attention_of(inner) == packed.PACKED_ATTENTION:
                stack.enter_context(transformers_adapter.using_attention(inner, _WITHOUT_DROPOUT))
            if is_gpu and self._workload.target_length:
                stack.enter_context(overriding(sdpa, dense=functools.partial(_dense_on_a_gpu, sdpa.dense)))
                stack.enter_context(overriding(ops, dropout=_dropout_on_a_gpu))
            if is_gpu and shape.is_autocast and not (shape.dtype == torch.bfloat16 and self._keeps_bf16):
                # Autocast runs LayerNorm in fp32 on a GPU, and not on a CPU.
                for norm in (module for module in model.modules() if isinstance(module, nn.LayerNorm)):
                    stack.enter_context(norm.register_forward_pre_hook(lambda _, inputs: inputs[0].float()))
            yield

    def _by_rule(self, shape: MicroBatchShape) -> Measured:
        config = transformers_adapter.inner_model(self._meta_model.model).config.get_text_config()
        hidden_states = sum(shape.lengths) * config.hidden_size * (4 if shape.is_autocast else shape.dtype.itemsize)
        layer, layers = hidden_states * _BYTES_BY_RULE // 2, config.num_hidden_layers
        logits = 12 * sum(shape.lengths) * config.vocab_size if self._workload.predicts_tokens else 0
        peak = logits + (layer + layers * hidden_states if shape.gradient_checkpointing else layers * layer)
        return Measured(peak, peak, peak, hidden_states)

    def _prepare(self, gradient_checkpointing: bool) -> tuple[nn.Module, Objective, Collator]:
        if gradient_checkpointing not in self._prepared:
            model = copy.deepcopy(self._meta_model.model).train()
            if gradient_checkpointing:
                enable_activation_checkpointing(model)
            objective = self._new_objective()
            settings = replace(self._settings, gradient_checkpointing=gradient_checkpointing)
            collator = objective.prepare(model, settings, _CPU, has_collator=False)
            if objective.tiles.mlps:
                objective.tiles.max_tokens = TILE_TOKENS[self._device.type]
            shard(model, self._run_config)
            self._prepared[gradient_checkpointing] = model, objective, collator
        return self._prepared[gradient_checkpointing]

    def _new_objective(self) -> Objective:
        return self._workload.objective_for(as_data([self._workload.example(2)], "a trial"))


def _add_nothing(total: Tensor | None, left: Tensor, right: Tensor, scale: float = 1.0) -> Tensor:
    """Allocates what `add_matmul` does. On a CPU that works in small blocks, which would be most of a trial's time."""
    return left.new_empty(len(left), right.shape[1], dtype=torch.float32) if total is None else total


def _attend_without_dropout(*arguments: Any, **keywords: Any) -> Any:
    """With dropout, the CPU kernel keeps the attention weights, whereas GPU kernels keep only a seed."""
    keywords["dropout"] = 0.0
    return packed.attend(*arguments, **keywords)


AttentionInterface.register(_WITHOUT_DROPOUT, _attend_without_dropout)


def _dropout_on_a_gpu(values: Tensor, p: float) -> Tensor:
    """Keeps a byte for each value, where a CPU keeps a number. That shows in T5, which drops its widest states too."""
    return torch.native_dropout(values, p, True)[0] if p else values


def _dense_on_a_gpu(
    on_a_cpu: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, spec: Any
) -> Tensor:
    if spec.cap is not None:
        return on_a_cpu(query, key, value, mask, spec)
    if mask is not None and mask.ndim == 4 and not spec.is_causal:
        # A trial's examples are equally long. Real ones each have a copy of T5's bias, which hides their padding.
        mask = mask.expand(len(query), -1, -1, -1).contiguous()
    return _AttentionKernel.apply(query, key, value, mask)


class _AttentionKernel(torch.autograd.Function):
    """Allocates what a GPU's kernel does. With dropout or a trained bias, a CPU also keeps the attention weights."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, *others: Tensor | None) -> Tensor:
        output = torch.empty_like(query)
        ctx.save_for_backward(query, *others, output)
        return output

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        inputs = zip(ctx.saved_tensors[:-1], ctx.needs_input_grad, strict=True)
        return tuple(torch.empty_like(tensor) if is_needed else None for tensor, is_needed in inputs)


def _with_one_target(batch: Batch) -> Batch:
    """On a CPU the fused loss uses small chunks, and a large model would have too many for a trial."""
    first = {name: batch.extras[name][:1] for name in ("positions", "next_tokens") if name in batch.extras}
    return replace(batch, extras={**batch.extras, **first})


def _allocate_parameters(model: nn.Module, shape: MicroBatchShape) -> None:
    """Give the parameters the dtypes that a backend would, and free each gradient as soon as it is computed."""
    replacements = {}
    skipped = {id(parameter) for layer in _layers(model)[1:-2] for parameter in layer.parameters()}
    skipped -= {id(parameter) for layer in _layers(model)[:1] for parameter in layer.parameters()}
    for old in (parameter for parameter in model.parameters() if id(parameter) not in skipped):
        is_fp32 = shape.is_autocast and (old.requires_grad or old.ndim < 2)
        dtype = torch.float32 if is_fp32 else shape.dtype
        new = replacements[id(old)] = nn.Parameter(torch.empty(old.shape, dtype=dtype), old.requires_grad)
        if new.requires_grad:
            new.register_post_accumulate_grad_hook(lambda parameter: setattr(parameter, "grad", None))
    swap_parameters(model, replacements)


@contextmanager
def _skipping_middle_layers(layers: Sequence[nn.Module], meter: MemoryMeter) -> Iterator[Sequence[int]]:
    """Run only the first layer and the last two. Yield the bytes that the others would keep, like the second last."""
    if len(layers) <= 3:
        yield ()
        return
    skipped_bytes: list[int] = []
    before: list[int] = []
    output: list[Any] = []

    def note_kept(*_: Any) -> None:
        # With gradient checkpointing, the hook fires again in the backward pass.
        if not skipped_bytes:
            skipped_bytes.append((meter.live - before[0]) * (len(layers) - 3))

    with ExitStack() as stack:
        stack.enter_context(layers[0].register_forward_hook(lambda _, __, result: output.append(result)))
        for layer in layers[1:-2]:
            stack.enter_context(overriding(layer, forward=lambda *_, **__: output[0]))
        stack.enter_context(layers[-2].register_forward_pre_hook(lambda *_: before.append(meter.live)))
        stack.enter_context(layers[-1].register_forward_pre_hook(note_kept))
        yield skipped_bytes


@contextmanager
def _one_layer_backward(model: nn.Module) -> Iterator[None]:
    """End the backward pass after the last layer, where a long micro-batch has its peak. Tiles are slow to try."""
    graphs: list[Tensor] = []

    def detach(_layer: nn.Module, _inputs: Any, output: Any) -> Tensor | None:
        if not isinstance(output, Tensor):
            return None
        # The earlier layers keep what they saved.
        graphs.append(output)
        return output.detach().requires_grad_()

    with ExitStack() as stack:
        for layer in _layers(model)[-2:-1]:
            stack.enter_context(layer.register_forward_hook(detach))
        yield


class _Unfused(nn.Linear):
    """Like a quantised layer, it is no plain Linear, so its adapter runs peft's own code, which copies the input."""


@contextmanager
def _as_if_quantised(model: nn.Module) -> Iterator[None]:
    layers = [layer for layer in quantised.frozen_linear_layers(model, ()).values() if type(layer) is nn.Linear]
    for layer in layers:
        layer.__class__ = _Unfused
    try:
        yield
    finally:
        for layer in layers:
            layer.__class__ = nn.Linear


@dataclass
class _LastLayer:
    input_bytes: int = 0
    peak_before_backward: int = 0


@contextmanager
def _watching_last_layer(model: nn.Module, meter: MemoryMeter) -> Iterator[_LastLayer]:
    """The meter's peak starts anew when the backward pass reaches that layer."""
    found = _LastLayer()

    def before_backward(_gradient: Tensor) -> None:
        found.peak_before_backward, meter.peak = meter.peak, meter.live

    def after_forward(_layer: nn.Module, inputs: Any, output: Any) -> None:
        found.input_bytes = sum(hidden.nbytes for hidden in inputs[:1])
        if isinstance(output, Tensor) and output.requires_grad:
            output.register_hook(before_backward)

    with ExitStack() as stack:
        for layer in _layers(model)[-1:]:
            stack.enter_context(layer.register_forward_hook(after_forward))
        yield found


def _decoder_layers(model: nn.Module) -> list[nn.Module]:
    """The second stack of a model that has an encoder too."""
    inner = transformers_adapter.inner_model(model)
    if inner is None or not (inner.config.is_encoder_decoder and inner.can_generate()):
        return []
    stack = next((list(m) for m in inner.get_decoder().children() if isinstance(m, nn.ModuleList)), [])
    return [] if stack == _layers(model) else stack


def _layers(model: nn.Module) -> list[nn.Module]:
    inner = transformers_adapter.inner_model(model)
    if inner is None:
        return []
    count = getattr(inner.config.get_text_config(), "num_hidden_layers", None)
    stacks = (list(m) for m in model.modules() if isinstance(m, nn.ModuleList) and len(m) == count)
    return next((stack for stack in stacks if len(set(map(type, stack))) == 1), [])
