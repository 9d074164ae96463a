"""Models of any shape give what ONNX Runtime gives for the original."""

import numpy as np
import onnx
import onnx_ir
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper

import ffncc
from ffncc.onnxruntime.model import SourceModel
from ffncc.onnxruntime.partitioning import partition_model
from ffncc.onnxruntime.simplify import hoist_shapes, simplify
from tests.onnxruntime.models import HEADS, WIDTH, WORDS, Builder, assert_same, plain, text

pytestmark = pytest.mark.filterwarnings("ignore")


class Final(torch.nn.Module):
    def __init__(self, family, attention):
        super().__init__()
        torch.manual_seed(0)
        sizes = {"hidden_size": WIDTH, "num_attention_heads": HEADS, "num_key_value_heads": 1}
        sizes |= {"intermediate_size": 64, "vocab_size": WORDS, "num_hidden_layers": 2, "use_cache": False}
        config = transformers.AutoConfig.for_model(family, **sizes)
        self.model = transformers.AutoModel.from_config(config, attn_implementation=attention)
        for parameter in self.parameters():
            parameter.data += 0.2 * torch.randn_like(parameter)
        self.eval()

    def forward(self, ids, mask):
        return self.model(input_ids=ids, attention_mask=mask).last_hidden_state


def exported(path, family, attention, dynamo):
    feeds, axes = text(2, 9), {0: "batch", 1: "length"}
    how = {"dynamic_shapes": (axes, axes)} if dynamo else {"dynamic_axes": dict.fromkeys(feeds, axes)}
    inputs = tuple(map(torch.from_numpy, feeds.values()))
    torch.onnx.export(Final(family, attention), inputs, path, input_names=list(feeds), dynamo=dynamo, **how)
    return path


@pytest.mark.parametrize(("attention", "dynamo"), [("eager", False), ("sdpa", False), ("sdpa", True)])
def test_an_exported_encoder_is_kernels_and_attention(tmp_path, attention, dynamo):
    path = exported(tmp_path / "bert.onnx", "bert", attention, dynamo)
    session, original = ffncc.accelerate(path, threads=2), plain(path)
    report = session.ffncc_report
    assert [len(each.report.precisions) for each in report.replaced.values()] == [3, 6, 3]
    assert report.attention == 2 and report.error < 1e-5
    for batch, length in [(1, 1), (3, 40)]:
        assert_same(session, original, text(batch, length))


@pytest.mark.parametrize(("family", "matmuls"), [("gpt2", [1, 4, 3]), ("llama", [3, 7, 4])])
def test_an_exported_decoder_is_cut_only_at_its_attention(tmp_path, family, matmuls):
    made, _ = partition_model(SourceModel(exported(tmp_path / "model.onnx", family, "sdpa", dynamo=False)))
    assert [len(partition.graph.matmuls) for partition in made.partitions] == matmuls
    assert not any(operation.node.op_type == "Softmax" for operation in made.left)


@pytest.mark.hub
def test_a_model_from_the_hub():
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    session, feeds = ffncc.accelerate(path), text(3, 50)
    assert len(session.ffncc_report.replaced) == 7 and session.ffncc_report.attention == 6
    assert_same(session, plain(path), feeds | {"token_type_ids": feeds["attention_mask"]})


def test_inputs_broadcast_at_run_time_and_each_output_keeps_its_own_shape():
    b = Builder()
    shared = b.dense(b.input("x", None, None, WIDTH))
    left, right = (b.input(name, None, None, width) for name, width in (("a", WIDTH), ("b", 1)))
    model = b.model(shared, b("Add", shared, left), b("Mul", shared, right))
    session, original = ffncc.accelerate(model), plain(model)
    assert not session.ffncc_report.left
    cases = [[(2, 3)] * 3, [(1, 3), (2, 3), (2, 1)], [(1, 1), (2, 3), (4, 5)], [(3, 1), (1, 3), (3, 3)]]
    for leading in [*cases, [(1, 3), (0, 3), (2, 3)]]:
        shapes = zip("xab", leading, (WIDTH, WIDTH, 1), strict=True)
        assert_same(session, original, {n: b.rng.standard_normal((*s, w), np.float32) for n, s, w in shapes})
    with pytest.raises(Exception, match="do not broadcast"):
        session.run(
            None,
            {
                n: np.ones((s, 1, w), np.float32)
                for n, s, w in zip("xab", (2, 3, 2), (WIDTH, WIDTH, 1), strict=True)
            },
        )


def subgraph(b, x):
    inner = helper.make_node("Neg", [x], ["negated"])
    body = helper.make_graph(
        [inner], "body", [], [helper.make_tensor_value_info("negated", TensorProto.FLOAT, None)]
    )
    return b("If", True, then_branch=body, else_branch=body)


@pytest.mark.parametrize(
    ("operator", "between"),
    [
        ("CumSum", lambda b, x: b("CumSum", x, 1)),
        ("Add", lambda b, x: b("Add", x, b.rng.standard_normal((5, WIDTH)))),
        ("Mul", lambda b, x: b("Mul", x, np.full((1, 1, 1, 1), 2.0))),
        ("Softmax", lambda b, x: b("Softmax", x, axis=1)),
        ("Transpose", lambda b, x: b("Transpose", x, perm=[1, 0, 2])),
        ("Reshape", lambda b, x: b("Reshape", x, [5, -1, WIDTH])),
        ("Cast", lambda b, x: b("Cast", b("Cast", x, to=TensorProto.DOUBLE), to=TensorProto.FLOAT)),
        ("If", subgraph),
    ],
)
def test_what_is_not_understood_stays_and_is_reported(operator, between):
    b = Builder()
    model = b.model(b.dense(between(b, b.dense(b.input("x", "batch", 5, WIDTH)))))
    session = ffncc.accelerate(model)
    assert len(session.ffncc_report.replaced) == 2 and f"left {operator} " in repr(session.ffncc_report)
    assert_same(session, plain(model), {"x": b.rng.standard_normal((3, 5, WIDTH), np.float32)})


def test_functions_unsorted_nodes_and_initializers_that_are_inputs():
    b = Builder()
    model = b.model(b.dense(b.input("x", "tokens", WIDTH)))
    product, bias = b.nodes
    function = helper.make_function(
        "mine", "Product", product.input, product.output, [product], model.opset_import
    )
    model.functions.append(function)
    model.opset_import.add(domain="mine", version=1)
    del model.graph.node[:]
    model.graph.node.extend([bias, helper.make_node("Product", product.input, product.output, domain="mine")])
    model.graph.input.extend(helper.make_tensor_value_info(w.name, w.data_type, w.dims) for w in b.stored)
    before, session = model.SerializeToString(), ffncc.accelerate(model)
    assert [port.name for port in session.get_inputs()] == ["x"] and model.SerializeToString() == before
    assert_same(session, plain(model), {"x": np.ones((3, WIDTH), np.float32)})


def size(b, x, axis):
    return b("Gather", b("Shape", x), [axis])


def flattened_product(b, x, y):
    rows = b("Reshape", x, b("Concat", [-1], size(b, x, -1), axis=0))
    product = b("Gemm", rows, b.rng.standard_normal((4, 4)), b.rng.standard_normal(4), transB=1)
    return b("Reshape", product, b("Concat", b("Shape", y, end=-1), [4], axis=0))


def swapped_in_three_axes(b, x, y):
    merged = b("Reshape", b("Unsqueeze", x, [1]), b("Concat", [-1], b("Shape", y, start=1), axis=0))
    shape = b("Concat", size(b, x, 0), [1], size(b, y, 2), size(b, x, 1), axis=0)
    return b("Squeeze", b("Reshape", b("Transpose", merged, perm=[0, 2, 1]), shape), [1])


def expanded(b, x, y):
    shape = b("Concat", size(b, y, 0), [-1], size(b, y, 2), axis=0)
    return b("Expand", x, b("Where", b("Equal", shape, -1), b("ConstantOfShape", [3], value=ONE), shape))


ONE = onnx.numpy_helper.from_array(np.ones(1, np.int64))
STEPS = [
    *(flattened_product, swapped_in_three_axes, expanded),
    lambda b, x, y: b("Add", x, y),
    lambda b, x, y: b("Expand", x, b("Slice", b("Shape", b("Unsqueeze", y, [3])), [-9], [-99], [0], [-1])),
    lambda b, x, y: b(
        "Expand", x, b("Concat", *b.several(2, "Split", b("Identity", [1, 4]), num_outputs=2), axis=0)
    ),
    lambda b, x, y: b("Reshape", x, b("Shape", y)),
    lambda b, x, y: b("Reshape", x, b("Concat", size(b, y, 1), [-1, 0], axis=0)),
    lambda b, x, y: b("Reshape", x, b("Concat", [1], b("Mul", size(b, y, 0), size(b, x, 1)), [-1], axis=0)),
    lambda b, x, y: b("Transpose", x, perm=[1, 0, 2]),
    lambda b, x, y: b("Concat", x, y, axis=1),
    lambda b, x, y: b("Slice", x, [0], size(b, y, 1), [1]),
    lambda b, x, y: b("Add", x, b("Slice", b.rng.standard_normal((1, 2, 4)), [0], size(b, y, 1), [1])),
    lambda b, x, y: b("Add", x, b("Cast", b("Shape", y, start=1, end=2), to=TensorProto.FLOAT)),
]


@settings(max_examples=200)
@given(st.data())
def test_simplifying_changes_nothing_whatever_the_sizes_turn_out_to_be(data):
    b = Builder()
    values = [b.input(name, "batch", "length", 4) for name in "xy"]  # The names prove nothing.
    for _ in range(data.draw(st.integers(1, 5))):
        operands = (data.draw(st.sampled_from(values[::-1])) for _ in "xy")
        values.append(data.draw(st.sampled_from(STEPS))(b, *operands))
    proto = b.model(values[-1])
    proto.graph.ClearField("value_info")
    proto.graph.output[0].type.CopyFrom(helper.make_tensor_type_proto(TensorProto.FLOAT, None))
    sizes = st.tuples(st.integers(1, 3), st.integers(1, 3), st.just(4))
    feeds = {name: b.rng.standard_normal(data.draw(sizes), np.float32) for name in "xy"}
    try:
        (original := plain(proto)).run(None, feeds)
    except Exception:
        assume(False)
    model = SourceModel(proto)
    hoist_shapes(model, simplify(model))
    proto.graph.ClearField("node")
    proto.graph.node.extend(map(onnx_ir.to_proto, model.graph))
    assert_same(plain(proto), original, feeds)
