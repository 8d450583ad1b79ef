"""DeepSpeed's ZeRO stages 1 to 3, with or without offload."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from engines.backends.base import Backend, MakeOptimizer, Scored, Step, weighted
from engines.backends.slices import FlatParam, LocalSlice
from engines.backends.zero import deepspeed_adapter
from engines.backends.zero.flat_gradient import FlatGradient
from engines.backends.zero.quantised_shards import QuantisedShards
from engines.backends.zero.tiling import AgreedTiling
from engines.backends.zero.update import Zero2Update
from engines.config.deepspeed_json import flat_gradient_fits
from engines.data.loader import MicroBatch
from engines.distributed.mesh import Mesh
from engines.models.source import ModelHandle
from engines.objectives.base import LossOutput, ModelWithLoss, Objective
from engines.system import memory

# The rest is for the key-value cache.
_SHARE_OF_FREE_MEMORY_FOR_WEIGHTS = 0.5


class ZeroBackend(Backend):
    """The parameters are working copies in `dtype`; each rank has a share of the fp32 master weights."""

    def __init__(
        self,
        handle: ModelHandle,
        objective: Objective,
        mesh: Mesh,
        dtype: torch.dtype,
        make_optimizer: MakeOptimizer | None,
        config: dict[str, Any],
    ) -> None:
        self._shards_parameters = config["zero_optimization"]["stage"] == 3
        self._is_fp32 = dtype == torch.float32
        self._has_just_inferred = False
        super().__init__(handle, mesh)
        # DeepSpeed averages over the replicas, where a sum is wanted, so the loss is multiplied by their number. In
        # fp16 that would overflow sooner than on one rank, and the update makes up for the average instead.
        self._loss_factor = 1 if dtype == torch.float16 else mesh.dp_size
        self._allocate_model(dtype)
        if self._shards_parameters:
            _overlay(self.parameters.values())
        optimizer = make_optimizer(self.model) if make_optimizer else None
        # DeepSpeed puts one flat tensor in the place of each group's parameters.
        names = {parameter: name for name, parameter in self.parameters.items()}
        groups = []
        if optimizer is not None:
            groups = [{names[p]: p for p in group["params"]} for group in optimizer.param_groups]
        self._engine, self._stop = deepspeed_adapter.start(
            ModelWithLoss(self.model, objective), optimizer, config, mesh
        )
        self._hooks = [] if self._is_fp32 else _fp32_batch_norm_hooks(self.model)
        self._tiling = AgreedTiling(
            objective.tiles, self._engine, self.world, shards_parameters=self._shards_parameters
        )
        self._quantised = QuantisedShards.of(self.model, mesh) if self._shards_parameters else None
        self._flat: FlatGradient | None = None
        # In 16 bits the master weights have more precision than the working copies, so they cannot be shared.
        if self._is_fp32 and optimizer is not None and not self._shards_parameters:
            deepspeed_adapter.share_master_weights(self._engine, mesh.dp_sp_rank)
        self._flat_params = []
        if optimizer is not None:
            self.optimizer = optimizer
            self._flat_params = self._find_flat_params(groups)
            self._update = Zero2Update(self._engine, optimizer, groups, self._flat_params, mesh)
            if self._flat_gradient_fits(config, dtype):
                self._flat = FlatGradient(self._engine, groups, self._flat_params, mesh)
        self._masters = {
            param_range.name: LocalSlice(
                param_range.start,
                flat_param.parameter.detach()[param_range.offset : param_range.offset + param_range.size],
            )
            for flat_param in self._flat_params
            for param_range in flat_param.ranges
        }

    def accumulate(self, step: Step) -> list[Scored]:
        if self._shards_parameters and self._has_just_inferred:
            # With a forward pass before each step, as KTO has, ZeRO-3 might never trace a backward pass.
            deepspeed_adapter.drop_unfinished_trace(self._engine)
        self._has_just_inferred = False
        numbers = range(len(step.micro_batches))
        if self._flat is not None:
            with self._flat.collecting(self.timeline):
                return [self._run_micro_batch(step, number, step.weight) for number in numbers]
        scored = []
        with self._tiling.applied(step.micro_batches):
            for number in numbers:
                self._engine.set_gradient_accumulation_boundary(number == numbers[-1])
                scored.append(self._run_micro_batch(step, number, step.weight * self._loss_factor))
                if number != numbers[-1]:
                    # It changes no weight here, but DeepSpeed counts its micro-batches by these calls.
                    self._engine.step()
        return scored

    def update(self, divisor: float) -> float:
        if self._flat is not None:
            return self._update.run(self._flat.shares, divisor)
        divisor *= self._loss_factor / self.mesh.dp_size
        if deepspeed_adapter.has_gradient_shares(self._engine):
            return self._update.run(deepspeed_adapter.take_gradient_shares(self._engine), divisor)
        return deepspeed_adapter.step(self._engine, divisor)

    def infer(self, micro_batches: Sequence[MicroBatch]) -> list[Scored]:
        self._has_just_inferred = True
        with torch.no_grad(), self._tiling.applied(micro_batches) if self._shards_parameters else nullcontext():
            return [self._infer_micro_batch(micro) for micro in micro_batches]

    @contextmanager
    def generating(self) -> Iterator[bool]:
        """Stage 3 gathers all weights once if they fit. Otherwise it gathers each layer's again for every token."""
        with torch.no_grad(), ExitStack() as stack:
            in_lockstep = self._shards_parameters and not self._unsharded_model_fits()
            if self._shards_parameters:
                # Its trace is of one pass of the engine, which `generate` does not call.
                deepspeed_adapter.drop_trace(self._engine)
                stack.enter_context(self._gathering_quantised())
            if self._shards_parameters and not in_lockstep:
                stack.enter_context(deepspeed_adapter.unsharded(self._engine, self.model))
                if self._quantised is not None:
                    stack.enter_context(self._quantised.unsharded())
            yield in_lockstep

    def flat_params(self) -> list[FlatParam]:
        return self._flat_params

    def local_slice(self, name: str) -> LocalSlice | None:
        parameter = self.parameters.get(name)
        if parameter is None or (self._is_fp32 and not self._shards_parameters):
            return super().local_slice(name)
        if parameter.requires_grad and self._flat_params:
            return self._masters.get(name)
        if self._shards_parameters:
            return deepspeed_adapter.partition(parameter, self.world.rank)
        return super().local_slice(name)

    def load(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        if self._shards_parameters:
            deepspeed_adapter.forget_gathered(self._engine)
        super().load(tensors)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        if self._quantised is not None:
            self._quantised.close()
        self._stop()
        self._flat = None
        self.model.zero_grad()

    def _run_micro_batch(self, step: Step, number: int, weight: float) -> Scored:
        micro = step.micro_batches[number]
        step.seed_dropout(self.mesh, number)
        with self._gathering_quantised():
            with self.timeline.span("compute", "forward", number):
                output = LossOutput(*self._engine(micro.batch.to(self.world.device)))
            with self.timeline.span("compute", "backward", number):
                self._engine.backward(weighted(output.loss, weight if micro.examples else 0.0), scale_wrt_gas=False)
        return Scored.of(micro, output)

    def _infer_micro_batch(self, micro: MicroBatch) -> Scored:
        with self._gathering_quantised():
            return Scored(micro, LossOutput(*self._engine(micro.batch.to(self.world.device))))

    def _gathering_quantised(self) -> AbstractContextManager[None]:
        return nullcontext() if self._quantised is None else self._quantised.gathering()

    def _flat_gradient_fits(self, config: dict[str, Any], dtype: torch.dtype) -> bool:
        """Collective, since the ranks' GPUs may differ."""
        device = self.world.device
        gpu_bytes = memory.memory_info(device).total if device.type == "cuda" else 0
        trainable = sum(p.numel() for p in self.parameters.values() if p.requires_grad)
        frozen = sum(p.numel() for p in self.parameters.values()) - trainable
        fits = flat_gradient_fits(config, dtype, trainable, frozen, self.mesh.dp_sp_size, gpu_bytes)
        return not self.world.max([not fits])[0]

    def _unsharded_model_fits(self) -> bool:
        """Collective, since the ranks' free memory may differ."""
        device = self.world.device
        needed = sum(self.shapes[name].numel() * p.element_size() for name, p in self.parameters.items())
        if self._quantised is not None:
            needed += sum(share.nbytes for share in self._quantised.shares) * self.world.size
        if device.type == "cuda":
            torch.cuda.empty_cache()
        else:
            # The ranks may share one host.
            needed *= self.world.size
        return not self.world.max([needed > _SHARE_OF_FREE_MEMORY_FOR_WEIGHTS * memory.memory_info(device).free])[0]

    def _find_flat_params(self, groups: list[dict[str, Tensor]]) -> list[FlatParam]:
        if self._shards_parameters:
            return deepspeed_adapter.stage_3_flat_params(self._engine, self.parameters, self.world.rank)
        pairs, rank = zip(self.optimizer.param_groups, groups, strict=True), self.mesh.dp_sp_rank
        return [deepspeed_adapter.stage_2_flat_param(group["params"][0], members, rank) for group, members in pairs]

    def _parameter_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype

    def _parameter_device(self) -> torch.device:
        # Host memory that nothing has written to takes no RAM.
        return torch.device("cpu") if self._shards_parameters else self.world.device

    def _assign(self, name: str, tensor: Tensor) -> None:
        slices = [self._masters.get(name)]
        if self._shards_parameters and name in self.parameters:
            slices.append(deepspeed_adapter.partition(self.parameters[name], self.world.rank))
        else:
            super()._assign(name, tensor)
        for local in filter(None, slices):
            local.values.copy_(tensor.reshape(-1)[local.start : local.start + len(local.values)])


def _fp32_batch_norm_hooks(model: nn.Module) -> list[RemovableHandle]:
    """Hooks that give BatchNorm fp32 copies of its parameters for the length of each call.

    Running statistics stay in fp32, and BatchNorm's kernels want the parameters in the same dtype. These hooks must be
    registered after ZeRO-3's, which gather the parameters.
    """

    def before(layer: nn.Module, _: Any) -> None:
        vars(layer).update({name: parameter.float() for name, parameter in layer.named_parameters(recurse=False)})

    def after(layer: nn.Module, *_: Any) -> None:
        for name, _parameter in layer.named_parameters(recurse=False):
            vars(layer).pop(name, None)

    layers = [layer for layer in model.modules() if getattr(layer, "running_var", None) is not None]
    return [
        hook
        for layer in layers
        for hook in (layer.register_forward_pre_hook(before), layer.register_forward_hook(after, always_call=True))
    ]


def _overlay(parameters: Collection[Tensor]) -> None:
    """Back all parameters with one buffer. ZeRO-3 writes to each as it shards it, and `load` comes later."""
    shared = torch.empty(max(parameter.nbytes for parameter in parameters), dtype=torch.uint8)
    for parameter in parameters:
        parameter.data = shared[: parameter.nbytes].view(parameter.dtype).view(parameter.shape)
