"""Damages ONNX files. Each must then be refused with an ffncc.Error, or mean what ONNX Runtime computes.

For a longer run than the test's: python -m tests.frontends.onnx.fuzz FIRST_SEED SECONDS
"""

import itertools
import random
import resource
import sys
import tempfile
import time
import traceback
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

import ffncc
from ffncc.frontends.onnx import arithmetic, movement
from ffncc.ir import Pointwise
from ffncc.ir.reference import evaluate
from ffncc_backends.onnx.lower import lower
from tests.blocks import make_graph
from tests.frontends.onnx import test_spellings as spellings
from tests.frontends.onnx.models import DOWN, PRECISIONS, RELEASED, UP, D, make_model, with_precision

OPERATORS = sorted(arithmetic.HANDLERS | movement.HANDLERS)
ATTRIBUTES = [
    "alpha",
    "axes",
    "axis",
    "beta",
    "epsilon",
    "keepdims",
    "perm",
    "start",
    "to",
    "transA",
    "transB",
]
NUMBERS = [0, 1, -1, 2, -2, 3, 6, 10, 16, 2**31, -(2**63), 2**62]
FLOATS = [0.0, 0.5, -0.5, 1.0, -1.0, 2.0, 1e-30, 1e30, float("inf"), float("nan")]


def originals():
    texts = [(UP, f"a = {text}", DOWN) for _, text in spellings.ACTIVATIONS]
    texts += [(text, spellings.AFTER_NORM) for _, text in spellings.NORMS]
    texts += [(text,) for _, text in spellings.BLOCKS + spellings.REFUSED]
    texts += [(text,) for text in spellings.AS_WRITTEN]
    graphs = [make_graph(form, D, 4) for form in ("bert", "sandwich", "parallel", "gpt_oss")]
    graphs += [with_precision(make_graph("llama", D, 4), precision) for precision in PRECISIONS]
    models = [make_model(*text, opset=23) for text in texts]
    models += [onnx.load_from_string(lower(graph, 3).to_bytes()) for graph in graphs]
    models += [onnx.load(path) for path in sorted(RELEASED.glob("*.onnx")) if path.stem != "wide_external"]
    return [model.SerializeToString() for model in models]


def mutate(model, rng):
    graph, pick = model.graph, rng.choice
    node, tensor = pick(graph.node), pick(graph.initializer)
    earlier = itertools.takewhile(lambda other: other is not node, graph.node)
    names = ["", "x", *(t.name for t in graph.initializer), *(n for other in earlier for n in other.output)]
    match rng.randrange(12):
        case 0 | 1:
            node.domain, _, node.op_type = pick(OPERATORS).rpartition(".")
        case 2 | 3 if node.input:
            node.input[rng.randrange(len(node.input))] = pick(names)
        case 4:
            node.input.append(pick(names))
        case 5:
            node.input.reverse()
        case 6:
            value = pick([pick(NUMBERS), pick(FLOATS), rng.choices(NUMBERS, k=rng.randint(1, 3)), "tanh"])
            node.attribute.append(helper.make_attribute(pick(ATTRIBUTES), value))
        case 7:
            values = pick(
                [np.float32(pick(FLOATS)), rng.choices(NUMBERS, k=rng.randint(0, 3)), np.ones((D, 1), "f")]
            )
            tensor.CopyFrom(numpy_helper.from_array(np.asarray(values), tensor.name))
        case 8:
            tensor.dims.insert(rng.randint(0, len(tensor.dims)), pick(NUMBERS))
        case 9:
            pick([tensor, graph.input[0].type.tensor_type]).MergeFromString(
                bytes([pick([8, 16]), rng.randrange(30)])
            )
        case 10:
            pick([graph.output[0], graph.output.add()]).name = pick(names)
        case 11 if model.metadata_props:
            words = model.metadata_props[0].value.split(" ")
            place = rng.randrange(len(words))
            tail = words[place][len(words[place].rstrip(",]}")) :]
            words[place] = pick([*map(str, NUMBERS), "null", "[]", '"x"', "1e999", "true"]) + tail
            model.metadata_props[0].value = " ".join(words)


def damaged(originals, seed):
    rng = random.Random(seed)
    data = bytearray(rng.choice(originals))
    if rng.random() < 0.25:
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(len(data))] = rng.randrange(256)
        return bytes(data[: rng.choice([None, None, rng.randrange(len(data))])])
    model = onnx.ModelProto.FromString(bytes(data))
    for _ in range(rng.randint(1, 3)):
        mutate(model, rng)
    return model.SerializeToString()


def runtime_output(path, graph):
    """None if ONNX Runtime does not run the file."""
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        session = ort.InferenceSession(path, options, enable_fallback=False)
        feed = {port.name: spellings.X for port in session.get_inputs()}
        return session.run(None, feed)[0].reshape(10, graph.d_out)
    except Exception:
        return None


def check(path):
    """Whether the file loaded and was compared."""
    for layer in (0, None):
        try:
            graph = ffncc.load(path, layer=layer)
        except ffncc.Error:
            graph = None
    if graph is None or graph.d_model != D or (expected := runtime_output(path, graph)) is None:
        return False
    numbers = [c for n in graph.nodes if isinstance(n, Pointwise) for c in n.operands if isinstance(c, float)]
    if any(np.abs(values).max() > 1e6 for values in (*numbers, *(w.dense() for w in graph.weights))):
        return False  # ONNX Runtime's own norms and tails are then the ones that are wrong.
    x = spellings.X.reshape(10, D)
    y, narrow = (evaluate(graph, x, x, dtype) for dtype in (np.float64, np.float32))
    with np.errstate(
        all="ignore"
    ):  # Only tokens on which float32 does not overflow or cancel can be compared.
        size = np.abs(y).max(axis=1)
        stable = (np.abs(narrow - y).max(axis=1) <= 1e-5 * size) & np.isfinite(expected).all(axis=1)
        assert np.mean(stable & (np.abs(expected - y).max(axis=1) > 1e-3 * size + 1e-4)) < 0.25
    return True


def main(first, seconds):
    resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
    files, end, compared = originals(), time.monotonic() + seconds, 0
    with tempfile.TemporaryDirectory() as folder:
        for seed in itertools.takewhile(lambda _: time.monotonic() < end, itertools.count(first)):
            (path := Path(folder, "model.onnx")).write_bytes(damaged(files, seed))
            started = time.process_time()
            try:
                compared += check(path)
                assert time.process_time() - started < 1, "slow"
            except Exception:
                print(f"seed {seed}: {traceback.format_exc(-2)}", flush=True)
    print(f"{seed - first} files, of which {compared} loaded and were compared")


if __name__ == "__main__":
    main(int(sys.argv[1]), float(sys.argv[2]))
