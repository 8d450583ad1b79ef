"""A script that imports the libraries one by one, and prints a line of JSON for each."""

import importlib
import json
from collections.abc import Callable
from typing import Any

MARK = "loaded: "


def _torch() -> dict[str, Any]:
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    gpus = [torch.cuda.get_device_properties(index) for index in range(count)]
    try:
        sums = [torch.ones(2, device=f"cuda:{index}").sum().item() for index in range(count)]
        error = None if sums == [2] * count else "a sum came out wrong"
    except RuntimeError as failure:
        error = str(failure).partition("\n")[0]
    return {
        "version": torch.__version__,
        "cuda": torch.version.cuda,
        "gpus": [f"{gpu.name} ({gpu.total_memory / 1e9:.0f} GB)" for gpu in gpus],
        "kernel_error": error,
    }


def _bitsandbytes() -> dict[str, Any]:
    import torch
    from bitsandbytes import functional

    matrix = torch.linspace(-1, 1, 4096, device="cuda" if torch.cuda.is_available() else "cpu").view(64, 64)
    restored = functional.dequantize_4bit(*functional.quantize_4bit(matrix, quant_type="nf4"))
    torch.testing.assert_close(restored, matrix, atol=0.2, rtol=0)
    return {}


def _module(name: str, attribute: str = "__name__") -> Callable[[], dict[str, Any]]:
    return lambda: {"has": bool(getattr(importlib.import_module(name), attribute))}


TRIALS = {
    "torch": _torch,
    "torchvision": _module("torchvision"),
    # It imports its submodules lazily.
    "transformers": _module("transformers", "PreTrainedModel"),
    **{name: _module(name) for name in ("accelerate", "deepspeed", "datasets", "peft", "timm")},
    "bitsandbytes": _bitsandbytes,
}


def main() -> None:
    for name, trial in TRIALS.items():
        try:
            report = trial()
        except Exception as error:  # noqa: BLE001 - a broken library may raise anything
            report = {"error": f"{type(error).__name__}: {' '.join(str(error).split()):.300}"}
        print(f"\n{MARK}{json.dumps([name, report])}", flush=True)


if __name__ == "__main__":
    main()
