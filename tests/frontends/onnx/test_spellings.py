"""Lone blocks, in each spelling, against what ONNX Runtime makes of the same file."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator

import ffncc
from ffncc.ir.reference import evaluate
from tests.blocks import DENSE_FORMS, make_graph, make_inputs, worst_error
from tests.frontends.onnx.models import DOWN, UP, D, kinds, make_model, run_file, save

X, R = 2 * np.random.default_rng(0).standard_normal((2, 2, 5, D), np.float32)


def load_and_compare(model, folder, x=X):
    path = save(model, folder)
    graph = ffncc.load(path)
    residual = R.reshape(-1, D) if graph.has_residual_input else None
    y = evaluate(graph, x.reshape(-1, D), residual)
    assert worst_error(run_file(path, x, R).reshape(y.shape), y) < 1e-5
    return graph


CUBIC = "Add(h, Mul(0.044715, Pow(h, 3)))"
ACTIVATIONS = [
    ("gelu", "Mul(Mul(h, Add(Erf(Div(h, 1.4142135381698608)), 1)), 0.5)"),
    ("gelu", "Mul(Mul(0.5, h), Add(1, Erf(Mul(h, 0.70710678))))"),
    ("gelu", "Mul(h, Div(Add(1, Erf(Div(h, Sqrt(2)))), 2))"),
    ("gelu", "Mul(Mul(h, 0.5), Sub(1, Erf(Mul(Neg(h), 0.70710678))))"),
    ("gelu", "Gelu(h)"),
    ("gelu", "ms.Gelu(h)"),
    ("gelu_tanh", f"Mul(Mul(0.5, h), Add(1, Tanh(Mul(0.7978845608, {CUBIC}))))"),
    (
        "gelu_tanh",
        "Mul(Mul(0.5, h), Add(1, Tanh(Mul(Mul(h, 0.7978845608), Add(1, Mul(Mul(0.044715, h), h))))))",
    ),
    ("gelu_tanh", f"Mul(h, Sigmoid(Mul(1.5957691216, {CUBIC})))"),
    ("gelu_tanh", "Gelu(h, approximate='tanh')"),
    ("gelu_tanh", "ms.FastGelu(h)"),
    ("silu", "Mul(h, Sigmoid(h))"),
    ("silu", "Div(h, Add(1, Exp(Neg(h))))"),
    ("silu", "ms.QuickGelu(h, alpha=1.0)"),
    ("quick_gelu", "Mul(Sigmoid(Mul(1.702, h)), h)"),
    ("quick_gelu", "Mul(h, Sigmoid(Mul(h, 1.6)))"),
    ("quick_gelu", "ms.QuickGelu(h)"),
    ("relu", "Relu(Dropout(Identity(h)))"),
    ("relu", "Max(h, 0)"),
    ("isnan relu where", "Where(Greater(h, 0), h, 0)"),  # It gives 0 for NaN.
    ("relu", "Where(Less(h, 0), 0, h)"),
    ("relu2", "Pow(Relu(h), 2)"),
    ("relu2", "Mul(Relu(h), Relu(h))"),
    ("relu multiply", "Mul(Relu(h), 1.001)"),
    ("relu clip", "Clip(h, 0, 6)"),
    ("clip", "Clip(h, -1, 6)"),
    ("clip quick_gelu", "ms.QuickGelu(Clip(h, None, 2))"),
    ("gelu clip", "Min(Gelu(h), 1e6)"),
    ("subtract relu", "Relu(Sub(1, h))"),
    ("relu", "Max(h, CastLike(Constant(value_int=0), h))"),
    ("mish", "Mish(h)"),
    ("mish", "Mul(h, Tanh(Softplus(h)))"),
    ("softplus", "Log(Add(1, Exp(h)))"),
    ("tanh", "Tanh(h)"),
    ("leaky_relu", "LeakyRelu(h, alpha=0.3)"),
    ("leaky_relu", "Where(Greater(h, 0), h, Mul(h, 1e-8))"),
    ("leaky_relu", "PRelu(h, 0.25)"),
    ("elu", "Elu(h, alpha=0.5)"),
    ("elu multiply", "Selu(h)"),
    ("abs add divide", "Softsign(h)"),
]


@pytest.mark.parametrize(("expected", "spelling"), ACTIVATIONS)
def test_an_activation_is_known_by_its_values(expected, spelling, tmp_path):
    graph = load_and_compare(make_model(UP, f"a = {spelling}", DOWN, opset=20), tmp_path)
    assert kinds(graph) == f"matmul bias {expected} matmul bias"


MEAN = "ReduceMean({}, [-1])".format
CENTRE = f"c = Sub(x, {MEAN('x')})"
NORMS = [
    ("layer", "n = LayerNormalization(x, g, beta, epsilon=0.03)"),
    ("layer", "n = LayerNormalization(x, g, axis=2, epsilon=0.03)"),
    ("layer", f"{CENTRE}; n = Add(Mul(Div(c, Sqrt(Add({MEAN('Pow(c, 2)')}, 0.03))), g), beta)"),
    ("layer", f"{CENTRE}; n = Div(Mul(g, Sub(x, {MEAN('x')})), Sqrt(Add(0.03, {MEAN('Mul(c, c)')})))"),
    ("layer", f"{CENTRE}; n = Mul(c, Pow(Add(Div(ReduceSum(Mul(c, c), [2]), 6), 0.03), -0.5))"),
    ("layer", f"{CENTRE}; v = Sub({MEAN('Mul(x, x)')}, Pow({MEAN('x')}, 2)); n = Div(c, Sqrt(Add(v, 0.03)))"),
    (
        "layer",
        f"{CENTRE}; k = Mul(Reciprocal(Sqrt(Add({MEAN('Mul(c, c)')}, 0.03))), g)\n"
        f"n = Add(Mul(x, k), Sub(beta, Mul({MEAN('x')}, k)))",
    ),
    ("rms", f"n = Mul(g, Mul(x, Div(1, Sqrt(Add({MEAN('Pow(x, 2)')}, 0.03)))))"),
    ("rms", f"n = Mul(Mul(x, Reciprocal(Sqrt(Add({MEAN('Pow(x, 2)')}, 0.03)))), Add(g, 1))"),
    ("rms", f"z = Cast(x, to=11); n = Div(x, Sqrt(Add(Cast({MEAN('Mul(z, z)')}, to=1), 0.03)))"),
    ("rms", "n = RMSNormalization(x, g, epsilon=0.03)"),
    ("rms", "n = SimplifiedLayerNormalization(x, g, epsilon=0.03)"),
]
AFTER_NORM = "y = Add(x, MatMul(Relu(MatMul(n, w1)), w2))"


@pytest.mark.parametrize(("kind", "spelling"), NORMS)
def test_a_norm_is_known_by_its_arithmetic(kind, spelling, tmp_path):
    graph = load_and_compare(make_model(spelling, AFTER_NORM, opset=23), tmp_path)
    assert kinds(graph) == f"{kind} matmul relu matmul residual"
    assert graph.nodes[1].eps == 0.03


SWIGLU = "y = MatMul(Mul(u, Mul(s, Sigmoid(s))), w2)"
GATED, JOINT = "matmul silu matmul multiply matmul", "matmul slice silu slice multiply matmul"
BLOCKS = [
    (GATED, f"s = MatMul(x, w1); u = MatMul(x, w3); {SWIGLU}"),
    (JOINT, f"s, u = Split(MatMul(x, both), axis=-1, num_outputs=2); {SWIGLU}"),
    (JOINT, f"z = MatMul(x, both); s = Slice(z, [10], [99], [2]); u = Slice(z, [0], [-10], [-1]); {SWIGLU}"),
    (
        JOINT,
        f"z = MatMul(x, both); s = Slice(z, [0], [20], [2], [2])\n"
        f"u = Slice(z, [1], [20], [2], [2]); {SWIGLU}",
    ),
    (GATED, f"p, q = Split(both, [10, 10], axis=1); s = MatMul(x, p); u = MatMul(x, q); {SWIGLU}"),
    (GATED, "s = MatMul(x, w1); y = MatMul(Mul(Mul(s, MatMul(x, w3)), Sigmoid(s)), w2)"),
    ("matmul relu matmul", "y = MatMul(Relu(MatMul(x, Transpose(w1t))), w2)"),
    ("matmul bias gelu matmul", "y = MatMul(ms.BiasGelu(MatMul(x, w1), b1), w2)"),
    ("matmul bias gelu_tanh matmul", "y = MatMul(ms.FastGelu(MatMul(x, w1), b1), w2)"),
    ("matmul multiply relu matmul", "y = MatMul(Relu(ms.FusedMatMul(x, w1t, alpha=0.5, transB=1)), w2)"),
    (
        "matmul relu matmul bias residual layer",
        "y = ms.SkipLayerNormalization(x, MatMul(Relu(MatMul(x, w1)), w2), g, beta, b2)",
    ),
    (
        "matmul relu matmul bias residual rms",
        "y = ms.SkipSimplifiedLayerNormalization(MatMul(Relu(MatMul(x, w1)), w2), x, g, b2, epsilon=0.1)",
    ),
    ("matmul relu matmul scale residual", "y = Sum(r, Mul(g, MatMul(Relu(MatMul(x, w1)), w2)))"),
    (None, "y = Sub(x, MatMul(Relu(MatMul(x, w1)), w2))"),
    ("matmul matmul", "y = MatMul(MatMul(x, w1), w2)"),
    ("matmul relu matmul", "y = Reshape(Gemm(Relu(Gemm(Flatten(x, axis=2), w1)), w2), Shape(x))"),
    ("matmul relu matmul", "y = MatMul(Relu(MatMul(Reshape(x, [10, -1]), w1)), w2)"),
    ("quantize matmul", "y = MatMul(Cast(Cast(x, to=16), to=1), mix)"),
]


@pytest.mark.parametrize(("expected", "text"), BLOCKS)
def test_a_block_is_computed_as_written(expected, text, tmp_path):
    graph = load_and_compare(make_model(text), tmp_path)
    assert expected in (None, kinds(graph))


@pytest.mark.parametrize(
    "first",
    [
        "Gemm(x, w1, b1)",
        "Gemm(x, w1t, b1, alpha=0.3, beta=-2.0, transB=1)",
        "Gemm(x, w1, b1, beta=0.0)",
        "Gemm(x, w1, 0.25, alpha=-1.5)",
        "Gemm(Transpose(x), w1, Unsqueeze(b1, [0]), transA=1)",
        "ms.FusedGemm(x, w1t, b1, alpha=2.0, transB=1, activation='Relu')",
    ],
)
def test_gemm_honours_its_attributes(first, tmp_path):
    model = make_model(f"y = Gemm(Relu({first}), w2t, b2, transB=1, alpha=0.5)", shape=("tokens", D))
    load_and_compare(model, tmp_path, X[0])


@pytest.mark.parametrize("op", ["SwiGLU", "GeGLU"])
def test_the_newest_gated_operators_match_onnxs_own_evaluator(op, tmp_path):
    if not onnx.defs.has(op):
        pytest.skip(f"this release of onnx has no {op}")
    opset = onnx.defs.get_schema(op).since_version
    model = make_model(f"y = MatMul({op}(MatMul(x, w1), MatMul(x, w3)), w2)", opset=opset)
    [expected] = ReferenceEvaluator(model).run(None, {"x": X})
    assert worst_error(expected[0], evaluate(ffncc.load(save(model, tmp_path)), X[0])) < 1e-5


@pytest.mark.parametrize(
    ("fused", "plain"),
    [
        ("ms.GemmFastGelu(x, w1, b1)", "ms.FastGelu(MatMul(x, w1), b1)"),
        ("ms.BiasSplitGelu(z, both_bias)", "Mul(left, ms.Gelu(right))"),
        ("ms.BiasAdd(MatMul(x, w1), b1, MatMul(x, w3))", "Sum(MatMul(x, w1), b1, MatMul(x, w3))"),
        ("Swish(MatMul(x, w1), alpha=1.25)", "ms.QuickGelu(MatMul(x, w1), alpha=1.25)"),
    ],
)
def test_operators_without_a_cpu_kernel_mean_their_plain_forms(fused, plain, tmp_path):
    start = "z = MatMul(x, both); left, right = Split(Add(z, both_bias), axis=-1, num_outputs=2)"
    expected = run_file(save(make_model(start, f"a = {plain}", DOWN), tmp_path), X)
    graph = ffncc.load(save(make_model(start, f"a = {fused}", DOWN, opset=24), tmp_path))
    assert worst_error(expected[0], evaluate(graph, X[0])) < 1e-5


def test_a_local_function_is_read_with_its_callers_attributes(tmp_path):
    model = make_model("n = ms.Mine(x, g, eps=0.25)", AFTER_NORM)
    body = helper.make_node("LayerNormalization", ["p", "q"], ["out"])
    body.attribute.add(name="epsilon", ref_attr_name="eps", type=onnx.AttributeProto.FLOAT)
    model.graph.node[0].domain = "local"
    model.functions.append(
        helper.make_function("local", "Mine", ["p", "q"], ["out"], [body], model.opset_import, ["eps"])
    )
    model.opset_import.add(domain="local", version=1)
    assert load_and_compare(model, tmp_path).nodes[1].eps == 0.25


@pytest.mark.parametrize(("expected", "spelling"), [ACTIVATIONS[0], ACTIVATIONS[6]])
def test_a_float16_model_keeps_its_weights_and_its_own_gelu(expected, spelling, tmp_path):
    graph = ffncc.load(save(make_model(UP, f"a = {spelling}", DOWN, dtype=np.float16), tmp_path))
    assert kinds(graph) == f"matmul bias {expected} matmul bias"
    assert {weight.storage for weight in graph.weights} == {"float16"}


UNNAMED = [
    "Mul(Mul(h, Add(Erf(Div(h, 1.414)), 1)), 0.5)",
    "Mul(Mul(h, Add(Erf(Div(h, 1.4142135)), 1.001)), 0.5)",
    "Mul(Mul(MatMul(x, w3), Add(Erf(Div(h, 1.4142135)), 1)), 0.5)",
    f"Mul(Mul(0.5, h), Add(1, Tanh(Mul(0.8, {CUBIC}))))",
    "Sum(Celu(h, alpha=2.0), HardSigmoid(h), HardSwish(h), ThresholdedRelu(h), Shrink(h, bias=0.1))",
    "Mean(Sin(h), Cos(h), Atan(h), Asinh(h), Tan(Tanh(h)), Atanh(Div(h, 99)), Sinh(Sin(h)), Cosh(Cos(h)))",
    "Sum(Floor(h), Ceil(h), Round(h), Sign(h), Pow(Abs(h), 1.5), PRelu(h, b1))",
    "Mul(h, Cast(Xor(Or(Less(h, -1), GreaterOrEqual(h, 2)), And(Not(Equal(h, 0)), IsNaN(h))), to=1))",
    "Where(LessOrEqual(h, 1), h, 2)",
    "Add(Mul(h, Softmax(h)), LogSoftmax(h))",
    "Add(LpNormalization(h), LpNormalization(h, p=1))",
    "Div(Sub(h, ReduceMin(h, [-1])), Add(ReduceL2(h, [2]), Unsqueeze(ReduceL1(h, [-1], keepdims=0), [-1])))",
    "Div(Sub(h, ReduceLogSumExp(h, [-1])), ReduceSumSquare(h, [-1]))",
    "Concat(Relu(Slice(h, [4], [10], [-1])), Gather(h, [3, 1, 1, 0], axis=-1), axis=-1)",
    "Mul(Relu(h), Einsum(x, w1t, equation='bsd,fd->bsf'))",
]
UNNAMED_NORMS = [
    f"n = Div(x, Add(Sqrt({MEAN('Pow(x, 2)')}), 0.03))",
    f"n = Div(x, Sqrt(Add({MEAN('Pow(x, 4)')}, 0.03)))",
    "n = Div(x, Sqrt(Add(Div(ReduceSum(Mul(x, x), [-1]), 5), 0.03)))",
    f"{CENTRE}; n = Div(x, Sqrt(Add({MEAN('Pow(c, 2)')}, 0.03)))",
    "n = Mul(g, Tanh(Mul(x, 0.5)))",
]
AS_WRITTEN = [f"{UP}; a = {text}; {DOWN}" for text in UNNAMED] + [f"{n}; {AFTER_NORM}" for n in UNNAMED_NORMS]


@pytest.mark.parametrize("text", AS_WRITTEN)
def test_what_has_no_name_is_computed_as_written(text, tmp_path):
    graph = load_and_compare(make_model(text), tmp_path)
    assert not {"gelu", "gelu_tanh", "layer", "rms"} & set(kinds(graph).split())
    assert str(ffncc.load(tmp_path / "model.onnx", layer=0)) == str(graph)


REFUSED = [
    ("'Hardmax'", f"{UP}; a = Hardmax(h); {DOWN}"),
    ("'CumSum'", f"{UP}; a = Relu(CumSum(h, [1])); {DOWN}"),
    ("ranks or axes", f"{UP}; a = Add(Unsqueeze(Relu(h), [1]), Unsqueeze(h, [2])); {DOWN}"),
    ("int64", f"{UP}; a = Relu(Div(h, [2])); {DOWN}"),
    ("axes", f"n = Div(x, Sqrt(Add(ReduceMean(Pow(x, 2), [1]), 0.03))); {AFTER_NORM}"),
    ("axes", f"n = Div(x, Sqrt(Add(ReduceMean(Pow(x, 2)), 0.03))); {AFTER_NORM}"),
    ("axes", f"n = LayerNormalization(x, g, axis=1); {AFTER_NORM}"),
    ("axes", f"{UP}; z = Add(x, MatMul(Relu(h), w2)); y = LayerNormalization(z, g, axis=-2)"),
    ("axes", f"{UP}; z = Add(x, MatMul(Relu(h), w2)); y = Sub(z, ReduceMean(z, [0]))"),
    ("token to token", f"{UP}; y = Add(MatMul(Relu(h), w2), rows)"),
    ("float16", f"{UP}; a = Relu(Cast(Cast(h, to=10), to=1)); {DOWN}"),
    ("int32", f"{UP}; a = Relu(Cast(Cast(h, to=6), to=1)); {DOWN}"),
    ("last axis", f"{UP}; a = Reshape(Reshape(Relu(h), [-1, 5]), [-1, 10]); {DOWN}"),
    ("training", f"{UP}; a = Dropout(Relu(h), 0.5, Greater(1, 0)); {DOWN}"),
    ("columns", "y = Gemm(Relu(Gemm(Flatten(x, axis=2), w1, transA=1)), w2)"),
    ("ranks", "y = MatMul(Add(x, Unsqueeze(x, [1])), w1)"),
]


@pytest.mark.parametrize("layer", [None, 0])
@pytest.mark.parametrize(("message", "text"), REFUSED)
def test_what_is_no_function_of_one_token_is_refused_by_name(message, text, layer, tmp_path):
    path = save(make_model(text), tmp_path)
    with pytest.raises(ffncc.Error) as caught:
        ffncc.load(path, layer=layer)
    assert message in str(caught.value).removeprefix(f"{path}: ")


@pytest.mark.parametrize("layer", [None, 0])
@pytest.mark.parametrize(
    ("text", "outputs"),
    [("", ("y", "h")), ("", ("y", "f")), ("", ("z", "y")), ("; other = Sin(a)", ("y", "other"))],
)
def test_a_value_with_a_reader_outside_the_block_is_never_dropped(text, outputs, layer, tmp_path):
    block = f"{UP}; a = Relu(h); f = MatMul(a, w2); z = Add(f, x); y = LayerNormalization(z, g){text}"
    with pytest.raises(ffncc.Error, match="a block has one"):
        ffncc.load(save(make_model(block, outputs=outputs), tmp_path), layer=layer)


def test_a_second_reader_inside_the_block_is_kept(tmp_path):
    graph = load_and_compare(make_model(UP, "a = Add(Relu(h), h)", DOWN), tmp_path)
    assert kinds(graph) == "matmul bias relu residual matmul bias"


def test_what_follows_a_block_is_left_out_only_on_request(tmp_path):
    path = save(
        make_model("n = LayerNormalization(x, g)", AFTER_NORM, "z = Hardmax(y)", outputs=["z"]), tmp_path
    )
    with pytest.raises(ffncc.InputError, match=r"Hardmax.*set layer to 0"):
        ffncc.load(path)
    assert kinds(ffncc.load(path, layer=0)) == "layer matmul relu matmul residual"


@pytest.mark.parametrize("sizes", [(24, 40), (64, 64)], ids=["formulas", "usual spellings"])
@pytest.mark.parametrize("form", DENSE_FORMS)
def test_an_export_loads_back_after_onnx_runtime_has_rewritten_it(form, sizes, tmp_path):
    graph = make_graph(form, *sizes)
    ffncc.export_onnx(graph, tmp_path / "block.onnx")
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "rewritten.onnx")
    ort.InferenceSession(tmp_path / "block.onnx", options)
    x, residual = make_inputs(graph, 9)
    y = evaluate(ffncc.load(tmp_path / "rewritten.onnx"), x, residual)
    assert worst_error(y, evaluate(graph, x, residual)) < 1e-6


def test_an_edited_export_is_read_from_its_nodes_and_not_its_metadata(tmp_path):
    path = tmp_path / "block.onnx"
    ffncc.export_onnx(make_graph("transformer"), path)
    model = onnx.load(path)
    next(node for node in model.graph.node if node.op_type == "Relu").op_type = "Sigmoid"
    onnx.save(model, path)
    assert "sigmoid" in kinds(ffncc.load(path))
