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
from finetune.commands.plan.activations import Activations, MicroBatchShape
from finetune.commands.plan.estimate import Estimate, checkpoint_bytes, estimate
from finetune.commands.plan.hardware import Hardware
from finetune.commands.plan.meta_model import MetaModel, ParameterCounts, meta_model_of
from finetune.jobs import JobSpec
from finetune.jobs.flags import JobFlags
from finetune.modeling.adapters import adapters_of

logger = logging.getLogger(__name__)

USABLE_SHARE = 0.9
"""The share of a device's memory that a layout may use. The rest is left for fragmentation."""

_ON_DEVICE = (None, "zero1", "zero2", "zero3")
_OFFLOADING = ("zero2_offload", "zero3_offload")


@dataclass(frozen=True)
class Method:
    """Full fine-tuning, LoRA or QLoRA. Unlike the layout, the method changes the result."""

    name: str
    flags: Mapping[str, Any]
    bits: int | None
    counts: ParameterCounts
    activations: Activations

    @property
    def is_adapter(self) -> bool:
        return bool(self.flags)


class CandidateLayout(NamedTuple):
    deepspeed: str | None
    gradient_checkpointing: bool
    lengths: tuple[int, ...]
    """The lengths of the examples in its largest micro-batch."""


class Candidate(NamedTuple):
    method: Method
    layout: CandidateLayout
    memory: Estimate
    fits: bool


@dataclass(frozen=True)
class Plan:
    job: JobSpec
    flags: Mapping[str, Any]
    """The job's flags that the user gave."""
    hardware: Hardware
    run_config: RunConfig
    meta_model: MetaModel
    requested: Method
    rows: list[Candidate]
    checkpoints: dict[str, float]
    """A checkpoint's bytes, by the method's name."""
    choice: Candidate | None

    @property
    def max_length(self) -> int | None:
        return self.meta_model.workload.max_length


class Planner:
    def __init__(self, job: JobSpec, options: JobFlags, flags: Mapping[str, Any], hardware: Hardware) -> None:
        """`flags` are the values that the user gave, and `options` is the job as built from them."""
        self._job, self._options, self._flags, self._hardware = job, options, flags, hardware
        settings = options.training
        if settings.tensor_parallel_size * settings.pipeline_parallel_size > 1 or settings.pipeline_layers:
            raise UsageError("finetune plan covers DDP and ZeRO, and not tensor or pipeline parallelism.")
        given = None if settings.deepspeed is None else DeepSpeedJson.load(settings.deepspeed)
        settings = merge(settings, given.overrides() if given else ())
        if settings.fp16 and not has_fp16(hardware.device):
            raise UsageError("this CPU lacks fp16. To plan for a GPU, describe it with --device_memory.")
        in_bf16 = hardware.has_bf16 if settings.bf16 is None else settings.bf16
        dtype = torch.bfloat16 if in_bf16 else torch.float32
        if settings.fp16:
            dtype = torch.float16
        self._run_config = RunConfig(settings, given, dtype, Mesh(World(hardware.device, size=hardware.devices)))
        self._meta_model = meta_model_of(job, options)

    def plan(self) -> Plan:
        settings, (methods, requested) = self._run_config.settings, self._methods()
        configs = dict.fromkeys([*_ON_DEVICE, *_OFFLOADING, self._given_config])
        layouts = [
            CandidateLayout(config, settings.gradient_checkpointing, self._micro_batches()[0]) for config in configs
        ]
        rows = [self.row(method, layout) for method in methods for layout in layouts]
        smaller = (row for method in methods[methods.index(requested) :] for row in self._cheapest_first(method))
        sizes = {m.name: checkpoint_bytes(m.counts, self._run_config, is_adapter=m.is_adapter) for m in methods}
        choice = next((row for row in smaller if row.fits), None)
        return Plan(
            self._job, self._flags, self._hardware, self._run_config, self._meta_model, requested, rows, sizes, choice
        )

    def row(self, method: Method, layout: CandidateLayout) -> Candidate:
        hardware, config = self._hardware, DeepSpeedJson.load(layout.deepspeed) if layout.deepspeed else None
        run_config = replace(self._run_config, deepspeed=config)
        is_autocast = run_config.dtype != torch.float32 and not run_config.zero_stage
        activations = method.activations.peaks(
            MicroBatchShape(layout.lengths, run_config.dtype, is_autocast, layout.gradient_checkpointing)
        )
        gpu_bytes = hardware.device_memory if hardware.is_gpu else 0
        memory = estimate(method.counts, run_config, method.bits, activations, gpu_bytes, is_adapter=method.is_adapter)
        fits_on_host = memory.host * hardware.devices_per_machine <= USABLE_SHARE * (hardware.host_memory or math.inf)
        return Candidate(method, layout, memory, fits_on_host and memory.peak <= USABLE_SHARE * hardware.device_memory)

    @property
    def _given_config(self) -> str | None:
        return self._flags.get("deepspeed")

    def _methods(self) -> tuple[list[Method], Method]:
        """Return the methods, from the most memory to the least, and the one that the flags request."""
        settings, adapters = self._run_config.settings, adapters_of(self._options.model, self._options.adapters)
        unadapted = self._meta_model.with_frozen_embeddings() if settings.freeze_embeddings else self._meta_model
        full = Method("Full fine-tuning", {}, None, unadapted.counts(settings), self._activations(unadapted))
        if self._flags.get("head_only"):
            head_only = replace(full, name="The head alone")
            return [head_only], head_only
        saved = AdapterFolder.at(self._options.model.model_name_or_path)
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
        methods = [full, lora]
        if lora.counts.quantisable or adapters.bits:
            methods.append(qlora)
        if adapters.bits:
            return methods, qlora
        return methods, lora if adapters.use_peft else full

    def _activations(self, meta_model: MetaModel) -> Activations:
        return Activations(meta_model, self._run_config.settings, device=self._hardware.device)

    def _cheapest_first(self, method: Method) -> Iterator[Candidate]:
        """Smaller micro-batches cost the least time, then a higher stage, gradient checkpointing, and offload."""
        groups = [(self._given_config,)] if self._given_config else [_ON_DEVICE, _OFFLOADING]
        can_checkpoint = method.activations.supports_gradient_checkpointing()
        for configs in groups:
            for checkpointing in dict.fromkeys([self._run_config.settings.gradient_checkpointing, can_checkpoint]):
                for config in configs:
                    # If the smallest micro-batch does not fit, the others need no trial.
                    if self.row(method, CandidateLayout(config, checkpointing, self._micro_batches()[-1])).fits:
                        yield from (
                            self.row(method, CandidateLayout(config, checkpointing, each))
                            for each in self._micro_batches()
                        )

    def _micro_batches(self) -> list[tuple[int, ...]]:
        """Return the largest allowed micro-batch of full-length examples, then halves of it, down to one example."""
        workload, run_config = self._meta_model.workload, self._run_config
        length = workload.pair_length or workload.max_length
        limits = run_config.limits(packed=True, has_tokens=length is not None)
        examples = math.ceil(run_config.global_batch_size() / self._hardware.devices)
        length = length or 1
        tokens = max(min(limits.tokens, length * min(examples, limits.examples or examples)), length)
        counts = [tokens // length >> shift for shift in range((tokens // length).bit_length())]
        # Shorter examples can fill the space that full-length ones leave.
        fullest = [(*[length] * counts[0], tokens % length)] if tokens % length > 1 else []
        return [*fullest, *((length,) * count for count in counts)]
