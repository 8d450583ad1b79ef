"""What to change when memory runs out."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from engines.config.run_config import RunConfig
from engines.system import memory

logger = logging.getLogger(__name__)

_MESSAGES = ("out of memory", "can't allocate memory", "Cannot allocate memory", "ALLOC_FAILED", "std::bad_alloc")
_HOST = torch.device("cpu")
_LOW_FRACTION, _LOW_BYTES = 0.1, 2e9
_WATCH_SECONDS = 0.2


def is_cause_of(error: BaseException) -> bool:
    is_named = isinstance(error, RuntimeError | OSError) and any(message in str(error) for message in _MESSAGES)
    return is_named or isinstance(error, MemoryError | torch.OutOfMemoryError)


@contextmanager
def explained(run_config: RunConfig, *, trains: bool = True) -> Iterator[None]:
    """Add advice to an out-of-memory error as a note. The error keeps its class, which a caller may catch."""
    done = threading.Event()
    watcher = threading.Thread(target=_watch_host_memory, args=(run_config, trains, done), daemon=True)
    watcher.start()
    try:
        yield
    except Exception as error:
        if is_cause_of(error):
            error.add_note(advice(run_config, trains=trains))
        raise
    finally:
        done.set()
        watcher.join()


def advice(run_config: RunConfig, *, trains: bool) -> str:
    """The changes that would need less memory, cheapest first, without those that the run has made already."""
    settings, has_gpu, stage = run_config.settings, run_config.world.device.type == "cuda", run_config.zero_stage
    smaller = _smaller_micro_batches(
        run_config, "per_device_train_batch_size" if trains else "per_device_eval_batch_size"
    )
    if not trains:
        return f"To need less memory, pass {smaller}."
    is_data_parallel = run_config.mesh.dp_sp_size == run_config.world.size
    offloads = run_config.deepspeed.offloads if run_config.deepspeed else []
    configs = {
        "zero2": stage < 2 and run_config.mesh.dp_sp_size > 1 and run_config.mesh.pp_size == 1,
        "zero3": stage < 3 and run_config.mesh.dp_sp_size > 1 and is_data_parallel,
        # In bf16 it would keep the rank's share of the gradient on the GPU, in fp32, beside all the weights.
        "zero2_offload": has_gpu
        and stage < 3
        and is_data_parallel
        and not offloads
        and run_config.dtype != torch.bfloat16,
        "zero3_offload": has_gpu and is_data_parallel and len(offloads) < 2,
    }
    changes = [smaller]
    if not settings.gradient_checkpointing:
        changes.append("--gradient_checkpointing, which also tiles the MLPs of long examples")
    if has_gpu and not settings.offload_activations:
        changes.append("--offload_activations, for long examples, if the host has the memory")
    changes += [f"--deepspeed {name}" for name, helps in configs.items() if helps]
    if is_data_parallel and run_config.mesh.dp_size > 1:
        changes.append(f"--sequence_parallel_size {run_config.world.size}, for long examples in clm and dpo")
    if has_gpu:
        changes.append("more devices, with ZeRO")
    return "\n".join(
        [
            "These need less memory and keep the result, so a checkpoint resumes with them:",
            *(f"  {change}" for change in changes),
            *(_for_the_host(run_config) if has_gpu else ()),
            "These need less and change it: a lower --max_length; --use_peft, and with that --load_in_4bit.",
            "`finetune plan`, given this run's flags, shows what fits.",
        ]
    )


def _for_the_host(run_config: RunConfig) -> Iterator[str]:
    """CUDA reports a failure to pin host memory as it does a full GPU."""
    if run_config.settings.offload_activations:
        yield "If it is the host's memory that is full, leave out --offload_activations, or use fewer ranks a machine."


def _smaller_micro_batches(run_config: RunConfig, examples_flag: str) -> str:
    settings = run_config.settings
    texts = run_config.limits(packed=True, has_tokens=True, examples=getattr(settings, examples_flag))
    tokens = settings.max_tokens_per_microbatch or (None if texts.examples else texts.tokens)
    by_tokens = f"--max_tokens_per_microbatch {max((tokens or 1024) // 2, 1)}"
    batch = "--global_batch_size with " if examples_flag == "per_device_train_batch_size" else ""
    smaller = f"{by_tokens} (for images: {batch}a lower --{examples_flag})"
    if batch and tokens and settings.max_tokens_per_microbatch is None and run_config.world.device.type == "cuda":
        smaller += f"; if the run raised that limit, {tokens} goes back to the size that it started with"
    return smaller


def _watch_host_memory(run_config: RunConfig, trains: bool, done: threading.Event) -> None:
    """Linux kills a process that fills the host's memory, with no error to catch. So the advice must come before."""
    while not done.wait(_WATCH_SECONDS):
        host = memory.memory_info(_HOST)
        if host.free < min(_LOW_FRACTION * host.total, _LOW_BYTES):
            logger.warning(
                "Only %.1f of this machine's %.1f GB of memory are left. If the run is killed now, that is why.\n%s",
                *(host.free / 1e9, host.total / 1e9, advice(run_config, trains=trains)),
            )
            return
