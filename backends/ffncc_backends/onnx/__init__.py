"""The ONNX backend: the block as standard operators, run by ONNX Runtime."""

from pathlib import Path

from ffncc.backend import Abilities, Kernel
from ffncc.ir import Graph
from ffncc.ir.precision import BYTES
from ffncc.support.errors import InputError
from ffncc.support.options import Options
from ffncc_backends.onnx.runtime import FileKernel, OnnxKernel
from ffncc_backends.onnx.storage import data_files as data_files

SIGNATURE = rb"\A\x08.\x12\x05ffncc"  # The IR version, and then the producer's name.


def build(graph: Graph, options: Options) -> Kernel:
    if options.target != "native":
        raise InputError(f"target is {options.target!r}, but the onnx backend has only 'native'")
    return OnnxKernel(graph, options)


def write(graph: Graph, path: Path, rank: int, options: Options) -> Kernel:
    return FileKernel(graph, path, rank, options)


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
