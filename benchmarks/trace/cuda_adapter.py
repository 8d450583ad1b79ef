"""Makes torch, Triton and DeepSpeed see H100s in this process. It cannot be undone, so fork first.

It replaces private names of those libraries. tests/benchmarks fails if they change.
"""

import ctypes
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.runtime.zero import partitioned_param_coordinator
from torch import Tensor, nn
from torch._subclasses import FakeTensor, fake_tensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from triton.runtime.jit import JITFunction

from benchmarks.trace.dispatch_adapter import Recorder

_DEVICES = 8
H100 = SimpleNamespace(name="fake H100", total_memory=85 * 10**9, major=9, minor=0, multi_processor_count=132)
_OVERWRITTEN = {
    "_rms_norm_forward_kernel": (),
    "_rms_norm_backward_kernel": (),
    "_block_rms_norm_forward_kernel": (),
    "_block_rms_norm_backward_kernel": (),
    "_swiglu_forward_kernel": (),
    "_swiglu_backward_kernel": ("a_ptr", "b_ptr"),
    "_triton_rope": ("q_ptr", "k_ptr"),
    "_triton_rope_strided": (),
    "liger_cross_entropy_kernel": ("X_ptr",),
}
"""The arguments that a kernel both reads and writes. One that is not listed is taken to do so with all of them."""

_overrides = torch.library.Library("aten", "IMPL")


def install(recorder: Recorder, ranks: int) -> None:
    """This process becomes rank 0 of a group whose collectives do nothing."""
    # torch takes a device guard that does nothing, but only while it counts no GPUs.
    torch._C._ensureCUDADeviceGuardSet()
    ctypes.c_byte.in_dll(ctypes.CDLL("libcuda.so.1"), "fake_device_count").value = _DEVICES
    # `torch.tensor(..., device="cuda")` then makes a host tensor and copies it, where the recorder sees it.
    torch._C._set_only_lift_cpu_tensors(True)
    torch.autograd.set_multithreading_enabled(False)
    _replace(fake_tensor, init_gpu_context=_do_nothing)
    _replace_queries(recorder)
    _replace_streams(recorder)
    _replace_tensor_methods(recorder)
    _record_triton(recorder)
    for key in ("AutogradCUDA", "CUDA"):
        _overrides.impl("scaled_dot_product_attention", _attention, key)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    # ZeRO-3 compares the ranks' orders of modules by value.
    _replace(partitioned_param_coordinator, assert_ints_same_as_other_ranks=_do_nothing)


def _replace_queries(recorder: Recorder) -> None:
    results = {
        "is_available": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": _DEVICES,
        "current_device": 0,
        "_exchange_device": 0,
        "_maybe_exchange_device": 0,
        "get_device_properties": H100,
        "get_device_name": H100.name,
        "get_device_capability": (H100.major, H100.minor),
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
        "memory_stats": {},
        "get_per_process_memory_fraction": 1.0,
    }
    for name in ("_lazy_init", "set_device", "manual_seed", "set_rng_state", "empty_cache", "reset_peak_memory_stats"):
        results[name] = None
    for name, result in results.items():
        _replace(torch.cuda, **{name: lambda *_, result=result, **__: result})
    for state in ("allocated", "reserved"):
        _replace(torch.cuda, **{f"memory_{state}": lambda *_: recorder.live})
        _replace(torch.cuda, **{f"max_memory_{state}": lambda *_: recorder.trace.peak})
    _replace(torch.cuda, mem_get_info=lambda *_: (H100.total_memory - recorder.live, H100.total_memory))
    _replace(torch.cuda.nvtx, range_push=_do_nothing, range_pop=_do_nothing)
    _replace(torch.accelerator, is_available=lambda: False)


def _replace_streams(recorder: Recorder) -> None:
    class Marker:
        """A stream or an event. Only the host's waits for one matter here."""

        __init__ = record = wait = wait_event = wait_stream = _do_nothing

        def query(self) -> bool:
            return True

        def elapsed_time(self, other: "Marker") -> float:
            return 1.0

        def synchronize(self) -> None:
            recorder.wait("a stream's or event's synchronize")

    main = Marker()
    _replace(torch.cuda, Stream=Marker, Event=Marker, stream=nullcontext)
    _replace(torch.cuda, current_stream=lambda *_: main, default_stream=lambda *_: main)
    _replace(torch.cuda, synchronize=lambda *_, **__: recorder.wait("the device's synchronize"))


def _replace_tensor_methods(recorder: Recorder) -> None:
    data, swap_tensors = vars(torch._C.TensorBase)["data"], torch.utils.swap_tensors

    def set_data(tensor: Tensor, value: Tensor) -> None:
        if isinstance(tensor, FakeTensor) == isinstance(value, FakeTensor):
            data.__set__(tensor, value)
        else:
            _become(tensor, value)

    def swap(old: Tensor, new: Tensor) -> None:
        (_become if isinstance(new, FakeTensor) else swap_tensors)(old, new)

    _replace(Tensor, data=property(data.__get__, set_data), record_stream=_do_nothing)
    _replace(Tensor, pin_memory=lambda tensor, *_: recorder.pin(tensor.clone()))
    _replace(FakeTensor, tolist=lambda tensor: tensor.cpu().tolist())
    _replace(torch.utils, swap_tensors=swap)


def _become(old: Any, new: Any) -> None:
    """Move a tensor between the host and the device in place. Here that changes its class, which torch refuses."""
    is_parameter = isinstance(old, nn.Parameter)
    new = new.detach().requires_grad_(old.requires_grad)
    kind, attributes = type(new), dict(vars(new))
    new.__class__ = type(old)
    torch._C._swap_tensor_impl(old, new)
    old.__class__ = kind
    vars(old).update(attributes, _is_param=is_parameter)


def _record_triton(recorder: Recorder) -> None:
    def run(kernel: Any, *arguments: Any, **keywords: Any) -> None:
        values = dict(zip(kernel.arg_names, arguments, strict=False)) | keywords
        tensors = {name: value for name, value in values.items() if isinstance(value, Tensor)}
        overwritten = [tensors[name] for name in _OVERWRITTEN.get(kernel.__name__, tensors)]
        recorder.launch(kernel.__name__, list(tensors.values()), overwritten)

    _replace(JITFunction, run=run)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """torch asks the driver which kernel to take. Without cuDNN, it takes these."""
    aten = torch.ops.aten
    if attn_mask is None and query.dtype != torch.float32:
        return aten._scaled_dot_product_flash_attention(query, key, value, dropout_p, is_causal, scale=scale)[0]
    if attn_mask is not None:
        if attn_mask.dtype == torch.bool:
            attn_mask = torch.where(attn_mask, query.new_zeros(()), -torch.inf)
        attn_mask = attn_mask.expand(*query.shape[:3], key.shape[2])
    efficient = aten._scaled_dot_product_efficient_attention
    return efficient(query, key, value, attn_mask, True, dropout_p, is_causal, scale=scale)[0]


def _replace(owner: Any, **values: Any) -> None:
    for name, value in values.items():
        # So that a name that has gone is an error.
        getattr(owner, name)
        setattr(owner, name, value)


def _do_nothing(*_: Any, **__: Any) -> None:
    pass
