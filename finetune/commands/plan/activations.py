"""The activation memory of a micro-batch, measured by running the job's forward and backward pass on fake tensors."""

import copy
import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import AttentionInterface

from engines.data.batch import Batch, Collator
from engines.data.dataset import as_data
from engines.errors import UsageError
from engines.kernels.attention import packed
from engines.kernels.cross_entropy import chunk_rows
from engines.models import transformers_adapter
from engines.models.overriding import overriding
from engines.models.source import enable_activation_checkpointing
from engines.objectives.base import Objective, fused_layers
from engines.objectives.causal_lm.objective import CausalLM
from engines.objectives.preference.objective import Preference
from engines.settings import Settings
from finetune.commands.plan.meta_model import MetaModel
from finetune.commands.plan.torch_adapter import MemoryMeter, fake_tensor_mode, swap_parameters

logger = logging.getLogger(__name__)

_CPU = torch.device("cpu")
# In 16 bits, per token, layer and hidden unit: Korthikanti et al., 2022, without the attention scores.
_BYTES_BY_RULE = 34
# A recurrent layer loops over the tokens in Python, so each of its trials would take minutes.
_MAX_OPERATIONS = 50_000
_WITHOUT_DROPOUT = f"{packed.PACKED_ATTENTION}_without_dropout"


@dataclass(frozen=True)
class MicroBatchShape:
    lengths: tuple[int, ...]
    """The tokens of each example; 1 for an image."""
    dtype: torch.dtype
    is_autocast: bool
    """Whether the trainable weights are in fp32, as they are without ZeRO."""
    gradient_checkpointing: bool


class Peaks(NamedTuple):
    forward: int
    backward: int
    """Includes each gradient until the backend has taken it."""


class Activations:
    """Trials run on CPU kernels. They keep the same tensors as GPU kernels, except for the cases handled here."""

    def __init__(self, meta_model: MetaModel, settings: Settings, *, device: torch.device = _CPU) -> None:
        self._meta_model, self._workload = meta_model, meta_model.workload
        # A compiled block cannot run on fake tensors.
        self._settings = replace(settings, torch_compile=False)
        self._device = device
        self._prepared: dict[bool, tuple[nn.Module, Objective, Collator]] = {}
        self._measured: dict[MicroBatchShape, Peaks] = {}
        self._mode = fake_tensor_mode()
        self._keeps_bf16 = fused_layers(meta_model.model, settings, has_loss_fn=False).keeps_bf16
        self._is_too_slow = False
        self.is_rough = False
        """Whether a rule of thumb replaced any trial."""

    def peaks(self, shape: MicroBatchShape) -> Peaks:
        if shape not in self._measured:
            self._measured[shape] = self._by_trial(shape) or Peaks(*[self._by_rule(shape)] * 2)
        return self._measured[shape]

    def peak(self, shape: MicroBatchShape) -> int:
        return max(self.peaks(shape))

    def supports_gradient_checkpointing(self) -> bool:
        try:
            self._prepare(gradient_checkpointing=True)
        except UsageError:
            return False
        return True

    def _by_trial(self, shape: MicroBatchShape) -> Peaks | None:
        if self._is_too_slow:
            return None
        model, objective, collator = self._prepare(shape.gradient_checkpointing)
        batch = collator.collate(list(map(self._workload.example, shape.lengths)), range(len(shape.lengths)))
        meter = MemoryMeter(_MAX_OPERATIONS) if self._workload.max_length else MemoryMeter()
        try:
            with self._mode, objective.active(model), self._as_on_the_device(model, shape):
                _allocate_parameters(model, shape)
                tried = _with_one_target(batch) if self._workload.predicts_tokens else batch
                tried = tried.map(self._mode.from_tensor)
                with _skipping_middle_layers(model, meter) as skipped_bytes, meter:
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
        copies = self._meta_model.working_copies(self._settings) * shape.dtype.itemsize if is_cast else 0
        loss_buffers = self._loss_buffers(model, objective, batch, shape.dtype)
        correction = sum(skipped_bytes) - copies
        return Peaks(forward + correction + loss_buffers.forward, meter.peak + correction + loss_buffers.backward)

    def _loss_buffers(self, model: Any, objective: Objective, batch: Batch, dtype: torch.dtype) -> Peaks:
        """Return what the fused loss holds: the hidden states, their gradient, and one chunk of logits."""
        if not (isinstance(objective, CausalLM) and objective.fuses_loss):
            return Peaks(0, 0)
        head, positions = model.get_output_embeddings().weight, len(batch.extras["positions"])
        vocabulary, hidden_size = head.shape
        states = 2 * positions * hidden_size * dtype.itemsize
        logits = chunk_rows(positions, self._device) * vocabulary * dtype.itemsize
        # For a preference loss, the backward pass of a trained output layer computes the logits again.
        is_recomputed = isinstance(objective, Preference) and head.requires_grad
        return Peaks(states + logits, states + logits if is_recomputed else states)

    @contextmanager
    def _as_on_the_device(self, model: nn.Module, shape: MicroBatchShape) -> Iterator[None]:
        inner, is_gpu = transformers_adapter.inner_model(model), self._device.type == "cuda"
        with ExitStack() as stack:
            if is_gpu and inner is not None and transformers_adapter.attention_of(inner) == packed.PACKED_ATTENTION:
                stack.enter_context(transformers_adapter.using_attention(inner, _WITHOUT_DROPOUT))
            if is_gpu and shape.is_autocast and not (shape.dtype == torch.bfloat16 and self._keeps_bf16):
                # Autocast runs LayerNorm in fp32 on a GPU, and not on a CPU.
                for norm in (module for module in model.modules() if isinstance(module, nn.LayerNorm)):
                    stack.enter_context(norm.register_forward_pre_hook(lambda _, inputs: inputs[0].float()))
            yield

    def _by_rule(self, shape: MicroBatchShape) -> int:
        config = transformers_adapter.inner_model(self._meta_model.model).config.get_text_config()
        hidden_states = sum(shape.lengths) * config.hidden_size * (4 if shape.is_autocast else shape.dtype.itemsize)
        layer, layers = hidden_states * _BYTES_BY_RULE // 2, config.num_hidden_layers
        logits = 12 * sum(shape.lengths) * config.vocab_size if self._workload.predicts_tokens else 0
        return logits + (layer + layers * hidden_states if shape.gradient_checkpointing else layers * layer)

    def _prepare(self, gradient_checkpointing: bool) -> tuple[nn.Module, Objective, Collator]:
        if gradient_checkpointing not in self._prepared:
            model = copy.deepcopy(self._meta_model.model).train()
            if gradient_checkpointing:
                enable_activation_checkpointing(model)
            objective = self._workload.objective_for(as_data([self._workload.example(2)], "a trial"))
            collator = objective.prepare(model, self._settings, _CPU, has_collator=False)
            self._prepared[gradient_checkpointing] = model, objective, collator
        return self._prepared[gradient_checkpointing]


def _attend_without_dropout(*arguments: Any, **keywords: Any) -> Any:
    """With dropout, the CPU kernel keeps the attention weights, whereas GPU kernels keep only a seed."""
    keywords["dropout"] = 0.0
    return packed.attend(*arguments, **keywords)


AttentionInterface.register(_WITHOUT_DROPOUT, _attend_without_dropout)


def _with_one_target(batch: Batch) -> Batch:
    """On a CPU the fused loss uses small chunks, and a large model would have too many for a trial."""
    first = {name: batch.extras[name][:1] for name in ("positions", "next_tokens") if name in batch.extras}
    return replace(batch, extras={**batch.extras, **first})


def _allocate_parameters(model: nn.Module, shape: MicroBatchShape) -> None:
    """Give the parameters the dtypes that a backend would, and free each gradient as soon as it is computed."""
    replacements = {}
    for old in model.parameters():
        is_fp32 = shape.is_autocast and (old.requires_grad or old.ndim < 2)
        dtype = torch.float32 if is_fp32 else shape.dtype
        new = replacements[id(old)] = nn.Parameter(torch.empty(old.shape, dtype=dtype), old.requires_grad)
        if new.requires_grad:
            new.register_post_accumulate_grad_hook(lambda parameter: setattr(parameter, "grad", None))
    swap_parameters(model, replacements)


@contextmanager
def _skipping_middle_layers(model: nn.Module, meter: MemoryMeter) -> Iterator[Sequence[int]]:
    """Run only the first layer and the last two. Yield the bytes that the others would keep, like the second last."""
    if len(layers := _layers(model)) <= 3:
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


def _layers(model: nn.Module) -> list[nn.Module]:
    inner = transformers_adapter.inner_model(model)
    if inner is None:
        return []
    count = getattr(inner.config.get_text_config(), "num_hidden_layers", None)
    stacks = (list(m) for m in model.modules() if isinstance(m, nn.ModuleList) and len(m) == count)
    return next((stack for stack in stacks if len(set(map(type, stack))) == 1), [])
