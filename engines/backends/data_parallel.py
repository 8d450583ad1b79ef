"""The data-parallel strategy: one device, DDP or ZeRO."""

from typing import Any

from engines.backends import checks
from engines.backends.base import Backend, MakeOptimizer
from engines.backends.ddp import DdpBackend
from engines.backends.strategy import MakeBackend, Strategy
from engines.config.run_config import RunConfig
from engines.data.loader import Loader
from engines.errors import UsageError
from engines.models.formats import is_peft
from engines.models.source import ModelHandle
from engines.objectives.base import Objective


class DataParallelStrategy(Strategy):
    """Every rank runs the complete model on its own examples."""

    def backend_factory(self, handle: ModelHandle, run_config: RunConfig, loader: Loader | None) -> MakeBackend:
        checks.check_quantised_weights(handle.model, run_config)
        checks.check_link_settings(run_config.settings, has_link=False)
        return data_parallel_factory(handle, run_config, trains=loader is not None)

    def layout(self, run_config: RunConfig) -> str:
        return _data_parallel_layout(run_config)


def nested_layout(partition: str, run_config: RunConfig) -> str:
    """The layout's name for a model that is partitioned as described, and then replicated by data parallelism."""
    if run_config.mesh.dp_size == 1 and not run_config.zero_stage:
        return partition
    return f"{partition}, each {_data_parallel_layout(run_config)}"


def _data_parallel_layout(run_config: RunConfig) -> str:
    size = run_config.mesh.dp_sp_size
    if run_config.deepspeed is None or not run_config.zero_stage:
        return "one device" if size == 1 else f"DDP on {size} ranks"
    offload = " with offload" if run_config.deepspeed.offloads else ""
    ranks = "1 rank" if size == 1 else f"{size} ranks"
    return f"ZeRO-{run_config.zero_stage}{offload} on {ranks}"


def data_parallel_factory(handle: ModelHandle, run_config: RunConfig, *, trains: bool) -> MakeBackend:
    """Collective. Chooses between DDP and ZeRO, and has DeepSpeed check its config."""
    mesh, world, dtype, settings = run_config.mesh, run_config.world, run_config.dtype, run_config.settings
    # Evaluation has no gradients or optimizer to shard.
    if run_config.deepspeed is None or run_config.zero_stage < (1 if trains else 3):
        return lambda objective, optimizer: DdpBackend(
            handle, objective, mesh, dtype, optimizer, settings.max_grad_norm
        )

    # DeepSpeed takes seconds to import, and only its users should wait for that.
    from engines.backends.zero import deepspeed_adapter
    from engines.backends.zero.backend import ZeroBackend
    from engines.backends.zero.quantised_shards import scale_reuse_distance

    config = run_config.deepspeed.for_engine(settings, dtype, world.device, hidden_size_of(handle.model))
    deepspeed_adapter.join(world)
    try:
        deepspeed_adapter.check_config(config)
    except (AssertionError, TypeError, ValueError) as error:
        cause = " ".join(line.strip() for line in str(error).splitlines() if "further information" not in line)
        raise UsageError(f"DeepSpeed refuses {run_config.deepspeed.origin}: {cause}") from error
    if run_config.zero_stage == 3:
        scale_reuse_distance(config["zero_optimization"], handle.model)

    def make(objective: Objective, optimizer: MakeOptimizer | None) -> Backend:
        backend = ZeroBackend(handle, objective, mesh, dtype, optimizer, config)
        if run_config.zero_stage == 3 and is_peft(handle.model):
            _register_adapter_parameters(handle.model)
        return backend

    return make


def _register_adapter_parameters(model: Any) -> None:
    """Have ZeRO-3 gather all of an adapted layer's weights for its call.

    It gathers a weight only around its own module's call, but DoRA and trainable token rows read theirs from outside.
    Leaf modules would not do: one whose input needs no gradient is reduced before its own gradient exists.
    """
    import deepspeed

    from engines.models.adapters import peft_adapter

    for layer in peft_adapter.wrappers(model).values():
        if not peft_adapter.is_full_copy(layer):
            for parameter in layer.parameters():
                deepspeed.zero.register_external_parameter(layer, parameter)


def hidden_size_of(model: Any) -> int:
    """What Hugging Face sizes "auto" buckets by. With no config that has it, the largest matrix's shorter side."""
    config: Any = getattr(model, "config", None)
    stated = getattr(config.get_text_config(), "hidden_size", None) if hasattr(config, "get_text_config") else None
    largest = max(model.parameters(), key=lambda parameter: parameter.numel())
    return stated or (min(len(largest), largest[0].numel()) if largest.ndim > 1 else 1)
