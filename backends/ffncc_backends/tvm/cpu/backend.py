"""The CPU side of the TVM backend."""

from collections.abc import Sequence

from ffncc.ir import Graph, Precision
from ffncc.machine import allowed_threads
from ffncc.options import Options
from ffncc_backends.tvm.cpu.arithmetic import offered_precisions
from ffncc_backends.tvm.cpu.kernel import CpuKernel
from ffncc_backends.tvm.cpu.runtime.targets import find_target


def build(graph: Graph, options: Options) -> CpuKernel:
    return CpuKernel(graph, find_target(options.target), options.threads or allowed_threads())


def precisions(options: Options) -> Sequence[Precision]:
    return offered_precisions(find_target(options.target))
