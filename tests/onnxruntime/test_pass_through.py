"""What ffncc does not compute stays as it was, and a failed check names its reason in the model."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import ffncc
from ffncc.onnxruntime import write_accelerated
from tests.onnxruntime.models import WIDTH, Builder, assert_same, plain

FEEDS = {"x": np.random.default_rng(1).standard_normal((3, WIDTH), np.float32)}
WORDS = np.array([f"word {n}" for n in range(WIDTH)], object)


def started():
    b = Builder()
    return b, b.dense(b.input("x", "tokens", WIDTH))


def assert_alike(found, expected):
    if isinstance(expected, dict):
        assert found == pytest.approx(expected, abs=1e-5)
    elif isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_alike(*pair)
    elif expected is not None and expected.dtype.kind == "f":
        np.testing.assert_allclose(found, expected, atol=1e-5, strict=True)
    else:
        np.testing.assert_array_equal(found, expected, strict=True)


def sparse(name):
    values = numpy_helper.from_array(np.float32([2, 3]), name)
    return helper.make_sparse_tensor(values, numpy_helper.from_array(np.array([1, 5])), [WIDTH])


def test_outputs_of_every_type():
    b, y = started()
    best = b("ArgMax", y, axis=1)
    outputs = [y, best, b("Gather", WORDS, best), b("Greater", y, 0.0), b("SequenceConstruct", y, y)]
    outputs += [b("Gather", b("Constant", value=numpy_helper.from_array(WORDS[:2])), 1), b.value(WORDS[:3])]
    outputs += [b("Identity", b("Constant", value_strings=["a", "b"])), b("Optional", y)]
    outputs.append(b("Optional", type=helper.make_tensor_type_proto(TensorProto.FLOAT, [1])))
    outputs.append(b("ZipMap", y, domain="ai.onnx.ml", classlabels_strings=list(WORDS)))
    outputs.append(b("Add", y, b("Constant", sparse_value=sparse("inline"))))
    model = b.model(*outputs)
    model.graph.output[6].type.CopyFrom(helper.make_tensor_type_proto(TensorProto.STRING, [3]))
    model.graph.output[-1].type.CopyFrom(model.graph.output[0].type)
    session, original = ffncc.accelerate(model), plain(model)
    assert [port.type for port in session.get_outputs()] == [port.type for port in original.get_outputs()]
    assert_alike(session.run(None, FEEDS), original.run(None, FEEDS))


@pytest.mark.parametrize("has_sample", [False, True])
def test_inputs_that_are_sequences_or_optional(has_sample):
    b, y = started()
    model = b.model(y, b("SequenceAt", "list", 0), b("OptionalHasElement", "maybe"))
    pair = helper.make_tensor_type_proto(TensorProto.FLOAT, [2])
    model.graph.input.add(name="list", type=helper.make_sequence_type_proto(pair))
    model.graph.input.add(name="maybe", type=helper.make_optional_type_proto(pair))
    for port, kind in zip(model.graph.output[1:], (TensorProto.FLOAT, TensorProto.BOOL), strict=True):
        port.type.CopyFrom(helper.make_tensor_type_proto(kind, None))
    feeds = {"list": [np.float32([1, 2])], **FEEDS}
    session = ffncc.accelerate(model, sample=feeds if has_sample else None)
    for given in (feeds, feeds | {"maybe": np.float32([3, 4])}):
        assert_alike(session.run(None, given), plain(model).run(None, given))


def test_metadata_and_sparse_initializers(tmp_path):
    b, y = started()
    model = b.model(b("Add", y, "sparse"), y)
    model.graph.output[0].type.CopyFrom(model.graph.output[1].type)
    model.graph.sparse_initializer.append(sparse("sparse"))
    model.opset_import.add(domain="ai.onnx.ml", version=3)
    model.MergeFrom(onnx.ModelProto(producer_name="a", producer_version="b", domain="c", model_version=4))
    for part in (model, model.graph, model.graph.node[-1], model.graph.input[0], model.graph.output[0]):
        part.doc_string = "Some words."
        part.metadata_props.add(key="licence", value="none")
    write_accelerated(model, tmp_path)
    written = onnx.load(tmp_path / "model.onnx", load_external_data=False)
    assert written.graph.node[-1] == model.graph.node[-1]
    assert written.opset_import.pop().domain.startswith("ai.ffncc")
    assert_same(ffncc.accelerate(model), plain(model), FEEDS)
    for each in (model, written):
        for field in ("node", "initializer", "value_info"):
            each.graph.ClearField(field)
    assert written == model


@pytest.mark.parametrize(("operator", "opset"), [("Relu", 17), ("Relu", 19), ("Tanh", 9), ("Softmax", 11)])
def test_a_local_function_of_any_opset_is_compiled(operator, opset):
    b = Builder()
    model = b.model(b.dense(b("Mine", b.dense(b.input("x", "batch", "length", WIDTH)), domain="local")))
    model.graph.output[0].type.CopyFrom(model.graph.input[0].type)
    body, opsets = [helper.make_node(operator, ["a"], ["b"])], [helper.make_opsetid("", opset)]
    model.functions.append(helper.make_function("local", "Mine", ["a"], ["b"], body, opsets))
    session = ffncc.accelerate(model)
    assert not session.ffncc_report.left
    assert_same(session, plain(model), {"x": FEEDS["x"][None]})


def test_a_function_that_calls_itself_is_refused_even_if_unused():
    b, y = started()
    model, body = b.model(y), [helper.make_node("Mine", ["a"], ["b"], domain="local")]
    model.functions.append(helper.make_function("local", "Mine", ["a"], ["b"], body, model.opset_import))
    with pytest.raises(ffncc.InputError, match="is not a graph that can run"):
        ffncc.accelerate(model)


@pytest.mark.parametrize("bias", [np.where(np.arange(WIDTH) % 7, 0.1, -np.inf), np.float32(-np.inf)])
def test_a_bias_of_minus_infinity_leaves_the_other_layers_compiled(bias):
    b, y = started()
    model = b.model(b.dense(b("Relu", b("Add", b.dense(b.norm(y)), bias))))
    session = ffncc.accelerate(model)
    assert all(name.startswith("Add") for name in session.ffncc_report.left)
    assert_same(session, plain(model), FEEDS)


def test_a_kernel_hides_what_where_hides():
    b, y = started()
    model = b.model(b.dense(b("Where", b("Greater", b.input("keep", "tokens", 1), 0.0), y, 0.0)))
    x = FEEDS["x"] * np.float32([[1], [np.nan], [np.inf]])
    assert_same(ffncc.accelerate(model), plain(model), {"x": x, "keep": np.float32([[1], [0], [0]])})


@pytest.mark.parametrize("tolerance", [1e-5, 0.01])
@pytest.mark.parametrize(
    ("reason", "last"),
    [
        ("random numbers in RandomNormalLike", lambda b, y: b("Add", y, b("RandomNormalLike", y))),
        ("random numbers in Dropout", lambda b, y: b("Dropout", y, 0.5, True)),
        ("discontinuity in Floor", lambda b, y: b("Sin", b("Floor", b("CumSum", b("Mul", y, 1e6), 1)))),
        ("ill-conditioned", lambda b, y: b("Sin", b("CumSum", b("Mul", y, 1e6), 1))),
        ("NaN or infinity", lambda b, y: b("Sqrt", b("Sin", b("CumSum", b("Mul", y, 1e6), 1)))),
    ],
)
def test_a_failed_check_names_the_reason(reason, last, tolerance):
    b, y = started()
    y = b.dense(b.norm(y))
    sample = {"x": b.rng.standard_normal((200, WIDTH), np.float32)}
    with pytest.raises(ffncc.AccuracyError, match=reason) as failure:
        ffncc.accelerate(b.model(last(b, y), b("ArgMax", y, axis=1)), tolerance=tolerance, sample=sample)
    assert "ArgMax" not in str(failure.value)  # Labels are not judged beside floats.
