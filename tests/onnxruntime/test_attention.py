import functools
import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto

import ffncc
from ffncc.hosts.attention import AttentionKernel
from ffncc.onnxruntime import write_accelerated
from ffncc.onnxruntime.attention import attention_kernels
from ffncc.onnxruntime.planning import Planner
from ffncc.runtime.targets import TARGETS
from tests.onnxruntime.models import WIDTH, Builder, assert_same, encoder, opened, plain, text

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


def test_no_keys_give_zeros_and_no_channels_give_even_weights():
    session = any_sizes(WIDTHS[0])
    feeds = {port.name: np.ones((1, 1, 1, 1), np.float32) for port in session.get_inputs()} | {"x": X}
    for depth, keys, expected in [(2, 0, 0), (0, 3, 1)]:
        q, k = np.ones((1, 1, 2, depth), np.float32), np.ones((1, 1, depth, keys), np.float32)
        v = np.arange(keys, dtype=np.float32).reshape(1, 1, keys, 1)
        y = session.run(None, feeds | {"plain_q": q, "plain_k": k, "plain_v": v})[1]
        assert y.tolist() == [[[[expected]] * 2]]


def masked_heads(depth):
    b = Builder()
    q, k, v = (b("Transpose", b.input(name, None, None, 2, depth), perm=[0, 2, 1, 3]) for name in "qkv")
    x = b("Mul", b("MatMul", q, b("Transpose", k, perm=[0, 1, 3, 2])), depth**-0.5)
    weights = b("Softmax", b("Where", b.input("keep", None, 1, 1, None, kind=TensorProto.BOOL), x, -np.inf))
    weights = b("Where", b("IsNaN", weights), 0.0, weights)
    model = b.model(b("MatMul", weights, v), b.dense(b.input("x", 1, WIDTH)))
    feeds = {name: b.rng.standard_normal((2, 300, 2, depth), np.float32) for name in "qkv"}
    feeds |= {"keep": b.rng.random((2, 1, 1, 300)) < 0.7, "x": X}
    feeds["k"][~feeds["keep"][:, 0, 0]] = np.nan
    return model, feeds


@pytest.mark.skipif(not TARGETS["avx2"].runs_here, reason="needs AVX2")
@pytest.mark.parametrize(
    ("precision", "least", "most"), [("float32", 0, 1e-5), ("bfloat16", 1e-4, 0.01), ("int8", 1e-3, 0.04)]
)
def test_each_precision_hides_what_the_original_hides_and_no_more(precision, least, most, monkeypatch):
    def narrowed(nodes):
        kernels = attention_kernels(nodes)
        assert list(kernels.values()) == [AttentionKernel(24, 24, "float32")]
        return dict.fromkeys(kernels, AttentionKernel(24, 24, precision))

    monkeypatch.setattr("ffncc.onnxruntime.rewrite.attention_kernels", narrowed)
    monkeypatch.setattr(Planner, "checked", lambda _, plan, session: plan)
    model, feeds = masked_heads(24)
    session = ffncc.accelerate(model, sample=feeds, target="avx2", threads=2)
    y, expected = (each.run(None, feeds)[0] for each in (session, plain(model)))
    assert least <= np.linalg.norm(y - expected) / np.linalg.norm(expected) < most
    feeds["keep"][0], feeds["v"][1, 7, 1, 3] = False, np.nan
    y = session.run(None, feeds)[0]
    assert not y[0].any() and np.isnan(y[1, 1, :, 3]).all() and np.isfinite(y[1, 0]).all()


@pytest.mark.skipif(not TARGETS["avx2"].runs_here, reason="needs AVX2")
def test_a_loose_limit_buys_narrow_attention_and_its_plan_keeps_it(tmp_path):
    sample, feeds = [text(4, 64), text(2, 30)], text(5, 100, seed=1)
    session = ffncc.accelerate(encoder(), tolerance=0.1, sample=sample, target="avx2")
    assert "2 replaced attention: int8" in repr(session.ffncc_report)
    assert_same(session, plain(encoder()), feeds, tolerance=0.1)
    ffncc.save_plan(session, tmp_path / "model.ffnplan")
    loaded = ffncc.accelerate(encoder(), plan=tmp_path / "model.ffnplan")
    assert loaded.ffncc_report.attention_precisions == {"int8": 2}
    assert loaded.run(None, feeds)[0].tobytes() == session.run(None, feeds)[0].tobytes()
    strict = ffncc.accelerate(encoder(), tolerance=1e-3, sample=sample, target="avx2")
    assert strict.ffncc_report.attention_precisions == {"float32": 2}


def test_a_plan_holds_the_code_of_attention_for_each_of_its_targets(tmp_path, monkeypatch):
    (model, feeds), path = masked_heads(24), tmp_path / "model.ffnplan"
    session = ffncc.accelerate(model, sample=feeds, target=WIDTHS[-1])
    ffncc.save_plan(session, path, also=[WIDTHS[0]])
    monkeypatch.setattr("ffncc_backends.tvm.cpu.builder.build_image", None)
    loaded = ffncc.accelerate(model, plan=path)
    assert [set(each.images) for each in loaded.ffncc_plan.attention.values()] == [{WIDTHS[0], WIDTHS[-1]}]
    assert_same(loaded, plain(model), feeds)


def test_code_that_fails_its_probes_is_refused(tmp_path):
    model, feeds = masked_heads(24)
    write_accelerated(model, tmp_path, sample=feeds, target=WIDTHS[0])
    answers, library = AttentionKernel(24, 24, "float32").probes().exact, tmp_path / "libffncc_ops.so"
    library.write_bytes(library.read_bytes().replace(answers.tobytes(), (answers * 1.001).tobytes()))
    with pytest.raises(Exception, match="wrong answers on its stored probes"):
        opened(tmp_path)
