"""Times a CPU's matrix multiplications and attention, whoever calls them. What is left of a step is its overhead.

Where the processor has no bf16 instructions, torch multiplies bf16 matrices 4 to 40 times slower than fp32 ones. The
stopwatch then has them computed in fp32 and rounded, for every variant alike, and only the overhead is compared.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

_FLASH = "_scaled_dot_product_flash_attention_for_cpu"
_KINDS = {
    **dict.fromkeys(("mm", "mm.out", "addmm", "addmm.out", "addmm_"), "matmul"),
    **dict.fromkeys(("bmm", "baddbmm", _FLASH, f"{_FLASH}_backward"), "attention"),
}


class Call(NamedTuple):
    kind: str
    start: float
    seconds: float


class Stopwatch:
    def __init__(self, *, widens: bool) -> None:
        self._widens = widens
        self._calls: list[Call] = []
        self._is_in_a_call = False

    @contextmanager
    def running(self) -> Iterator[None]:
        kernels = {name: torch.library.get_kernel(f"aten::{name}", "CPU") for name in _KINDS}
        library = torch.library.Library("aten", "IMPL")
        for name, kernel in kernels.items():
            library.impl(name, self._timed(name, kernel), "CPU", with_keyset=True)
        yield
        # torch puts its own kernels back when the library is dropped.
        del library

    def seconds(self, kind: str, start: float, end: float) -> float:
        return sum(call.seconds for call in self._calls if call.kind == kind and start <= call.start < end)

    def _timed(self, name: str, kernel: Any) -> Callable[..., Any]:
        def timed(keys: Any, *arguments: Any, **keywords: Any) -> Any:
            if self._is_in_a_call:
                return kernel.call_boxed(keys, *arguments, **keywords)
            start, self._is_in_a_call = time.time(), True
            try:
                if self._widens and arguments[0].dtype == torch.bfloat16:
                    return _in_fp32(name, lambda *a, **k: kernel.call_boxed(keys, *a, **k), arguments, keywords)
                return kernel.call_boxed(keys, *arguments, **keywords)
            finally:
                self._is_in_a_call = False
                self._calls.append(Call(_KINDS[name], start, time.time() - start))

        return timed


def _in_fp32(name: str, kernel: Callable[..., Any], arguments: Any, keywords: dict[str, Any]) -> Any:
    def widened(value: Any) -> Any:
        return value.float() if isinstance(value, Tensor) else value

    result = kernel(*map(widened, arguments), **{key: widened(value) for key, value in keywords.items()})
    if name.endswith((".out", "_")):
        return keywords.get("out", arguments[0]).copy_(result)
    if name == _FLASH:
        # Its second result, the log of each row's sum, is in fp32 for any input.
        return result[0].bfloat16(), result[1]
    return result.bfloat16() if isinstance(result, Tensor) else tuple(tensor.bfloat16() for tensor in result)
