"""Seeds derived from where the random numbers are needed, so that no generator's state ever has to be saved."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive(*key: int | str) -> int:
    """Return a 63-bit seed for a key such as (seed, "dropout", step, rank, micro-batch)."""
    digest = hashlib.blake2b("/".join(map(str, key)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def seed_host(*key: int | str) -> None:
    """Seed the generators that a dataset or a collator may draw from."""
    seed = derive(*key)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def seed_all(device: torch.device, *key: int | str) -> None:
    """Seed the host's generators and the device's."""
    seed_host(*key)
    if device.type == "cuda":
        torch.cuda.manual_seed(derive(*key))


@contextmanager
def keeping_generators(device: torch.device) -> Iterator[None]:
    """Restore the caller's random number generators on leaving the block."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
