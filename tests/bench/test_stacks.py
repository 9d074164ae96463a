"""Each contender must compute the block, or its time means nothing."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ffncc.bench.peers import open_vino, pytorch
from ffncc.bench.peers.onnx_model import exported
from ffncc.bench.stack import Setup, Stack
from ffncc.bench.suite import SUITE, BlockSource, shape_block, shape_spec
from ffncc.bench.variants import variant
from ffncc.bench.worker import Worker
from ffncc.ir import BFLOAT16, Activation, Graph, Input, MatMul, Weight
from ffncc.ir.activations import FUNCTIONS
from ffncc.ir.reference import evaluate
from ffncc.support.errors import UnsupportedError
from tests.blocks import DENSE_FORMS, EXPERT_FORMS, FORMS, make_graph, make_inputs, worst_error


def error_of(kind, graph, form="float32", layers=2):
    inputs = [array for array in make_inputs(graph, 5) if array is not None]
    stack = kind(graph, Setup(1, 4 * graph.parameters * layers, form))
    outputs, _ = stack.warm_up([inputs], slice(None))
    assert len(outputs) == min(2, layers)
    return max(worst_error(y, evaluate(graph, *inputs)) for y in outputs)


def onnx_runtime_errors():
    """In a process of its own: once it has a global pool, ONNX Runtime refuses other kinds of session."""
    from ffncc.bench.peers.onnx_runtime import OnnxRuntimeStack

    exact = {form: error_of(OnnxRuntimeStack, make_graph(form)) for form in DENSE_FORMS}
    graph = make_graph("llama", 64, 128)
    return exact, {form: error_of(OnnxRuntimeStack, graph, form) for form in ("int8", "nbits8", "nbits4")}


@settings(max_examples=40)
@given(st.sampled_from(sorted(FORMS)), st.integers(1, 39))
def test_a_variant_has_other_weights_in_other_memory_and_the_same_function(form, number):
    graph = make_graph(form)
    other, inputs = variant(graph, number), make_inputs(graph, 3)
    assert worst_error(evaluate(other, *inputs), evaluate(graph, *inputs)) < 1e-12
    assert not any(
        np.shares_memory(a.values, b.values) for a, b in zip(graph.weights, other.weights, strict=True)
    )
    assert form == "linear" or not np.array_equal(graph.matmuls[-1].w.values, other.matmuls[-1].w.values)


def test_passes_go_round_the_whole_stack_even_when_each_covers_part_of_it():
    graph, visits = make_graph("bare"), []
    stack = Stack(graph, Setup(1, 0))
    stack.version, stack.flops_per_token = "", 3e9
    stack.layers = [lambda x, number=number: visits.append(number) or x for number in range(5)]
    _, facts = stack.warm_up([[np.ones((1, 24))]], slice(None))
    assert (visits, facts["layers"], facts["calls"]) == ([0, 1, 2, 3, 4], 5, 3)
    stack.run()
    stack.run()
    assert visits[5:] == [0, 1, 2, 3, 4, 0]


def test_onnx_runtime_computes_every_dense_form_and_its_quantized_forms_round():
    with Worker(1) as worker:
        exact, rounded = worker.evaluate(onnx_runtime_errors)
    assert max(exact.values()) < 1e-5
    assert 1e-4 < rounded["nbits8"] < 0.05 and 1e-4 < rounded["int8"] < 0.05 < rounded["nbits4"] < 0.3


def test_int8_loses_a_bit_exactly_where_onnx_runtimes_sums_saturate():
    from onnx import numpy_helper, parser

    from ffncc.bench.peers.onnx_runtime import int8_saturates, ort

    model = parser.parse_model(
        '<ir_version: 9, opset_import: ["": 20]>'
        "g (uint8[16, 64] x) => (int32[16, 64] y) { y = MatMulInteger(x, w) }"
    )
    model.graph.initializer.append(numpy_helper.from_array(np.full((64, 64), 127, np.int8), "w"))
    [y] = ort.InferenceSession(model.SerializeToString()).run(None, {"x": np.full((16, 64), 255, np.uint8)})
    assert int8_saturates() == (y != 64 * 127 * 255).any()


@pytest.mark.parametrize(
    ("shape", "operators"),
    [
        ("gelu:32x64", {"MatMul", "BiasGelu", "SkipLayerNormalization"}),
        ("swiglu:32x64", {"SimplifiedLayerNormalization", "MatMul", "QuickGelu", "Mul", "Add"}),
    ],
)
def test_onnx_runtime_gets_a_graph_that_it_fuses(shape, operators, tmp_path):
    import onnx

    from ffncc.bench.peers.onnx_runtime import ort

    options = ort.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "fused.onnx"), 3
    ort.InferenceSession(exported(shape_block(shape).graph()).SerializeToString(), options)
    assert {node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node} == operators


@pytest.mark.parametrize("form", DENSE_FORMS)
def test_openvino_computes_every_dense_form_in_float32(form):
    assert error_of(open_vino.OpenVinoStack, make_graph(form), layers=1) < 1e-5


@pytest.mark.parametrize("dtype", [BFLOAT16, np.float16])
def test_openvino_keeps_narrow_weights_without_loss(dtype):
    assert error_of(open_vino.OpenVinoStack, make_graph("llama", 64, 128, dtype=dtype), "narrow") < 1e-5


def test_openvino_is_loaded_without_the_part_that_reports_its_use():
    check = "import ffncc.bench.peers.open_vino, sys; assert sys.modules['openvino_telemetry'] is None"
    subprocess.run([sys.executable, "-c", check], check=True)


@pytest.mark.parametrize("form", FORMS)
def test_pytorch_computes_every_form(form):
    assert error_of(pytorch.EagerStack, make_graph(form)) < 1e-5


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("kind", [open_vino.OpenVinoStack, pytorch.EagerStack])
def test_the_peers_have_every_activation_with_its_slope(kind, function):
    weight = Weight("w", np.random.default_rng(0).standard_normal((6, 4), np.float32))
    graph = Graph(Activation(MatMul(Input("x", 4), weight), function, slope=0.3))
    assert error_of(kind, graph, layers=1) < 1e-5


def test_pytorch_in_bfloat16_really_rounds():
    assert 1e-4 < error_of(pytorch.EagerStack, make_graph("bert"), "bfloat16") < 3e-2


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="needs PyTorch with MKL")
def test_each_copy_of_weights_that_mkl_packed_gives_the_right_product():
    x, weight = torch.randn(128, 256), torch.randn(512, 256)
    packed = torch.ops.mkl._mkl_reorder_linear_weight(weight, 128)
    source = """class Runner:
    def call(self, args):
        y = torch.ops.mkl._mkl_linear.default(args[0], packed, weight, None, 128)
        return (y,)"""
    generated = {"torch": torch, "packed": packed, "weight": weight}
    exec(source, generated)
    for layer in [pytorch._with_own_constants(generated["Runner"]().call, source) for _ in range(8)]:
        assert worst_error(layer(x).numpy(), x.double() @ weight.double().T) < 1e-5


def test_each_copy_of_inductors_code_reads_constants_of_its_own():
    generated = {"_frozen_param0": torch.ones(3)}
    exec("class Runner:\n def call(self, args): return (_frozen_param0,)", generated)
    copies = [pytorch._with_own_constants(generated["Runner"]().call, "")() for _ in range(2)]
    assert [copy.tolist() for copy in copies] == [[1, 1, 1]] * 2
    assert len({tensor.data_ptr() for tensor in (*copies, generated["_frozen_param0"])}) == 3


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
def test_transformers_own_block_computes_the_mixture(implementation):
    experts = {"count": 8, "top_k": 2, "score": "softmax", "normalize": True}
    spec = shape_spec("swiglu:16x32") | {"norm": None, "residual": False, "experts": experts}
    assert error_of(pytorch.TransformersStack, BlockSource("mixture", spec).graph(), implementation) < 1e-5


@pytest.mark.parametrize("kind", [open_vino.OpenVinoStack, pytorch.CompiledStack, pytorch.TransformersStack])
def test_a_peer_that_cannot_run_a_mixture_says_so(kind):
    with pytest.raises(UnsupportedError):
        error_of(kind, make_graph(next(iter(EXPERT_FORMS))))


def test_the_suite_has_the_sizes_and_forms_of_its_models():
    keys = "d_model", "d_ff", "activation", "bias", "dtype"
    assert {name: tuple(map(shape_spec(name).get, keys)) for name in SUITE} == {
        "transformer": (512, 2048, "relu", True, None),
        "minilm": (384, 1536, "gelu", True, None),
        "bert": (768, 3072, "gelu", True, None),
        "smollm2": (576, 1536, "swiglu", False, "bfloat16"),
        "llama-1b": (2048, 8192, "swiglu", False, "bfloat16"),
    }
