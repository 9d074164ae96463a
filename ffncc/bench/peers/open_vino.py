"""OpenVINO as a peer."""

# ruff: noqa: E402
import sys

# OpenVINO and NNCF send usage reports through this package, and do without it when its import fails.
sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]

import functools
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from ffncc.bench.peers.onnx_model import exported
from ffncc.bench.peers.saturation import int8_saturates
from ffncc.bench.stack import Layer, Setup, Stack
from ffncc.ir import BFLOAT16, Array, Graph
from ffncc.support.errors import UnsupportedError

_core = functools.cache(ov.Core)


def has_bfloat16() -> bool:
    return "BF16" in _core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def precision_hint(form: str) -> str:
    if form == "bfloat16" and not has_bfloat16():
        raise UnsupportedError("OpenVINO has no bfloat16 arithmetic on this instruction set")
    return "bf16" if form == "bfloat16" else "f32"


def compile_model(model: Any, threads: int, precision: str = "f32", streams: int = 1) -> Any:
    """Compiles an ONNX or OpenVINO model. Without the precision hint it would pick bfloat16."""
    model = _core().read_model(model) if isinstance(model, bytes | str | Path) else model
    settings = {
        "INFERENCE_PRECISION_HINT": precision,
        "INFERENCE_NUM_THREADS": threads,
        "PERFORMANCE_HINT": "LATENCY",
    }
    if streams > 1:
        settings |= {"PERFORMANCE_HINT": "THROUGHPUT", "NUM_STREAMS": streams}
    return _core().compile_model(model, "CPU", settings)


class OpenVinoStack(Stack):
    """A stack of OpenVINO models, in float32, bfloat16, or narrow (float32 on 16-bit weights)."""

    version = ov.__version__.partition("-")[0]
    prepares_each_layer = True

    def __init__(self, graph: Graph, setup: Setup) -> None:
        super().__init__(graph, setup)
        precision = precision_hint(setup.form)
        self.d_out = graph.d_out
        self.requests = [
            compile_model(
                _model(layer, setup.form == "narrow"), setup.threads, precision
            ).create_infer_request()
            for layer in setup.variants(graph, (4 if setup.form == "float32" else 2) * graph.parameters)
        ]
        self.layers = [_layer(request) for request in self.requests]

    def to_runtime(self, rows: Array) -> Any:
        return ov.Tensor(rows[None])

    def to_array(self, output: Any) -> Array:
        return np.asarray(output[0])

    def specialize(self, inputs: Any) -> None:
        """Layers write to one buffer, which stays in cache as it would in a model."""
        output = ov.Tensor(ov.Type.f32, [1, inputs[0].shape[1], self.d_out])
        for request in self.requests:
            request.set_output_tensor(output)


def fixed_to(path: Path, inputs: dict[str, Array]) -> Any:
    """A file's model, for the shapes of those inputs alone."""
    model = _core().read_model(path)
    model.reshape({name: list(array.shape) for name, array in inputs.items()})
    return model


def convert(module: Any, example: dict[str, Any], open_axes: int, path: Path) -> None:
    """Saves a PyTorch module in float32. Its inputs are `example`'s, with their first axes left open."""
    shapes = [[-1] * open_axes + list(tensor.shape[open_axes:]) for tensor in example.values()]
    model = ov.convert_model(module, example_input=tuple(example.values()), input=shapes)
    for port, name in zip(model.inputs, example, strict=True):
        port.get_tensor().set_names({name})
    ov.save_model(model, path, compress_to_fp16=False)


def quantize_int8(model: Path, calibration: list[dict[str, Array]], path: Path) -> None:
    """NNCF's static quantization for transformers, with its fix for overflow only where sums saturate."""
    import nncf

    fix = {} if int8_saturates() else {"overflow_fix": nncf.OverflowFix.DISABLE}
    quantized = nncf.quantize(
        _core().read_model(model),
        nncf.Dataset(calibration),
        model_type=nncf.ModelType.TRANSFORMER,
        subset_size=len(calibration),
        advanced_parameters=nncf.AdvancedQuantizationParameters(**fix),
    )
    ov.save_model(quantized, path, compress_to_fp16=False)


def _layer(request: Any) -> Layer:
    infer = request.infer
    return lambda x, skip=None: infer(x if skip is None else {"x": x, "residual": skip}, share_outputs=True)


def _model(graph: Graph, narrow: bool) -> Any:
    """Converts a graph, with matrices as (out, in), which OpenVINO's fused gated block needs."""
    model = _core().read_model(exported(graph).SerializeToString())
    matrices = {matmul.w.name: matmul.w for matmul in graph.matmuls}
    for node in model.get_ordered_ops():
        if node.get_type_name() == "MatMul":
            weight = matrices[node.input_value(1).get_any_name()]
            matrix = _decompressed(weight.values) if narrow else ops.constant(weight.dense())
            ov.utils.replace_node(node, ops.matmul(node.input_value(0), matrix, False, True))
    return model


def _decompressed(values: Array) -> Any:
    kind = ov.Type.bf16 if values.dtype == BFLOAT16 else ov.Type(values.dtype)
    stored = ov.Tensor(values.view(np.float16).copy(), values.shape, kind)
    widened = ops.convert(ov.op.Constant(stored, shared_memory=False), ov.Type.f32)
    widened.rt_info["decompression_0"] = ""  # Otherwise it is folded into a float32 constant.
    return widened
