"""The ONNX backend: the block as standard operators, run by ONNX Runtime."""

from collections.abc import Sequence

from ffncc.backend import Kernel
from ffncc.errors import InputError
from ffncc.ir import Format, Graph, Precision
from ffncc.options import Options

# A cheaper GELU form is a chain of small operators here, and slower than the exact one.
OWN_GELU = True


def build(graph: Graph, options: Options) -> Kernel:
    if options.target != "native":
        raise InputError(f"target is {options.target!r}, but the onnx backend has only 'native'")
    from ffncc_backends.onnx.runtime import OnnxKernel  # Reading an export back needs no runtime.

    return OnnxKernel(graph, options)


def precisions(options: Options) -> Sequence[Precision]:
    """Integer products, which cost a pass over the result for each group, and narrow weights."""
    products = (Precision(Format("int8", group), Format("int8", group)) for group in (512, 128))
    return (*products, Precision(weights=Format("int8", 32)), Precision(weights=Format("bfloat16")))
