"""What the `gpu` tests share. In a rehearsal (see ranks.py), their device is the CPU."""

import logging
import sys
import traceback
from contextlib import contextmanager
from logging.handlers import BufferingHandler

import torch

from engines.config import precision as precisions
from tests.support import tiny
from tests.support.ranks import IS_REHEARSAL, on_ranks, run_command

TIMEOUT = 150


def on_gpus(size, function, *arguments, env=None):
    """What rank 0 gives."""
    return on_ranks(size, function, *arguments, gpu=True, timeout=TIMEOUT, env=env)[0]


def job_on_a_gpu(*words):
    statuses, output = run_command(1, *words, gpu=True, timeout=TIMEOUT)
    assert statuses == [0], output[-500:]
    return output


def device():
    return torch.device("cpu" if IS_REHEARSAL else "cuda")


def allow_fp16():
    """Call this on a rank. A CPU with no fp16 instructions computes the same, slowly, but two checks refuse it."""
    if IS_REHEARSAL:
        from deepspeed.accelerator import get_accelerator

        precisions.has_fp16 = lambda device: True
        get_accelerator().is_fp16_supported = lambda: True


def in_precision(precision):
    return {"bf16": precision == "bf16", "fp16": precision == "fp16"}


class KeptLog(BufferingHandler):
    def emit(self, record):
        super().emit(record)
        # A failed trial logs only its error's first line.
        if sys.exception() is not None:
            traceback.print_exc()


@contextmanager
def logged():
    """Gives a function that gives all that the engines have logged."""
    logger, handler = logging.getLogger("engines"), KeptLog(10**6)
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    yield lambda: "\n".join(record.getMessage() for record in handler.buffer)
    logger.removeHandler(handler)


def wider_qwen():
    """With heads of a real model's size, so that the real kernels run."""
    return tiny.causal_lm("qwen2", hidden_size=128, num_attention_heads=2, num_key_value_heads=1)


def failed_trials(log):
    return [line for line in log.splitlines() if line.startswith("Not using")]
