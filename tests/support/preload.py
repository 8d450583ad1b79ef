"""What the server that forks test ranks imports once."""

import gc
import importlib
import os

# Its ranks run on the CPU, and a process that has touched CUDA cannot be forked.
os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")

for name in (
    "bitsandbytes",
    "pytest",
    "scipy.stats",
    "sklearn.metrics",
    "deepspeed",
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "engines.api",
    "engines.backends.pipeline.backend",
    "engines.backends.tensor_parallel.backend",
    "engines.backends.zero.backend",
    "engines.models.adapters.source",
    "engines.models.pretrained",
    "engines.split.cloud",
    "engines.split.strategy",
    "finetune.jobs.classify.setup",
    "finetune.inputs.clm.examples",
    "finetune.jobs.split.setup",
    "timm.data",
    "timm.scheduler",
    "transformers.models.llama.modeling_llama",
    "transformers.models.gpt2.modeling_gpt2",
    "transformers.models.bert.modeling_bert",
    "transformers.models.auto.tokenization_auto",
    "peft",
):
    importlib.import_module(name)

# Otherwise each rank would spend most of its short life on these: building this table, and collecting garbage among
# the libraries' objects, which also copies every page that it shares with this process.
importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")
gc.freeze()
