import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from ffncc.ir import Format
from ffncc.ir.numbers import NUMBERS, Integer
from ffncc.ir.rotation import rotate, size_for
from ffncc.passes.compensate import compensated

ROWS = arrays(np.float32, (3, 96), elements=st.floats(-(2.0**40), 2.0**40, width=32))


@settings(max_examples=60)
@given(ROWS)
def test_no_row_of_int8_can_overflow_a_16_bit_lane_or_saturate_a_pair(rows):
    x, w = (Format("int8").encode(rows, weights)[0].astype(int) for weights in (False, True))
    for integers in (x, w):
        assert np.square(integers).reshape(3, 3, 8, 2, 2).sum(axis=(2, 4)).max() <= 32767
    assert np.abs(w).max() <= 96 and 192 * np.abs(x).reshape(-1, 2).sum(axis=1).max() <= 32767


@settings(max_examples=60)
@given(ROWS)
def test_no_sum_of_int16_can_overflow_32_bits(rows):
    x, w = (Format("int16").encode(rows, weights)[0].astype(float) for weights in (False, True))
    assert np.linalg.norm(x, axis=1).max() * np.linalg.norm(w, axis=1).max() < 2**31


@pytest.mark.parametrize(
    ("kind", "error"), [("int16", 2e-4), ("int12", 6e-4), ("int8", 0.0115), ("int6", 0.034), ("int4", 0.115)]
)
def test_gaussian_weights_lose_what_their_bits_allow(kind, error):
    rows = np.random.default_rng(0).standard_normal((64, 1024), np.float32)
    assert 0.5 * error < np.std(Format(kind).round(rows, weights=True) - rows) < error


@pytest.mark.parametrize("number", NUMBERS.values(), ids=NUMBERS)
def test_packing_takes_the_numbers_bits_and_loses_nothing(number):
    values = Format(number.name).encode(np.random.default_rng(0).standard_normal((5, 64)), weights=True)[0]
    zero = number.offset if isinstance(number, Integer) and number.bits < 16 else 0
    packed = number.pack(values.reshape(-1, number.run), zero)
    assert packed.nbytes * 8 == values.size * number.bits
    np.testing.assert_array_equal(number.unpack(packed, zero).reshape(values.shape), values)


@pytest.mark.parametrize("width", [1, 100, 384, 1024])
def test_a_rotation_keeps_products_and_spreads_one_channel_evenly(width):
    (a, b), size = np.random.default_rng(0).standard_normal((2, 4, width)), size_for(width)
    np.testing.assert_allclose(rotate(a, size) @ rotate(b, size).T / size, a @ b.T, atol=1e-11)
    assert np.abs(rotate(np.eye(width)[-1:], size)[0, -size:]).tolist() == [1] * size


def test_compensated_rounding_helps_tokens_like_the_sample_and_hardly_hurts_others():
    rng, format = np.random.default_rng(0), Format("int4")
    weights, other = rng.standard_normal((2, 100, 256), np.float32)
    sample, alike = np.float32(rng.standard_normal((2, 200, 16)) @ rng.standard_normal((16, 256)))
    integers, steps = compensated(format, sample)(weights)
    errors = [integers * steps - weights, format.round(weights, weights=True) - weights]
    for tokens, most in ((alike, 0.5), (other, 1.15)):
        ours, plain = (np.linalg.norm(tokens @ error.T) for error in errors)
        assert ours < most * plain
