"""Estimates every layout for a job, and picks the cheapest that fits."""

import logging
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from engines.config.deepspeed_json import DeepSpeedJson
from engines.config.merging import merge
from engines.config.precision import has_fp16
from engines.config.run_config import RunConfig
from engines.distributed.mesh import Mesh
from engines.distributed.world import World
from engines.errors import UsageError
from engines.models.adapters.folder import AdapterFolder
from finetune.commands.plan.activations import Activations, Pass
from finetune.commands.plan.estimate import Estimate, checkpoint_bytes, estimate
from finetune.commands.plan.hardware import Hardware
from finetune.commands.plan.meta_model import Counts, MetaModel, adapters_of, meta_model_of

logger = logging.getLogger(__name__)

USABLE_SHARE = 0.9
"""Of a device's memory. The rest is left for the allocator's gaps."""

_ON_DEVICE = (None, "zero1", "zero2", "zero3")
_OFFLOADING = ("zero2_offload", "zero3_offload")


@dataclass(frozen=True)
class Method:
    """What trains. Unlike a layout, this decides the result."""

    name: str
    flags: Mapping[str, Any]
    bits: int | None
    counts: Counts
    activations: Activations

    @property
    def is_adapter(self) -> bool:
        return bool(self.flags)


class Layout(NamedTuple):
    deepspeed: str | None
    recomputes: bool
    lengths: tuple[int, ...]
    """Of the examples in its largest forward pass."""


class Candidate(NamedTuple):
    method: Method
    layout: Layout
    memory: Estimate
    fits: bool


@dataclass(frozen=True)
class Plan:
    job: str
    flags: Mapping[str, Any]
    """The job's flags that the user gave."""
    hardware: Hardware
    run_config: RunConfig
    meta_model: MetaModel
    asked: Method
    rows: list[Candidate]
    checkpoints: dict[str, float]
    """A checkpoint's bytes, by the method's name."""
    choice: Candidate | None


class Planner:
    def __init__(self, name: str, job: Any, flags: Mapping[str, Any], hardware: Hardware) -> None:
        self._name, self._job, self._flags, self._hardware = name, job, flags, hardware
        settings = job.training
        if settings.tensor_parallel_size * settings.pipeline_parallel_size > 1 or settings.pipeline_layers:
            raise UsageError("finetune plan covers DDP and ZeRO, and not tensor shards or pipeline stages.")
        given = None if settings.deepspeed is None else DeepSpeedJson.load(settings.deepspeed)
        settings = merge(settings, given.overrides() if given else ())
        if settings.fp16 and not has_fp16(hardware.device):
            raise UsageError("this CPU lacks fp16. To plan for a GPU, describe it with --device_memory.")
        in_bf16 = hardware.has_bf16 if settings.bf16 is None else settings.bf16
        dtype = torch.float16 if settings.fp16 else torch.bfloat16 if in_bf16 else torch.float32
        self._run_config = RunConfig(settings, given, dtype, Mesh(World(hardware.device, size=hardware.devices)))
        self._meta_model = meta_model_of(name, job)

    def plan(self) -> Plan:
        settings, (methods, asked) = self._run_config.settings, self._methods()
        configs = dict.fromkeys([*_ON_DEVICE, *_OFFLOADING, self._given_config])
        layouts = [Layout(config, settings.gradient_checkpointing, self._passes()[0]) for config in configs]
        rows = [self.row(method, layout) for method in methods for layout in layouts]
        smaller = (row for method in methods[methods.index(asked) :] for row in self._cheapest_first(method))
        sizes = {m.name: checkpoint_bytes(m.counts, self._run_config, is_adapter=m.is_adapter) for m in methods}
        choice = next((row for row in smaller if row.fits), None)
        return Plan(
            self._name, self._flags, self._hardware, self._run_config, self._meta_model, asked, rows, sizes, choice
        )

    def row(self, method: Method, layout: Layout) -> Candidate:
        hardware, config = self._hardware, DeepSpeedJson.load(layout.deepspeed) if layout.deepspeed else None
        run_config = replace(self._run_config, deepspeed=config)
        is_autocast = run_config.dtype != torch.float32 and not run_config.zero_stage
        activations = method.activations.peaks(Pass(layout.lengths, run_config.dtype, is_autocast, layout.recomputes))
        gpu_bytes = hardware.device_memory if hardware.is_gpu else 0
        memory = estimate(method.counts, run_config, method.bits, activations, gpu_bytes, is_adapter=method.is_adapter)
        host_has_room = memory.host * hardware.devices_a_machine <= USABLE_SHARE * (hardware.host_memory or math.inf)
        return Candidate(method, layout, memory, host_has_room and memory.peak <= USABLE_SHARE * hardware.device_memory)

    @property
    def _given_config(self) -> str | None:
        return self._flags.get("deepspeed")

    def _methods(self) -> tuple[list[Method], Method]:
        """From the one that needs the most memory to the one that needs the least; and the one that is asked for."""
        settings, adapters = self._run_config.settings, adapters_of(self._job)
        whole = self._meta_model.with_frozen_embeddings() if settings.freeze_embeddings else self._meta_model
        full = Method("Full fine-tuning", {}, None, whole.counts(settings), self._activations(whole))
        if self._flags.get("head_only"):
            return [full := replace(full, name="The head alone")], full
        saved = AdapterFolder.at(self._job.model.model_name_or_path)
        try:
            adapted, bits = self._meta_model.adapted(adapters, saved), adapters.bits or 4
        except UsageError as error:
            if adapters.use_peft:
                raise
            logger.info("Adapters are left out of the plan, since %s", error)
            return [full], full
        counts, trial = adapted.counts(settings), self._activations(adapted)
        lora = Method(f"LoRA, rank {adapters.lora_r}", {"use_peft": True}, None, counts, trial)
        flags = {"use_peft": True, f"load_in_{bits}bit": True}
        qlora = replace(lora, name=f"QLoRA, rank {adapters.lora_r} on {bits} bits", flags=flags, bits=bits)
        methods = [full, lora, *([qlora] if lora.counts.quantisable or adapters.bits else [])]
        return methods, qlora if adapters.bits else lora if adapters.use_peft else full

    def _activations(self, meta_model: MetaModel) -> Activations:
        return Activations(
            meta_model, self._run_config.settings, is_clm=self._name == "clm", device=self._hardware.device
        )

    def _cheapest_first(self, method: Method) -> Iterator[Candidate]:
        """A smaller pass costs the least time, then a higher stage, then recomputing, and offload the most."""
        groups = [(self._given_config,)] if self._given_config else [_ON_DEVICE, _OFFLOADING]
        can_recompute = method.activations.can_recompute()
        for configs in groups:
            for recomputes in dict.fromkeys([self._run_config.settings.gradient_checkpointing, can_recompute]):
                for config in configs:
                    # Where the smallest pass does not fit, the others need no trial.
                    if self.row(method, Layout(config, recomputes, self._passes()[-1])).fits:
                        yield from (self.row(method, Layout(config, recomputes, each)) for each in self._passes())

    def _passes(self) -> list[tuple[int, ...]]:
        """The largest pass that the flags allow if every example is of full length; then halves of it, down to one."""
        length, run_config = self._meta_model.length, self._run_config
        limits = run_config.limits(packed=True, has_tokens=length is not None)
        examples = math.ceil(run_config.global_batch_size() / self._hardware.devices)
        length = length or 1
        tokens = max(min(limits.tokens, length * min(examples, limits.examples or examples)), length)
        counts = [tokens // length >> shift for shift in range((tokens // length).bit_length())]
        # Shorter examples can fill the room that whole ones leave.
        fullest = [(*[length] * counts[0], tokens % length)] if tokens % length > 1 else []
        return [*fullest, *((length,) * count for count in counts)]
