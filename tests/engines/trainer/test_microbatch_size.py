"""The micro-batch size that a GPU's memory allows."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from engines.trainer import microbatch_size
from engines.trainer.microbatch_size import MemoryReading, affordable_tokens

GB = 10**9


@given(st.integers(0, 80 * GB), st.integers(0, 40 * GB), st.integers(0, 200 * GB), st.integers(1, 20_000))
def test_the_size_is_the_largest_doubling_that_leaves_a_fifth_free(resting, transient, available, largest):
    tokens = affordable_tokens(MemoryReading(resting, resting + transient, available), largest, 4096)
    needs = {size: resting + transient * size / largest for size in (8192, 16_384)}
    surely, perhaps = ([size for size in needs if needs[size] <= 0.8 * available + slack] for slack in (-1, 1))
    assert tokens in (max(surely, default=4096), max(perhaps, default=4096))


@pytest.mark.parametrize(("fraction", "available"), [(1.0, 70), (0.5, 40)])
def test_available_memory_counts_the_cache_and_not_other_programs(fraction, available, monkeypatch):
    """Of 80 GB, another program holds 10; this one holds 20, and has 15 more in torch's cache."""
    cached = [15 * GB]
    monkeypatch.setattr(torch.cuda, "empty_cache", cached.clear)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (50 * GB - sum(cached), 80 * GB))
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 20 * GB)
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _: fraction)
    assert microbatch_size.Gpu(torch.device("cuda", 0)).read_memory(30 * GB) == (20 * GB, 30 * GB, available * GB)
