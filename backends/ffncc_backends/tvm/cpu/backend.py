"""The CPU side of the TVM backend."""

from ffncc.backend import Abilities
from ffncc.ir import Graph
from ffncc.runtime.targets import find_target
from ffncc.support import machine
from ffncc.support.options import Options
from ffncc_backends.tvm.cpu import forms
from ffncc_backends.tvm.cpu.kernel import CpuKernel


def build(graph: Graph, options: Options, packs: bool = True) -> CpuKernel:
    if options.remote:
        from ffncc_backends.tvm.cpu.remote import RemoteKernel, connect  # It imports TVM.

        return RemoteKernel(graph, connect(options.remote), options.target, options.threads)
    target = find_target(options.target)
    l2_bytes = machine.l2_bytes() if target.runs_here else machine.COMMON_L2_BYTES
    return CpuKernel(graph, target, options.threads or machine.default_threads(), l2_bytes, packs)


def abilities(options: Options) -> Abilities:
    if options.remote:
        from ffncc_backends.tvm.cpu.remote import connect

        target = connect(options.remote).find_target(options.target)
    else:
        target = find_target(options.target)
    return forms.abilities(target)
