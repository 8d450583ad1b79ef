"""Estimates every layout for a job, and picks the cheapest that fits."""

import bisect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import torch

from engines.config.deepspeed_json import DeepSpeedJson
from engines.config.merging import merge
from engines.config.precision import has_fp16
from engines.config.run_config import RunConfig
from engines.distributed.mesh import Mesh
from engines.distributed.world import World
from engines.errors import UsageError
from engines.settings import Settings
from finetune.commands.plan.activations import Peaks
from finetune.commands.plan.disk import DiskUse, disk_use
from finetune.commands.plan.estimate import Estimate, estimate
from finetune.commands.plan.hardware import Hardware
from finetune.commands.plan.layouts import (
    OFFLOADING,
    ON_DEVICE,
    CandidateLayout,
    Savings,
    micro_batches,
    savings_by_cost,
)
from finetune.commands.plan.meta_model import MetaModel, meta_model_of
from finetune.commands.plan.methods import Method, Methods
from finetune.commands.plan.trial import MicroBatchShape
from finetune.jobs import JobSpec
from finetune.jobs.flags import JobFlags

USABLE_SHARE = 0.9
"""The share of a device's or a host's memory that a layout may use. The rest is left for fragmentation."""

LONGEST_TRIED = 10_000_000
# An estimate is good to two digits.
_ROUND_LENGTHS = [digits * 10**power for power in range(6) for digits in range(10, 100)] + [LONGEST_TRIED]


class Candidate(NamedTuple):
    method: Method
    layout: CandidateLayout
    memory: Estimate
    disk: DiskUse
    fits_on_device: bool
    fits_on_host: bool

    @property
    def fits_in_memory(self) -> bool:
        return self.fits_on_device and self.fits_on_host


class Longest(NamedTuple):
    max_length: int
    savings: Savings
    is_host_bound: bool
    """Whether the devices have room for a longer example, and only the host does not."""


class TableRow(NamedTuple):
    """A method with a DeepSpeed config."""

    as_given: Candidate
    """With the micro-batch and the savings that the user's flags ask for."""
    adjusted: Candidate
    """With the cheapest savings that make it fit; if none do, with those that come closest."""
    longest: Longest | None
    """None for images, and if no length fits."""


@dataclass(frozen=True)
class Plan:
    job: JobSpec
    flags: Mapping[str, Any]
    """The job's flags that the user gave."""
    hardware: Hardware
    run_config: RunConfig
    meta_model: MetaModel
    requested: Method
    rows: list[TableRow]
    choice: Candidate | None
    """The `adjusted` candidate of one of the rows."""

    @property
    def max_length(self) -> int | None:
        return self.meta_model.workload.max_length

    @property
    def parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.meta_model.model.parameters())

    def eligible(self, method: Method) -> list[TableRow]:
        """Return the method's rows, or only that of the DeepSpeed config if the user named one."""
        given = self.flags.get("deepspeed")
        rows = [row for row in self.rows if row.adjusted.method is method]
        return [row for row in rows if given is None or row.adjusted.layout.deepspeed == given]


class Planner:
    def __init__(self, job: JobSpec, options: JobFlags, flags: Mapping[str, Any], hardware: Hardware) -> None:
        """`flags` are the values that the user gave, and `options` is the job as built from them."""
        self._job, self._flags, self.hardware = job, flags, hardware
        self._run_config = _run_config(options.training, hardware)
        self._meta_model = meta_model_of(job, options)
        workload = self._meta_model.workload
        if self._run_config.mesh.sp_size > 1 and (workload.target_length or not workload.predicts_tokens):
            raise UsageError("--sequence_parallel_size is only for the clm and dpo jobs. Leave it out.")
        if self._run_config.settings.offload_activations and workload.max_length is None:
            raise UsageError("--offload_activations is only for texts. Pass --gradient_checkpointing in its place.")
        self._methods = Methods(self._meta_model, options, self._run_config)
        self._micro_batches = micro_batches(workload, self._run_config)
        self._given = Savings(*(getattr(self._run_config.settings, name) for name in Savings._fields))
        self._load_config, self._savings = cache(DeepSpeedJson.load), cache(self._savings_for)

    def as_given(self) -> Candidate:
        """Estimate only the method and the layout that the flags name, which takes one trial."""
        layout = CandidateLayout(self._flags.get("deepspeed"), self._given, self._micro_batches[0])
        return self._tried(self._methods.requested, layout)

    def plan(self) -> Plan:
        methods, requested = self._methods.all(), self._methods.requested
        # Tensor parallelism does not combine with ZeRO-3.
        stages = 2 if self._run_config.mesh.tp_size > 1 else 3
        usual = [name for name in (*ON_DEVICE, *OFFLOADING) if name is None or self._load_config(name).stage <= stages]
        configs = dict.fromkeys([*usual, self._flags.get("deepspeed")])
        rows = [self._row(method, config) for method in methods for config in configs]
        plan = Plan(self._job, self._flags, self.hardware, self._run_config, self._meta_model, requested, rows, None)
        eligible = [row.adjusted for method in methods[methods.index(requested) :] for row in plan.eligible(method)]
        runnable = [candidate for candidate in eligible if candidate.fits_on_device and candidate.disk.fits]
        fitting = [candidate for candidate in runnable if candidate.fits_on_host]
        # A guess at the host's size neither overrules the user's config nor leaves them without a command.
        if self.hardware.is_host_assumed and ("deepspeed" in self._flags or not fitting):
            fitting = runnable
        choice = min(fitting, key=lambda each: (methods.index(each.method), self._cost(each)), default=None)
        return replace(plan, choice=choice)

    def _cost(self, candidate: Candidate) -> tuple[bool, int]:
        """Offloading the model's state costs more time than any savings, and those more than a higher ZeRO stage."""
        layout = candidate.layout
        return layout.deepspeed in OFFLOADING, self._savings(candidate.method).index(layout.savings)

    def _row(self, method: Method, config: str | None) -> TableRow:
        as_given = self._tried(method, CandidateLayout(config, self._given, self._micro_batches[0]))
        if not self._candidate(method, as_given.layout, Peaks(0, 0)).fits_on_device:
            return TableRow(as_given, as_given, None)
        adjusted = as_given if as_given.fits_in_memory else self._adjusted(method, config)
        return TableRow(as_given, adjusted, self._longest(adjusted))

    def _adjusted(self, method: Method, config: str | None) -> Candidate:
        smallest = []
        for savings in self._savings(method):
            smallest.append(self._tried(method, CandidateLayout(config, savings, self._micro_batches[-1])))
            # If the smallest micro-batch does not fit, the others need no trial.
            if smallest[-1].fits_in_memory:
                return self._enlarged(smallest[-1])
        on_device = next((candidate for candidate in smallest if candidate.fits_on_device), None)
        return smallest[-1] if on_device is None else self._enlarged(on_device)

    def _enlarged(self, smallest: Candidate) -> Candidate:
        """Return the same layout with the largest micro-batch that fits as well as the smallest does."""
        larger = (self._tried(smallest.method, smallest.layout._replace(lengths=each)) for each in self._micro_batches)
        return next(each for each in larger if each.fits_on_device and each.fits_on_host == smallest.fits_on_host)

    def _longest(self, adjusted: Candidate) -> Longest | None:
        """Find the greatest `max_length` that fits with any savings, and the cheapest savings for it."""
        workload, method = self._meta_model.workload, adjusted.method
        if workload.max_length is None:
            return None
        limit = workload.length_limit or LONGEST_TRIED
        lengths = all_lengths = [*(length for length in _ROUND_LENGTHS if length < limit), limit]
        found = []
        if adjusted.fits_in_memory:
            found.append((workload.max_length, adjusted.layout.savings))
            lengths = [length for length in lengths if length > workload.max_length]
        else:
            lengths = [length for length in lengths if length < workload.max_length]
        ladder = self._savings(method)
        for savings in (each for each in ladder if each.gradient_checkpointing == ladder[-1].gradient_checkpointing):
            if length := self._longest_of(lengths, method, adjusted.layout._replace(savings=savings)):
                found.append((length, savings))
        if not found:
            return None
        length, savings = max(found, key=lambda pair: pair[0])
        if length >= limit:
            return Longest(length, savings, is_host_bound=False)
        longer = all_lengths[bisect.bisect(all_lengths, length)]
        with_all_savings = self._at_length(longer, method, adjusted.layout._replace(savings=ladder[-1]))
        return Longest(length, savings, with_all_savings.fits_on_device and not with_all_savings.fits_on_host)

    def _longest_of(self, lengths: list[int], method: Method, layout: CandidateLayout) -> int | None:
        fits = bisect.bisect_left(lengths, True, key=lambda n: not self._at_length(n, method, layout).fits_in_memory)
        return lengths[fits - 1] if fits else None

    def _at_length(self, max_length: int, method: Method, layout: CandidateLayout) -> Candidate:
        alone = layout._replace(lengths=(self._meta_model.workload.example_length(max_length),))
        peaks = method.activations.interpolated(self._shape(method, alone), layout.savings)
        return self._candidate(method, alone, peaks)

    def _savings_for(self, method: Method) -> list[Savings]:
        activations, devices, sizes = method.activations, self.hardware.devices, []
        if self._run_config.mesh.dp_size == devices > 1 and activations.trials.supports_sequence_parallelism():
            sizes = [size for size in range(2, activations.attention_heads + 1) if devices % size == 0]
        can_checkpoint = activations.trials.supports_gradient_checkpointing()
        # Offload saves nothing on a CPU, and it does not know the blocks of an image model.
        can_offload = can_checkpoint and self.hardware.is_gpu and self._meta_model.workload.max_length is not None
        return list(
            savings_by_cost(
                self._given,
                sizes,
                self.hardware.devices_per_machine,
                can_checkpoint=can_checkpoint,
                can_offload=can_offload,
            )
        )

    def _tried(self, method: Method, layout: CandidateLayout) -> Candidate:
        return self._candidate(method, layout, method.activations.peaks(self._shape(method, layout), layout.savings))

    def _shape(self, method: Method, layout: CandidateLayout) -> MicroBatchShape:
        run_config = self._run_config_of(layout)
        is_autocast = run_config.dtype != torch.float32 and not run_config.zero_stage
        # QLoRA keeps more than LoRA only where its inputs are cast, so otherwise the two share their trials.
        is_quantised, checkpoints = is_autocast and method.bits is not None, layout.savings.gradient_checkpointing
        return MicroBatchShape(layout.lengths, run_config.dtype, is_autocast, checkpoints, is_quantised)

    def _run_config_of(self, layout: CandidateLayout) -> RunConfig:
        return replace(self._run_config, deepspeed=self._load_config(layout.deepspeed) if layout.deepspeed else None)

    def _candidate(self, method: Method, layout: CandidateLayout, peaks: Peaks) -> Candidate:
        hardware, run_config = self.hardware, self._run_config_of(layout)
        memory = estimate(method, run_config, peaks, hardware)
        return Candidate(
            method,
            layout,
            memory,
            disk_use(method, run_config, hardware.disk_space),
            fits_on_device=memory.peak <= USABLE_SHARE * hardware.device_memory,
            fits_on_host=memory.host <= USABLE_SHARE * hardware.host_memory,
        )


def _run_config(settings: Settings, hardware: Hardware) -> RunConfig:
    if settings.pipeline_parallel_size > 1 or settings.pipeline_layers:
        raise UsageError("finetune plan does not cover pipeline parallelism. Leave its flags out.")
    given = None if settings.deepspeed is None else DeepSpeedJson.load(settings.deepspeed)
    settings = merge(settings, given.overrides() if given else ())
    if settings.fp16 and not has_fp16(hardware.device):
        raise UsageError("this CPU lacks fp16. To plan for a GPU, describe it with --device_memory.")
    in_bf16 = hardware.has_bf16 if settings.bf16 is None else settings.bf16
    dtype = torch.bfloat16 if in_bf16 else torch.float32
    if settings.fp16:
        dtype = torch.float16
    return RunConfig(settings, given, dtype, _mesh(settings, hardware))


def _mesh(settings: Settings, hardware: Hardware) -> Mesh:
    tp_size, sp_size = settings.tensor_parallel_size, settings.sequence_parallel_size
    if tp_size > 1 and sp_size > 1:
        raise UsageError("--sequence_parallel_size and --tensor_parallel_size do not combine. Leave one out.")
    if hardware.devices % (size := tp_size * sp_size):
        flag = "--tensor_parallel_size" if tp_size > 1 else "--sequence_parallel_size"
        raise UsageError(
            f"{flag} {size} needs {size} devices, or a multiple of that, but the plan is for {hardware.devices}. "
            "Set --devices."
        )
    return Mesh(World(hardware.device, size=hardware.devices), tp_size=tp_size, sp_size=sp_size)
