"""ZeRO-2 with one flat fp32 gradient, which is accumulated in place over a step and reduced once.

DeepSpeed copies each micro-batch's gradient into a bucket, reduces it, copies the rank's share out, and adds that to
the sum so far. `flat_gradient_fits`, in engines/config/deepspeed_json.py, says where this takes its place.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from torch import Tensor

from engines.backends.slices import FlatParam
from engines.backends.zero import deepspeed_adapter
from engines.distributed.mesh import Mesh
from engines.distributed.world import peers_alive
from engines.system.timeline import Timeline

# torch 2.14 has a new name for it.
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


class FlatGradient:
    """`groups` are the optimizer's parameters, which DeepSpeed has made views of one buffer for each group.

    `flat_params` are this rank's shares of those buffers' master weights.
    """

    def __init__(
        self, engine: Any, groups: Sequence[Mapping[str, Tensor]], flat_params: Sequence[FlatParam], mesh: Mesh
    ) -> None:
        self._engine, self._mesh = engine, mesh
        self._flats = [
            flat_param.parameter.new_empty(len(flat_param.parameter) * mesh.dp_sp_size) for flat_param in flat_params
        ]
        self.shares = [flat.view(mesh.dp_sp_size, -1)[mesh.dp_sp_rank] for flat in self._flats]
        self._views = [
            (parameter, flat.as_strided(parameter.shape, parameter.stride(), parameter.storage_offset()))
            for group, flat in zip(groups, self._flats, strict=True)
            for parameter in group.values()
        ]
        deepspeed_adapter.remove_gradient_hooks(engine)

    @contextmanager
    def collecting(self, timeline: Timeline) -> Iterator[None]:
        """Around a step's micro-batches. Afterwards this rank has its share of their sum over the replicas."""
        for flat in self._flats:
            flat.zero_()
        given = [_as_gradient(view, parameter) for parameter, view in self._views]
        with deepspeed_adapter.not_reducing(self._engine):
            yield
        for (parameter, view), gradient in zip(self._views, given, strict=True):
            # A caller's hook may have put another tensor in its place.
            if parameter.grad is None:
                view.zero_()
            elif parameter.grad is not gradient:
                view.copy_(parameter.grad.detach())
        if self._mesh.dp_sp_size > 1:
            with timeline.span("send", "add up the replicas' gradients"), peers_alive():
                self._reduce()

    def _reduce(self) -> None:
        group = self._mesh.dp_sp_group()
        for flat, share in zip(self._flats, self.shares, strict=True):
            if dist.get_backend(group) == "gloo":
                # Its reduce-scatter is an all-reduce of a copy.
                dist.all_reduce(flat, group=group)
            else:
                _reduce_scatter(share, flat, group=group)


def _as_gradient(view: Tensor, parameter: Tensor) -> Tensor:
    """Autograd adds to an fp32 `.grad` of a bf16 parameter, but refuses to be handed one.

    Setting `grad_dtype` would allow it, and would stay on the caller's parameter for good.
    """
    # With `detach`, each sum would count as a change to the weight, which a later backward pass may still need.
    parameter.grad = gradient = parameter.data
    gradient.data = view
    return gradient
