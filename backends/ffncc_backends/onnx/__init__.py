"""The ONNX backend: a block or a model as standard operators, run by ONNX Runtime."""

from pathlib import Path

from ffncc.backend import Abilities, Kernel, ModelKernel
from ffncc.ir import Graph
from ffncc.ir.model import Model
from ffncc.ir.precision import BYTES
from ffncc.support.errors import InputError
from ffncc.support.options import Options
from ffncc_backends.onnx.lower import lower
from ffncc_backends.onnx.runtime import FileSession, MemorySession, OnnxKernel, OnnxModelKernel
from ffncc_backends.onnx.steps import lower_model
from ffncc_backends.onnx.storage import data_files as data_files

SIGNATURE = rb"\A\x08.\x12\x05ffncc"  # The IR version, and then the producer's name.


def _require_native(options: Options) -> None:
    if options.target != "native":
        raise InputError(f"target is {options.target!r}, but the onnx backend has only 'native'")


def build(graph: Graph, options: Options) -> Kernel:
    _require_native(options)
    return OnnxKernel(graph, MemorySession(lower(graph, 2), options), 2)


def build_model(model: Model, options: Options) -> ModelKernel:
    _require_native(options)
    return OnnxModelKernel(MemorySession(lower_model(model), options))


def write(graph: Graph, path: Path, rank: int, options: Options) -> Kernel:
    return OnnxKernel(graph, FileSession(lower(graph, rank), path, options), rank)


def write_model(model: Model, path: Path, options: Options) -> ModelKernel:
    return OnnxModelKernel(FileSession(lower_model(model), path, options))


def abilities(options: Options) -> Abilities:
    """Returns costs measured in ONNX Runtime on Zen 3, with two threads and weights that stay in cache.

    Integers gain least there, without VNNI or a wait for memory, and these are a slow run's costs.
    No other format is faster: the runtime widens 16-bit weights as it loads them.
    """
    return Abilities(
        {BYTES: 0.53},
        byte_time=2.1,
        value_time=170,
        product_time=40,
        fixed_time=5.1e6,
        widens=True,
        must_always_win=True,
        own_gelu=True,  # A cheaper form is a chain of small operators here, and slower than the exact one.
    )
