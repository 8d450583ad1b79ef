"""The two ends of a link under delta compression."""

import math
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from engines import Settings, UsageError
from engines.links.activation_buffer import ActivationBuffer
from engines.links.codecs import MicroBatchInfo
from engines.links.link import codecs_for

CPU, CHANNELS = torch.device("cpu"), 5
LENGTHS = {0: 3, 2: 1, 4: 17, 6: 8, 8: 2}


def ends(**flags):
    flags = Settings(activation_compression="delta", **flags)
    return [codecs_for(flags, CHANNELS, torch.float32, LENGTHS)[0] for _ in range(2)]


def cross(sender, receiver, values, examples, epoch):
    load = MicroBatchInfo([LENGTHS[example] for example in examples], examples, epoch)
    expected = receiver.size(load)
    payload = sender.encode(values, load)
    assert payload.nbytes == expected
    return receiver.decode(payload, load, CPU), payload.nbytes


def remembered(end):
    return {example: end.buffer.read(example).tolist() for example in LENGTHS if example in end.buffer}


VISITS = st.tuples(
    st.lists(st.sampled_from(list(LENGTHS)), min_size=1, unique=True),
    st.sampled_from([None, 0, 1, 2]),
    st.sampled_from([1.0, 1.0, 1e-6, 1e6, math.inf]),
)


@settings(deadline=None, max_examples=60)
@given(st.integers(1, 8), st.sampled_from([2, 4, 8, 16]), st.integers(0, 2), st.lists(VISITS, min_size=1, max_size=12))
def test_both_ends_remember_the_same_bits_through_any_visits(bits, memory_bits, warmup, visits):
    sender, receiver = ends(forward_bits=bits, compression_memory_bits=memory_bits, compression_warmup_epochs=warmup)
    seen = set()
    for examples, epoch, size in visits:
        before, values = remembered(sender), torch.randn(sum(map(LENGTHS.get, examples)), CHANNELS) * size
        received, _ = cross(sender, receiver, values, examples, epoch)
        assert remembered(sender) == remembered(receiver)
        if epoch is None or size == math.inf:
            assert remembered(sender) == before
        assert received.isfinite().all() == (size != math.inf)
        rows = zip(
            examples, *(each.split(list(map(LENGTHS.get, examples))) for each in (values, received)), strict=True
        )
        for example, sent, got in rows:
            if epoch is None or epoch < warmup or example not in seen:
                assert torch.equal(got, sent)
        seen |= set(examples) if epoch is not None and size != math.inf else set()
        assert set(remembered(sender)) == seen


def test_the_error_shrinks_with_the_change_and_does_not_add_up():
    torch.manual_seed(0)
    sender, receiver = ends(forward_bits=2)
    values, errors = torch.randn(17, CHANNELS), []
    for epoch in range(60):
        values = values + 0.05 * torch.randn_like(values)
        received, size = cross(sender, receiver, values, [4], epoch)
        errors.append((received - values).norm() / values.norm())
    assert size == math.ceil(17 * CHANNELS * 2 / 8) + 2 * CHANNELS
    # Two bits of the values themselves would leave an error of a third.
    assert max(errors) < 0.03


def test_the_activation_buffer_has_two_bytes_for_each_real_value_and_leaves_no_file(tmp_path):
    memory = ActivationBuffer(LENGTHS, CHANNELS, 16, tmp_path)
    assert memory.size == 2 * sum(LENGTHS.values()) * CHANNELS
    assert ActivationBuffer({0: 1000}, 64, 4, tmp_path).size == 1000 * 64 // 2 + 2 * 64
    assert not any(tmp_path.iterdir())


def test_an_activation_buffer_that_the_disk_cannot_hold_is_refused_with_its_size(tmp_path):
    tokens = shutil.disk_usage(tmp_path).total
    with pytest.raises(UsageError, match=f"needs {tokens * 2 * 768 / 1e9:,.3f} GB.*--compression_memory_dir"):
        ActivationBuffer({0: tokens}, 768, 16, tmp_path)
    with pytest.raises(UsageError, match="No such file or directory"):
        ActivationBuffer(LENGTHS, CHANNELS, 16, tmp_path / "absent")


def test_an_example_that_changes_its_length_is_refused():
    sender, _ = ends()
    with pytest.raises(UsageError, match="example 0 had 3 tokens and now has 4"):
        sender.encode(torch.zeros(4, CHANNELS), MicroBatchInfo([4], [0], 0))
