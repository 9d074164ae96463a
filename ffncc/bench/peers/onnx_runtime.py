"""ONNX Runtime as a peer."""

import functools
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx

from ffncc.bench.peers.onnx_model import exported
from ffncc.bench.peers.saturation import int8_saturates
from ffncc.bench.stack import Layer, Setup, Stack
from ffncc.ir import Array, Graph
from ffncc.support.ort import ort

_NBITS_BLOCK = 32
_INT8_ARITHMETIC = 4  # MatMulNBits' fastest accuracy level.


@functools.cache
def _share_resources(threads: int) -> None:
    ort.set_global_thread_pool_sizes(threads, 1)
    memory = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    ort.create_and_register_allocator(memory, ort.OrtArenaCfg({}))


def session(model: bytes | str | Path, threads: int) -> Any:
    """Opens a layer's session. Such sessions share a pool and an arena, as a model's layers would."""
    _share_resources(threads)
    settings = ort.SessionOptions()
    settings.use_per_session_threads = False
    settings.add_session_config_entry("session.use_env_allocators", "1")
    return ort.InferenceSession(model, settings, providers=["CPUExecutionProvider"])


def model_session(model: Path, threads: int, sizes: Mapping[str, int]) -> Any:
    """Opens a whole model's session, with threads of its own and with `sizes` fixed by name."""
    settings = ort.SessionOptions()
    settings.intra_op_num_threads = threads
    for name, size in sizes.items():
        settings.add_free_dimension_override_by_name(name, size)
    return ort.InferenceSession(model, settings, providers=["CPUExecutionProvider"])


class OnnxRuntimeStack(Stack):
    """A stack of sessions, in float32, int8 (dynamic quantization), nbits8 or nbits4."""

    version = ort.__version__
    prepares_each_layer = True

    def __init__(self, graph: Graph, setup: Setup) -> None:
        super().__init__(graph, setup)
        if setup.form == "float32":
            models = (
                exported(layer).SerializeToString() for layer in setup.variants(graph, 4 * graph.parameters)
            )
        else:
            model = _quantized(exported(graph), setup.form)
            models = (model for _ in range(setup.layer_count(len(model))))
        self.layers = [_layer(session(model, setup.threads)) for model in models]

    def to_runtime(self, rows: Array) -> Array:
        return rows[None]


def _layer(opened: Any) -> Layer:
    run, outputs = opened.run, [opened.get_outputs()[0].name]
    return lambda x, skip=None: run(outputs, {"x": x} if skip is None else {"x": x, "residual": skip})


def optimize(model: Path, path: Path, family: str, heads: int, width: int) -> None:
    """Runs the offline optimizer for transformers. A family that it does not know counts as BERT."""
    from onnxruntime.transformers.optimizer import MODEL_TYPES, optimize_model

    optimized = optimize_model(str(model), family if family in MODEL_TYPES else "bert", heads, width)
    optimized.save_model_to_file(str(path))


def quantize_int8(model: onnx.ModelProto | Path, path: Path) -> None:
    """Dynamic quantization with a scale for each output channel, and 7-bit weights where 8 would saturate."""
    from onnxruntime.quantization import quantize_dynamic

    # Shape inference cannot see through ONNX Runtime's own operators.
    options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantize_dynamic(model, path, per_channel=True, reduce_range=int8_saturates(), extra_options=options)


def _quantized(model: onnx.ModelProto, form: str) -> bytes:
    if form == "int8":
        with tempfile.TemporaryDirectory() as folder:
            quantize_int8(model, path := Path(folder, "block.onnx"))
            return path.read_bytes()
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    bits = int(form.removeprefix("nbits"))
    quantizer = MatMulNBitsQuantizer(
        model, bits, _NBITS_BLOCK, is_symmetric=True, accuracy_level=_INT8_ARITHMETIC
    )
    quantizer.process()
    return bytes(quantizer.model.model.SerializeToString())
