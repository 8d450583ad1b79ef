"""The hardware layouts, by name, and training on one of them."""

import engines
from tests.support import tiny

_OFFLOAD = {"device": "cpu"}
# Small buckets and sub-groups make a tiny model meet the boundaries that a large one does, and ZeRO-3 would
# otherwise leave its small tensors unsharded.
_SMALL = {"reduce_bucket_size": 5000, "allgather_bucket_size": 5000}
_STAGE_3 = {"stage": 3, "stage3_param_persistence_threshold": 0, "sub_group_size": 4000, "reduce_bucket_size": 5000}
ZERO = {
    "zero0": {"stage": 0},
    "zero1": {"stage": 1, **_SMALL},
    "zero2": {"stage": 2, "overlap_comm": True, **_SMALL},
    "zero3": _STAGE_3,
    "zero2_offload": {"stage": 2, "offload_optimizer": _OFFLOAD, **_SMALL},
    "zero3_offload": {**_STAGE_3, "offload_optimizer": _OFFLOAD, "offload_param": _OFFLOAD},
}
LAYOUTS = ["ddp", *ZERO]


def deepspeed_config(layout):
    return None if layout == "ddp" else {"zero_optimization": ZERO[layout]}


def train_on(layout, model, rows, extras=None, **settings):
    """Call this on every rank. `model` is a module, a source, or the name of a tiny one."""
    model = tiny.causal_lm(model) if isinstance(model, str) else model
    settings = engines.Settings(**{"bf16": False, "deepspeed": deepspeed_config(layout), **settings})
    train = engines.train_clm_dist if layout == "ddp" else engines.train_clm_ds
    return train(model, rows, settings, **(extras or {}))
