"""The tensor-parallel strategy."""

from torch import nn

from engines.backends import checks
from engines.backends.base import Backend, MakeOptimizer
from engines.backends.data_parallel import data_parallel_factory, nested_layout
from engines.backends.strategy import MakeBackend, Strategy
from engines.backends.tensor_parallel.backend import TensorParallelBackend
from engines.backends.tensor_parallel.plan import TensorPlan
from engines.backends.tensor_parallel.trial import try_tensor_parallelism
from engines.config.run_config import RunConfig
from engines.data.loader import Loader
from engines.errors import UsageError
from engines.models.families import listed_family
from engines.models.quantised import is_packed
from engines.models.source import ModelHandle
from engines.objectives.base import Objective


class TensorParallelStrategy(Strategy):
    """Shards every layer over `tp_size` ranks, and trains the shards with DDP, ZeRO-1 or ZeRO-2."""

    def backend_factory(self, handle: ModelHandle, run_config: RunConfig, loader: Loader | None) -> MakeBackend:
        checks.check_quantised_weights(handle.model, run_config)
        checks.check_link_settings(run_config.settings, has_link=False)
        with run_config.world.together():
            plan = checked_tensor_plan(handle.model, run_config)
        make_inner = data_parallel_factory(handle, run_config, trains=loader is not None)

        def make(objective: Objective, optimizer: MakeOptimizer | None) -> Backend:
            return TensorParallelBackend(handle, plan, run_config.mesh, lambda: make_inner(objective, optimizer))

        return make

    def layout(self, run_config: RunConfig) -> str:
        return nested_layout(f"{run_config.mesh.tp_size} tensor shards", run_config)


def checked_tensor_plan(model: nn.Module, run_config: RunConfig) -> TensorPlan:
    """How to shard the model. Raises `UsageError` if it cannot be sharded over this many ranks."""
    flag = f"--tensor_parallel_size {run_config.mesh.tp_size}"
    if any(map(is_packed, model.parameters())):
        raise UsageError(
            f"{flag} cannot shard weights that transformers has quantised. Use --pipeline_parallel_size; or train the "
            "unquantised model's folder with a job and --load_in_4bit."
        )
    if run_config.zero_stage == 3:
        raise UsageError(f"{flag} does not combine with ZeRO-3. Use --deepspeed zero2 or zero1, or ZeRO-3 alone.")
    advice = "Try --pipeline_parallel_size; or --deepspeed zero3, which shards any model."
    with checks.partition_errors_explained(flag, model, advice):
        inner = checks.partitionable_model(model)
        plan = TensorPlan(inner)
        plan.check_size(run_config.mesh.tp_size)
        if listed_family(inner) is None:
            try_tensor_parallelism(inner, run_config.mesh.tp_size)
    return plan
