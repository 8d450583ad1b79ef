"""The memory of one forward and backward pass, found by running the job's own pass on tensors that have no values."""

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
from engines.objectives.classification.objective import Classification
from engines.settings import Settings
from finetune.commands.plan.meta_model import MetaModel
from finetune.commands.plan.torch_adapter import Meter, swap_parameters, without_values

logger = logging.getLogger(__name__)

_CPU = torch.device("cpu")
# In 16 bits, for a token, a layer and a unit of width: Korthikanti et al., 2022, without the attention's scores.
_BYTES_BY_RULE = 34
# A recurrent layer loops over the tokens in Python, so that each of its trials would take minutes.
_MOST_CALLS = 50_000
_WITHOUT_DROPOUT = f"{packed.PACKED_ATTENTION}_without_dropout"


@dataclass(frozen=True)
class Pass:
    lengths: tuple[int, ...]
    """Each example's tokens; 1 for a picture."""
    dtype: torch.dtype
    is_autocast: bool
    """Whether the weights that train are in fp32, as they are without ZeRO."""
    recomputes: bool


class Peaks(NamedTuple):
    forward: int
    backward: int
    """With each gradient for as long as it takes to hand it over."""


class Activations:
    """The trial runs on the CPU's kernels, which keep the same tensors as a GPU's but for those dealt with here."""

    def __init__(self, meta_model: MetaModel, settings: Settings, *, is_clm: bool, device: torch.device = _CPU) -> None:
        self._meta_model, self._is_clm = meta_model, is_clm
        # A compiled block cannot run on tensors with no values.
        self._settings = replace(settings, torch_compile=False)
        self._device = device
        self._prepared: dict[bool, tuple[nn.Module, Objective, Collator]] = {}
        self._known: dict[Pass, Peaks] = {}
        self._mode = without_values()
        self._keeps_bf16 = fused_layers(meta_model.model, settings, has_loss_fn=False).keeps_bf16
        self._is_too_slow = False
        self.is_rough = False
        """Whether a rule of thumb stood in for any trial."""

    def peaks(self, shape: Pass) -> Peaks:
        if shape not in self._known:
            self._known[shape] = self._by_trial(shape) or Peaks(*[self._by_rule(shape)] * 2)
        return self._known[shape]

    def peak(self, shape: Pass) -> int:
        return max(self.peaks(shape))

    def can_recompute(self) -> bool:
        try:
            self._prepare(recomputes=True)
        except UsageError:
            return False
        return True

    def _by_trial(self, shape: Pass) -> Peaks | None:
        if self._is_too_slow:
            return None
        model, objective, collation = self._prepare(shape.recomputes)
        batch = collation.collate(list(map(self._example, shape.lengths)), range(len(shape.lengths)))
        meter = Meter(_MOST_CALLS) if self._meta_model.length else Meter()
        try:
            with self._mode, objective.active(model), self._as_on_the_device(model, shape):
                _lay_out(model, shape)
                batch = (_scoring_one_position(batch) if self._is_clm else batch).map(self._mode.from_tensor)
                with _skipping_alike_layers(model, meter) as unseen, meter:
                    with torch.autocast("cpu", shape.dtype, enabled=shape.is_autocast):
                        loss = objective.compute_loss(model, batch).loss
                    forward, meter.peak = meter.peak, meter.live
                    loss.backward()
        except Exception as error:  # a model that needs its values to run may fail in any way
            if self._meta_model.length is None:
                raise
            if not self.is_rough:
                logger.info("A trial pass without weights failed: %s", str(error).partition("\n")[0])
            self.is_rough, self._is_too_slow = True, meter.is_spent
            return None
        # What autocast keeps for the backward pass here, a run keeps for the step, and the plan counts as weights.
        is_cast = shape.is_autocast and not shape.recomputes
        copies = self._meta_model.working_copies(self._settings) * shape.dtype.itemsize if is_cast else 0
        is_fused = isinstance(objective, CausalLM) and objective.fuses_loss
        loss_buffers = self._loss_buffers(model, int(batch.targets), shape.dtype) if is_fused else Peaks(0, 0)
        both = sum(unseen) - copies
        return Peaks(forward + both + loss_buffers.forward, meter.peak + both + loss_buffers.backward)

    def _loss_buffers(self, model: Any, positions: int, dtype: torch.dtype) -> Peaks:
        """What the fused loss holds for its positions: their states, those states' gradient, and a chunk of logits."""
        vocabulary, hidden_size = model.get_output_embeddings().weight.shape
        states = 2 * positions * hidden_size * dtype.itemsize
        return Peaks(states + chunk_rows(positions, self._device) * vocabulary * dtype.itemsize, states)

    @contextmanager
    def _as_on_the_device(self, model: nn.Module, shape: Pass) -> Iterator[None]:
        inner, is_gpu = transformers_adapter.inner_model(model), self._device.type == "cuda"
        with ExitStack() as stack:
            if is_gpu and inner is not None and transformers_adapter.attention_of(inner) == packed.PACKED_ATTENTION:
                stack.enter_context(transformers_adapter.using_attention(inner, _WITHOUT_DROPOUT))
            if is_gpu and shape.is_autocast and not (shape.dtype == torch.bfloat16 and self._keeps_bf16):
                # Autocast runs LayerNorm in fp32 on a GPU, and not on a CPU.
                for norm in (module for module in model.modules() if isinstance(module, nn.LayerNorm)):
                    stack.enter_context(norm.register_forward_pre_hook(lambda _, inputs: inputs[0].float()))
            yield

    def _by_rule(self, shape: Pass) -> int:
        config = transformers_adapter.inner_model(self._meta_model.model).config.get_text_config()
        width = sum(shape.lengths) * config.hidden_size * (4 if shape.is_autocast else shape.dtype.itemsize)
        layer, layers = width * _BYTES_BY_RULE // 2, config.num_hidden_layers
        logits = 12 * sum(shape.lengths) * config.vocab_size * self._is_clm
        return logits + (layer + layers * width if shape.recomputes else layers * layer)

    def _prepare(self, recomputes: bool) -> tuple[nn.Module, Objective, Collator]:
        if recomputes not in self._prepared:
            model = copy.deepcopy(self._meta_model.model).train()
            if recomputes:
                enable_activation_checkpointing(model)
            objective = CausalLM() if self._is_clm else Classification(as_data([self._example(2)], "a trial"))
            collation = objective.prepare(model, self._settings, _CPU, has_collator=False)
            self._prepared[recomputes] = model, objective, collation
        return self._prepared[recomputes]

    def _example(self, length: int) -> Any:
        if self._meta_model.length is None:
            return torch.zeros(self._meta_model.picture), 0
        ids = torch.full((length,), 5)
        return {"input_ids": ids} if self._is_clm else {"input_ids": ids, "labels": 0}


def _attend_without_dropout(*arguments: Any, **keywords: Any) -> Any:
    """For dropout a CPU keeps the attention's weights, where a GPU's kernels keep only a seed."""
    keywords["dropout"] = 0.0
    return packed.attend(*arguments, **keywords)


AttentionInterface.register(_WITHOUT_DROPOUT, _attend_without_dropout)


def _scoring_one_position(batch: Batch) -> Batch:
    """The fused loss takes a CPU's small chunks, of which a large model has too many to try."""
    return replace(batch, extras={name: values[:1] for name, values in batch.extras.items()})


def _lay_out(model: nn.Module, shape: Pass) -> None:
    """As a backend would."""
    replacements = {}
    for old in model.parameters():
        is_fp32 = shape.is_autocast and (old.requires_grad or old.ndim < 2)
        dtype = torch.float32 if is_fp32 else shape.dtype
        new = replacements[id(old)] = nn.Parameter(torch.empty(old.shape, dtype=dtype), old.requires_grad)
        if new.requires_grad:
            new.register_post_accumulate_grad_hook(lambda parameter: setattr(parameter, "grad", None))
    swap_parameters(model, replacements)


@contextmanager
def _skipping_alike_layers(model: nn.Module, meter: Meter) -> Iterator[Sequence[int]]:
    """Run the first layer and the last two. Gives what the others would have kept: as much as the last but one."""
    if len(layers := _layers(model)) <= 3:
        yield ()
        return
    unseen: list[int] = []
    before: list[int] = []
    output: list[Any] = []

    def note_kept(*_: Any) -> None:
        # A layer that is recomputed comes by again.
        if not unseen:
            unseen.append((meter.live - before[0]) * (len(layers) - 3))

    with ExitStack() as stack:
        stack.enter_context(layers[0].register_forward_hook(lambda _, __, result: output.append(result)))
        for layer in layers[1:-2]:
            stack.enter_context(overriding(layer, forward=lambda *_, **__: output[0]))
        stack.enter_context(layers[-2].register_forward_pre_hook(lambda *_: before.append(meter.live)))
        stack.enter_context(layers[-1].register_forward_pre_hook(note_kept))
        yield unseen


def _layers(model: nn.Module) -> list[nn.Module]:
    inner = transformers_adapter.inner_model(model)
    count = inner and getattr(inner.config.get_text_config(), "num_hidden_layers", None)
    stacks = (list(m) for m in model.modules() if isinstance(m, nn.ModuleList) and len(m) == count)
    return next((stack for stack in stacks if len(set(map(type, stack))) == 1), [])
