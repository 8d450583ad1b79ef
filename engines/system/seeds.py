"""Random numbers as pure functions of where they are needed, so that no generator's state is ever saved."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive(*place: int | str) -> int:
    """A 63-bit seed for a place such as (seed, "dropout", step, rank, micro-batch)."""
    digest = hashlib.blake2b("/".join(map(str, place)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def seed_host(*place: int | str) -> None:
    """Seed the generators that a dataset or a collator may draw from."""
    seed = derive(*place)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def seed_all(device: torch.device, *place: int | str) -> None:
    seed_host(*place)
    if device.type == "cuda":
        torch.cuda.manual_seed(derive(*place))


@contextmanager
def keeping_generators(device: torch.device) -> Iterator[None]:
    """Leave the caller's random generators as they were."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
