import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st

import ffncc
from ffncc.ir import BFLOAT16
from ffncc.ir.block import Block
from ffncc.ir.reference import evaluate
from tests.blocks import EXPERT_FORMS, Parts, make_graph, make_inputs

SIZES = st.sampled_from([1, 2, 3, 15, 17, 31, 33, 67, 97, 130, 193])
ACTIVATIONS = ["relu", "relu2", "gelu", "gelu_tanh", "quick_gelu", "silu", "identity"]


@st.composite
def dense_blocks(draw):
    parts = Parts(draw(st.integers(0, 999)), draw(st.sampled_from([np.float32, np.float16, BFLOAT16])))
    d = draw(SIZES)

    def norm(name):
        kind = draw(st.sampled_from([None, "layer", "rms"]))
        return kind and parts.norm(name, kind, d, draw(st.sampled_from([1e-12, 1e-5])), draw(st.booleans()))

    core = parts.ffn(
        d, draw(SIZES), draw(st.sampled_from(ACTIVATIONS)), draw(st.booleans()), draw(st.booleans())
    )
    residual = draw(st.sampled_from([None, "x", "residual"]))
    layer_scale = parts.vector("gamma", d) if draw(st.booleans()) else None
    return Block(d, core, residual, norm("pre"), norm("sandwich"), layer_scale, norm("post")).graph()


BLOCKS = dense_blocks() | st.builds(make_graph, st.sampled_from(list(EXPERT_FORMS)), SIZES, SIZES)


def agrees(graph, tokens, backend):
    x, residual = make_inputs(graph, tokens)
    y, exact = ffncc.compile(graph, backend=backend)(x, residual), evaluate(graph, x, residual)
    verification = ffncc.verify(graph, x, residual, backend=backend)
    assert verification.ok, f"{graph}\n{verification}"
    # Apart from the contract's own code: in so narrow a block single tokens cancel, but most do not.
    errors = np.linalg.norm(y - exact, axis=1) / np.maximum(np.linalg.norm(exact, axis=1), 1e-30)
    assert np.median(errors) < (1e-5 if graph.d_model > 3 else 1e-3)


@settings(max_examples=60)
@given(BLOCKS, st.integers(1, 40))
def test_numpy_and_onnx_agree_with_float64_on_random_blocks_of_odd_sizes(graph, tokens):
    agrees(graph, tokens, "numpy")
    agrees(graph, tokens, "onnx")


@settings(max_examples=12)
@given(BLOCKS, st.integers(1, 150))
@example(make_graph("sandwich", 67, 193), 131)
def test_tvm_agrees_with_float64_on_random_blocks_of_odd_sizes(graph, tokens):
    agrees(graph, tokens, "tvm")
