import functools
import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto

import ffncc
from ffncc.runtime.targets import TARGETS
from tests.onnxruntime.models import WIDTH, Builder, assert_same, plain

LOWEST = float(np.finfo(np.float32).min)
# One of each width of vector.
WIDTHS = list({target.lanes: name for name, target in TARGETS.items() if target.runs_here}.values())


def accelerated(b, *outputs, sizes=None, **options):
    model = b.model(*outputs, b.dense(b.input("x", 1, WIDTH)))
    sample = {port.name: np.ones((sizes or {}).get(port.name, (2, 2, 2, 2))) for port in b.inputs}
    return ffncc.accelerate(model, sample=sample | {"x": X}, threads=2, **options), plain(model)


X = np.ones((1, WIDTH), np.float32)


@functools.cache
def any_sizes(target):
    """Attention on heads that lie within tokens, and on operands in the formula's own order."""
    b = Builder()
    q, k, v, bias, mask = (b.input(name, *[None] * 4) for name in ("q", "k", "v", "bias", "mask"))
    heads = [b("Transpose", x, perm=[0, 2, 3, 1] if x == k else [0, 2, 1, 3]) for x in (q, k, v)]
    weights = b("Softmax", b("Add", mask, b("Add", b("MatMul", b("Mul", heads[0], 0.5), heads[1]), bias)))
    weights = b("Where", b("IsNaN", weights), 0.0, weights)
    first = b("Transpose", b("MatMul", weights, heads[2]), perm=[0, 2, 1, 3])
    q, k, v = (b.input(name, *[None] * 4) for name in ("plain_q", "plain_k", "plain_v"))
    second = b("MatMul", b("Softmax", b("Add", b("Div", b("MatMul", q, k), 2.0), mask)), v)
    session, _ = accelerated(b, first, second, target=target)
    assert session.ffncc_report.attention == 2
    return session


def attention(q, k, v, *masks, zeroes_nan):
    """In float64, but a mask swamps a score as it does in float32."""
    scores = q.astype(np.float64) @ k / 2
    for mask in masks:
        scores = np.where(mask < -1e30, mask, scores + mask)
    with np.errstate(invalid="ignore"):
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    weights /= weights.sum(axis=-1, keepdims=True)
    return (np.nan_to_num(weights) if zeroes_nan else weights) @ v


@pytest.mark.parametrize("target", WIDTHS)
@settings(max_examples=120)
@given(data=st.data())
def test_attention_is_right_for_any_sizes_masks_and_broadcasting(target, data):
    lengths = st.sampled_from([1, 2, 5, 8, 16, 23, 33, 64, 100, 201])
    batch, heads, queries, keys = (
        *(data.draw(st.integers(1, 3)) for _ in "bh"),
        data.draw(lengths),
        data.draw(lengths),
    )
    depth, width = (data.draw(st.sampled_from([1, 4, 7, 32, 36])) for _ in "dw")
    rng = np.random.default_rng(data.draw(st.integers(0, 9)))

    def draw(shared, *own):
        return rng.standard_normal(
            [*(data.draw(st.sampled_from([size, 1])) for size in shared), *own], np.float32
        )

    q, k, v = (draw((batch, heads), *own) for own in ((queries, depth), (depth, keys), (keys, width)))
    bias, mask = (draw((batch, heads, queries, keys)) for _ in "bm")
    mask = np.where(mask > 0.5, np.float32(data.draw(st.sampled_from([-np.inf, LOWEST, -20]))), 0)
    feeds = {"q": q.swapaxes(1, 2), "k": k.transpose(0, 3, 1, 2), "v": v.swapaxes(1, 2), "x": X}
    feeds |= {"plain_q": q, "plain_k": k, "plain_v": v, "bias": bias, "mask": mask}
    first, second, _ = any_sizes(target).run(None, feeds)
    expected = attention(q, k, v, bias, mask, zeroes_nan=True).swapaxes(1, 2)
    np.testing.assert_allclose(first, expected.astype(np.float32), rtol=0, atol=1e-5, strict=True)
    expected = attention(q, k, v, mask, zeroes_nan=False)
    np.testing.assert_allclose(second, expected.astype(np.float32), rtol=0, atol=1e-5, strict=True)


def test_sizes_that_do_not_fit_are_an_error_and_a_nan_spreads():
    session = any_sizes(WIDTHS[0])
    feeds = {port.name: np.ones((2, 2, 2, 2), np.float32) for port in session.get_inputs()} | {"x": X}
    for name in ("q", "k", "v", "mask"):
        with pytest.raises(Exception, match="do not broadcast"):
            session.run(None, feeds | {name: np.ones((2, 3, 2, 3), np.float32)})
    feeds["plain_k"][0, 0, 0, 0] = np.nan
    assert np.isnan(session.run(None, feeds)[1]).all(axis=(2, 3)).tolist() == [[True, False], [False, False]]


def scores(b):
    return b("MatMul", "q", "k")


def filled(b, x, fill):
    return b("Where", b("Greater", "mask", 0.0), x, fill)


@pytest.mark.parametrize(
    ("fused", "weights"),
    [
        (True, lambda b: b("Softmax", b("Add", filled(b, scores(b), LOWEST), "mask"))),
        (True, lambda b: b("Softmax", b("Where", b("Greater", "mask", 0.0), -np.inf, scores(b)), axis=2)),
        (True, lambda b: b("Softmax", filled(b, scores(b), -10.0))),
        (True, lambda b: b("Softmax", filled(b, b("Add", scores(b), filled(b, 0.0, LOWEST)), LOWEST))),
        (False, lambda b: b("Softmax", filled(b, scores(b), "mask"))),
        (False, lambda b: b("Softmax", b("Mul", filled(b, scores(b), -10.0), 2.0))),
        (False, lambda b: b("Softmax", scores(b), axis=1)),
        (False, lambda b: b("Softmax", b("Mul", b("Add", scores(b), "mask"), 2.0))),
        (False, lambda b: b("Softmax", b("Div", 2.0, scores(b)))),
        (False, lambda b: b("Softmax", b("Tanh", scores(b)))),
        (False, lambda b: b("Mul", b("Softmax", scores(b)), "mask")),
    ],
)
def test_only_what_is_exactly_attention_is_fused(fused, weights):
    b = Builder()
    names = [b.input(name, "heads", 4, 4, kind=TensorProto.FLOAT) for name in ("q", "k", "v", "mask")]
    session, original = accelerated(b, b("MatMul", weights(b), "v"), sizes=dict.fromkeys(names, (1, 4, 4)))
    assert session.ffncc_report.attention == fused
    assert_same(
        session, original, {n: b.rng.standard_normal((20, 4, 4), np.float32) for n in names} | {"x": X}
    )


MASKINGS = {
    "add": lambda b, x, place, fill: b("Add", x, b("Where", f"mask{place}", 0.5, fill)),
    "keep": lambda b, x, place, fill: b("Where", f"mask{place}", x, fill),
    "fill": lambda b, x, place, fill: b("Where", f"mask{place}", fill, x),
}
FILLS = [-np.inf, LOWEST, -1e4, -2.0, 0.0]


@pytest.mark.parametrize("target", WIDTHS)
def test_masks_hide_what_they_hide_in_the_original(target):
    """Every order of up to three masks, on keys, values and whole rows that are NaN, infinite or huge."""
    b, outputs = Builder(), []
    q, k, v = (b.input(name, *[None] * 4) for name in "qkv")
    masks = [b.input(f"mask{place}", *[None] * 4, kind=TensorProto.BOOL) for place in range(3)]
    for kinds in (kinds for count in (1, 2, 3) for kinds in itertools.product(MASKINGS, repeat=count)):
        for first_fill, zeroes_nan in itertools.product(FILLS if len(kinds) == 1 else [-np.inf], (0, 1)):
            x = b("Mul", b("MatMul", q, k), 0.5)
            for place, kind in enumerate(kinds):
                x = MASKINGS[kind](b, x, place, b.rng.choice(FILLS) if place else first_fill)
            weights = b("Softmax", x)
            outputs.append(
                b("MatMul", b("Where", b("IsNaN", weights), 0.0, weights) if zeroes_nan else weights, v)
            )
    session, original = accelerated(
        b, *outputs, target=target, sizes={"q": (0, 2, 2, 2)} | dict.fromkeys([k, v, *masks], (1, 2, 2, 2))
    )
    assert session.ffncc_report.attention == len(outputs)
    for keys, spoiled, number in itertools.product([3, 37], "qkv", [np.nan, np.inf, -np.inf, 1e37]):
        shapes = {"q": (4, 2, 5, 1), "k": (4, 2, 1, keys), "v": (4, 2, keys, 3)}
        feeds = {name: b.rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
        feeds[spoiled][b.rng.random(shapes[spoiled]) < 1 / feeds[spoiled][0].size] = number
        for name, shape in zip(masks, [(4, 1, 1, keys), (1, 2, 5, keys), (4, 1, 5, 1)], strict=True):
            feeds[name] = (
                b.rng.random(shape) < np.array([0, 0.3, 0.7, 1])[-shape[0] :, None, None, None] * 0.99
            )
        for y, expected in zip(
            *(each.run(outputs, feeds | {"x": X}) for each in (session, original)), strict=True
        ):
            # A score near -1e4 keeps only three decimals.
            np.testing.assert_allclose(y, expected, rtol=3e-3, atol=3e-3, strict=True)


def test_weights_that_are_an_output_stay_the_hosts():
    b = Builder()
    weights = b("Softmax", b("MatMul", *(b.input(name, *[None] * 4) for name in "qk")))
    assert accelerated(b, b("MatMul", weights, "q"), weights)[0].ffncc_report.attention == 0
