"""The backend that a recipe calls for."""

import logging
from collections.abc import Callable
from typing import Any

from engines.backends import checks
from engines.backends.base import Backend, MakeOptimizer
from engines.backends.ddp import DdpBackend
from engines.backends.pipeline.strategy import layers_by_stage
from engines.config.run_config import RunConfig
from engines.data.loader import Loader
from engines.errors import UsageError
from engines.models.formats import is_peft
from engines.models.quantised import QuantisedLinear, is_packed
from engines.models.source import ModelHandle
from engines.objectives.base import Objective

logger = logging.getLogger(__name__)

MakeBackend = Callable[[Objective, MakeOptimizer | None], Backend]
"""With no optimizer, the backend only evaluates."""


def choose_backend(run_config: RunConfig, handle: ModelHandle, loader: Loader | None = None) -> MakeBackend:
    """Check the choice now; allocate nothing until the result is called. `loader` is that of training, if any."""
    mesh, settings = run_config.mesh, run_config.settings
    _check_callers_quantised_weights(handle.model, run_config)
    checks.check_link_settings(settings, has_link=mesh.pp_size > 1)
    # Backends are imported where they are chosen: DeepSpeed takes seconds, and only its users should wait for it.
    if mesh.pp_size > 1:
        with run_config.world.together():
            structure = checks.for_pipeline(handle.model, run_config)
            layers = layers_by_stage(structure, settings)
            buffered_lengths = checks.buffered_lengths_of(loader) if loader else None
        from engines.backends.pipeline.backend import PipelineBackend

        return lambda objective, optimizer: PipelineBackend(
            handle, structure, objective, run_config, optimizer, layers, buffered_lengths
        )
    if mesh.tp_size > 1:
        with run_config.world.together():
            plan = checks.for_tensor_parallelism(handle.model, run_config)
        make_inner = _data_parallel(run_config, handle, trains=loader is not None)
        from engines.backends.tensor_parallel.backend import TensorParallelBackend

        return lambda objective, optimizer: TensorParallelBackend(
            handle, plan, mesh, lambda: make_inner(objective, optimizer)
        )
    return _data_parallel(run_config, handle, trains=loader is not None)


def _data_parallel(run_config: RunConfig, handle: ModelHandle, *, trains: bool) -> MakeBackend:
    mesh, world, dtype, settings = run_config.mesh, run_config.world, run_config.dtype, run_config.settings
    # Evaluation has no gradients or optimizer to shard.
    if run_config.deepspeed is None or run_config.zero_stage < (1 if trains else 3):
        return lambda objective, optimizer: DdpBackend(
            handle, objective, mesh, dtype, optimizer, settings.max_grad_norm
        )

    if run_config.zero_stage == 3 and any(isinstance(module, QuantisedLinear) for module in handle.model.modules()):
        logger.warning("Each rank holds all the quantised weights. ZeRO-3 shards only the rest of the model.")
    from engines.backends.zero import deepspeed_adapter
    from engines.backends.zero.backend import ZeroBackend

    config = run_config.deepspeed.for_engine(settings, dtype, world.device, hidden_size_of(handle.model))
    deepspeed_adapter.join(world)
    try:
        deepspeed_adapter.check_config(config)
    except (AssertionError, TypeError, ValueError) as error:
        cause = " ".join(line.strip() for line in str(error).splitlines() if "further information" not in line)
        raise UsageError(f"DeepSpeed refuses {run_config.deepspeed.origin}: {cause}") from error

    def make(objective: Objective, optimizer: MakeOptimizer | None) -> Backend:
        backend = ZeroBackend(handle, objective, mesh, dtype, optimizer, config)
        if run_config.zero_stage == 3 and is_peft(handle.model):
            _register_adapter_parameters(handle.model)
        return backend

    return make


def _check_callers_quantised_weights(model: Any, run_config: RunConfig) -> None:
    """bitsandbytes' own layers hold packed bytes as parameters, which nothing here may move, cast or cut."""
    packed = [parameter for parameter in model.parameters() if is_packed(parameter)]
    if packed and run_config.zero_stage == 3:
        raise UsageError(
            "ZeRO-3 would cut the model's quantised weights off from their scales. Use stage 2 or lower, where only "
            "the adapters' state is sharded."
        )
    for parameter in packed:
        if parameter.device != run_config.world.device:
            raise UsageError(
                f"the model is quantised on {parameter.device}, but this rank runs on {run_config.world.device}. "
                f'Load it with device_map={{"": "{run_config.world.device}"}}.'
            )
        if run_config.zero_stage and parameter.is_floating_point() and parameter.dtype != run_config.dtype:
            raise UsageError(
                f"DeepSpeed would cast the quantised weights, which are packed into {parameter.dtype}, as if they were "
                "numbers. Leave bnb_4bit_quant_storage at its default."
            )


def _register_adapter_parameters(model: Any) -> None:
    """ZeRO-3 gathers a weight only around its own module's call, but DoRA and trained rows read theirs from outside.

    Its leaf modules would not do: one whose input needs no gradient is reduced before it has its own.
    """
    import deepspeed

    from engines.models.adapters import peft_adapter

    for layer in peft_adapter.wrappers(model).values():
        for parameter in () if peft_adapter.is_full_copy(layer) else layer.parameters():
            deepspeed.zero.register_external_parameter(layer, parameter)


def hidden_size_of(model: Any) -> int:
    """What Hugging Face sizes "auto" buckets by. For a model with no such config, the width of its largest matrix."""
    config: Any = getattr(model, "config", None)
    stated = getattr(config.get_text_config(), "hidden_size", None) if hasattr(config, "get_text_config") else None
    largest = max(model.parameters(), key=lambda parameter: parameter.numel())
    return stated or (min(len(largest), largest[0].numel()) if largest.ndim > 1 else 1)
