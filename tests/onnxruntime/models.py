"""Small models, and ONNX Runtime's own results for them."""

import numpy as np
import onnx
import onnxruntime as ort
from onnx import TensorProto, helper, numpy_helper

WIDTH, HEADS, WORDS = 32, 2, 300


class Builder:
    def __init__(self, seed=0):
        self.nodes, self.stored, self.inputs = [], [], []
        self.rng = np.random.default_rng(seed)

    def input(self, name, *shape, kind=TensorProto.FLOAT):
        self.inputs.append(helper.make_tensor_value_info(name, kind, shape))
        return name

    def value(self, operand):
        if isinstance(operand, str):
            return operand
        array = np.asarray(operand)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self.stored.append(numpy_helper.from_array(array, f"w{len(self.stored)}"))
        return self.stored[-1].name

    def __call__(self, operator, *operands, **attributes):
        name = f"{operator}{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, map(self.value, operands), [name], name, **attributes))
        return name

    def several(self, count, operator, *operands, **attributes):
        name = self(operator, *operands, **attributes)
        self.nodes[-1].output.extend(f"{name}.{place}" for place in range(1, count))
        return list(self.nodes[-1].output)

    def dense(self, x, width=WIDTH, depth=WIDTH):
        product = self("MatMul", x, self.rng.standard_normal((depth, width)) / depth**0.5)
        return self("Add", product, self.rng.standard_normal(width) / 10)

    def norm(self, x):
        return self("LayerNormalization", x, *self.rng.uniform(0.5, 1, (2, WIDTH)))

    def model(self, *outputs):
        ports = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(self.nodes, "test", self.inputs, ports, self.stored)
        domains = sorted({node.domain for node in self.nodes} | {""})
        opsets = [helper.make_opsetid(domain, 1 if domain else 18) for domain in domains]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=9)
        return onnx.shape_inference.infer_shapes(model)


def encoder(seed=0):
    """Two layers, as an exporter writes them."""
    b = Builder(seed)
    ids, mask = (
        b.input(name, "batch", "length", kind=TensorProto.INT64) for name in ("input_ids", "attention_mask")
    )
    places = b("Slice", b.rng.standard_normal((1, 200, WIDTH)), [0], b("Shape", ids, start=1), [1])
    x = b.norm(b("Add", b("Gather", b.rng.standard_normal((WORDS, WIDTH)), ids), places))
    mask = b("Mul", b("Sub", 1.0, b("Cast", b("Unsqueeze", mask, [1, 2]), to=TensorProto.FLOAT)), -3e38)
    for _ in range(2):
        shape = b("Concat", b("Shape", x, end=2), [HEADS, -1], axis=0)
        orders = [0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]
        q, k, v = (b("Transpose", b("Reshape", b.dense(x), shape), perm=order) for order in orders)
        weights = b("Softmax", b("Add", b("Div", b("MatMul", q, k), 4.0), mask))
        mixed = b("Reshape", b("Transpose", b("MatMul", weights, v), perm=orders[0]), [0, 0, WIDTH])
        x = b.norm(b("Add", b.dense(mixed), x))
        x = b.norm(b("Add", b.dense(b("Relu", b.dense(x, 64)), depth=64), x))
    return b.model(x)


def residual_block(width):
    b = Builder()
    x = b.input("x", "tokens", width)
    hidden = b("Relu", b.dense(x, 4 * width, width))
    return b.model(b("Add", x, b.dense(hidden, width, 4 * width)))


def text(batch, length, seed=0):
    """Every sequence but the first is padded."""
    rng = np.random.default_rng(seed)
    lengths = np.array([length, *rng.integers(1, length + 1, batch)])[:batch]
    mask = (np.arange(length) < lengths[:, None]).astype(np.int64)
    return {"input_ids": rng.integers(WORDS, size=(batch, length)), "attention_mask": mask}


def plain(model):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(
        model.SerializeToString() if isinstance(model, onnx.ModelProto) else model, options
    )


def opened(folder, *others):
    options = ort.SessionOptions()
    options.log_severity_level = 4
    for each in (*others, folder):
        options.register_custom_ops_library(str(each / "libffncc_ops.so"))
    return ort.InferenceSession(folder / "model.onnx", options, enable_fallback=0)


def assert_same(session, original, feeds, tolerance=2e-5):
    for y, expected in zip(session.run(None, feeds), original.run(None, feeds), strict=True):
        assert y.shape == expected.shape and y.dtype == expected.dtype
        assert (np.isnan(y) == np.isnan(expected)).all()
        y, expected = (np.atleast_1d(np.nan_to_num(each.astype(np.float64))) for each in (y, expected))
        assert (np.linalg.norm(y - expected, axis=-1) <= tolerance * np.linalg.norm(expected, axis=-1)).all()
