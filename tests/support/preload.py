"""What the server that forks test ranks imports once. Whatever is missing here, every rank imports again."""

import gc
import importlib
import os
from pathlib import Path

# Its ranks run on the CPU, and a process that has touched CUDA cannot be forked.
os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")

_ROOT = Path(__file__).parents[2]
_LIBRARIES = (
    "bitsandbytes",
    "deepspeed",
    "deepspeed.comm.mori",
    "deepspeed.module_inject.auto_ep_layer",
    "deepspeed.module_inject.auto_ep_presets.registry",
    "deepspeed.moe.ep_experts",
    "deepspeed.ops.triton_ops.group_gemm_triton",
    "deepspeed.runtime.quantization.quantizer",
    "deepspeed.runtime.superoffload.superoffload_stage3",
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "peft",
    "pytest",
    "scipy.stats",
    "sklearn.metrics",
    "timm.data",
    "timm.scheduler",
    "transformers.models.auto.tokenization_auto",
)
_FAMILIES = ("bert", "deberta_v2", "distilbert", "gemma2", "gpt2", "gpt_neox", "llama", "mixtral", "qwen3", "roberta")
# No rank on a CPU uses Liger, which is slow to import.
_LEFT_OUT = ("__init__", "liger_adapter", "preload")


def _own_modules():
    for package in ("engines", "finetune", "tests/support"):
        for path in sorted((_ROOT / package).rglob("*.py")):
            if path.stem not in _LEFT_OUT:
                yield ".".join(path.relative_to(_ROOT).with_suffix("").parts)


for name in (*_LIBRARIES, *(f"transformers.models.{each}.modeling_{each}" for each in _FAMILIES), *_own_modules()):
    importlib.import_module(name)

# Otherwise each rank would spend most of its short life on these: building this table, compiling the report's
# template, and collecting garbage among the libraries' objects, which also copies every page that it shares with
# this process.
importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")
importlib.import_module("engines.reporting.report.page").template()
gc.freeze()
