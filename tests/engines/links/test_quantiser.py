"""What holds for any values, shape and number of bits."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from engines.links.quantiser import Quantiser, pack, unpack

BITS = st.integers(1, 8)
ROUNDINGS = st.sampled_from(["nearest", "fitted", "stochastic"])
checked = settings(deadline=None, max_examples=60)


@st.composite
def matrices(draw):
    """Channels of very different sizes, from far below float16's range to far above it. Some are all zero."""
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**32)))
    sizes = draw(st.lists(st.sampled_from([0, 1e-30, 1e-9, 1e-3, 1, 1e6, 1e30]), min_size=1, max_size=9))
    return torch.randn(draw(st.integers(1, 40)), len(sizes), generator=generator) ** 3 * torch.tensor(sizes)


def rounded(quantiser, values):
    return quantiser.decode(quantiser.encode(values), *values.shape)


@checked
@given(BITS, st.lists(st.integers(0, 255), min_size=1, max_size=70))
def test_codes_are_packed_as_numpy_packs_their_bits(bits, numbers):
    codes = (np.array(numbers) % 2**bits).astype(np.uint8)
    expected = np.packbits(np.unpackbits(codes[:, None], axis=1, bitorder="little")[:, :bits], bitorder="little")
    packed = pack(torch.from_numpy(codes), bits)
    assert packed.tolist() == expected.tolist()
    assert unpack(packed, bits, len(codes)).tolist() == codes.tolist()


@checked
@given(BITS, ROUNDINGS, matrices())
def test_a_payload_has_its_bits_and_two_bytes_a_channel(bits, rounding, values):
    quantiser, expected = Quantiser(bits, rounding), math.ceil(values.numel() * bits / 8) + 2 * values.shape[1]
    assert quantiser.encode(values).nbytes == quantiser.size(*values.shape) == expected
    assert all(len(channel.unique()) <= 2**bits for channel in rounded(quantiser, values).T)


@checked
@given(BITS, st.sampled_from(["nearest", "stochastic"]), matrices())
def test_the_error_is_within_a_level_of_each_channels_own_size(bits, rounding, values):
    quantiser = Quantiser(bits, rounding)
    # A scale is rounded up to 8 significant bits.
    level = 2 * values.abs().amax(dim=0) / (quantiser.levels - 1) * 1.01
    assert ((rounded(quantiser, values) - values).abs() <= level * (0.5 if rounding == "nearest" else 1)).all()


@checked
@given(BITS, matrices())
def test_a_fitted_scale_is_never_worse_than_the_largest_value(bits, values):
    fitted, nearest = ((rounded(Quantiser(bits, kind), values) - values).double() for kind in ("fitted", "nearest"))
    assert (fitted.square().sum(dim=0) <= nearest.square().sum(dim=0) * 1.0001).all()


@pytest.mark.parametrize(("bits", "least"), [(1, 0.3634), (2, 0.1188), (3, 0.03744), (4, 0.01154)])
def test_a_fitted_scale_comes_close_to_the_best_uniform_quantiser_of_a_gaussian(bits, least):
    """The least mean squared errors are Max's (Quantizing for minimum distortion, 1960)."""
    values = torch.randn(400, 100, generator=torch.Generator().manual_seed(0))
    assert (rounded(Quantiser(bits, "fitted"), values) - values).square().mean() < 1.1 * least


@checked
@given(BITS, matrices())
def test_the_levels_are_symmetric(bits, values):
    quantiser = Quantiser(bits, "nearest")
    levels = rounded(quantiser, torch.linspace(-1, 1, 2000)[:, None] * values.abs().amax(dim=0)).sort(dim=0).values
    for channel in levels.T:
        assert channel.unique().tolist() == (-channel).unique().tolist()


@pytest.mark.parametrize("bits", [1, 2, 6])
@pytest.mark.parametrize("size", [1.0, 1e-12])
def test_gradients_are_right_on_average_however_small(bits, size):
    torch.manual_seed(0)
    column = torch.tensor([1.0, 0.3, -0.004, 0.0]) * size
    many = rounded(Quantiser(bits, "stochastic"), column[:, None].expand(-1, 200_000))
    spread = 2 / (Quantiser(bits, "stochastic").levels - 1)
    torch.testing.assert_close(many.mean(dim=1) / size, column / size, atol=0.005 * spread, rtol=0)
    assert bits == 1 or not many[3].any()


@checked
@given(BITS, ROUNDINGS, matrices(), st.sampled_from([math.nan, math.inf, -math.inf]))
def test_a_value_that_is_not_finite_is_not_hidden(bits, rounding, values, bad):
    values[-1, 0] = bad
    decoded = rounded(Quantiser(bits, rounding), values)
    assert not decoded[:, 0].isfinite().any()
    assert decoded[:, 1:].isfinite().all()
