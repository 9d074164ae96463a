import numpy as np
import pytest

from ffncc.ir import Format
from ffncc.passes.compensate import compensated

INT8 = Format("int8")


def lopsided_tokens(rng, count, width):
    """Most of their energy lies in a few directions."""
    basis = np.random.default_rng(7).standard_normal((width, width)) / np.arange(1, width + 1)[:, None]
    return (rng.standard_normal((count, width)) @ basis).astype(np.float32)


def test_8_bit_products_with_other_tokens_of_that_kind_err_less():
    rng = np.random.default_rng(0)
    rows, others = rng.standard_normal((64, 128), np.float32), lopsided_tokens(rng, 200, 128)
    fitted = np.multiply(*compensated(INT8, lopsided_tokens(rng, 500, 128))(rows))
    ours, nearest = (np.linalg.norm(others @ (w - rows).T) for w in (fitted, INT8.round(rows, weights=True)))
    assert ours < nearest / 2


@pytest.mark.parametrize("seed", range(3))
def test_no_lane_of_8_bit_weights_grows_past_what_a_16_bit_sum_can_take(seed):
    rng = np.random.default_rng(seed)
    rows = rng.choice(np.float32([-1, 1]), (2000, 128))  # Every lane starts at the limit.
    integers, _ = compensated(INT8, lopsided_tokens(rng, 8, 128))(
        rows * rng.uniform(0.99, 1, rows.shape).astype("f4")
    )
    lanes = integers.astype(int).reshape(len(rows), -1, 8, 2, 2)  # spans of even and odd pairs
    assert np.square(lanes).sum(axis=(2, 4)).max() <= 181**2
