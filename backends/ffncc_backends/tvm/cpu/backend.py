"""The CPU side of the TVM backend."""

import dataclasses

from ffncc.backend import Abilities
from ffncc.ir import Graph
from ffncc.ir.model import Model
from ffncc.runtime.targets import Target, find_target
from ffncc.support import machine
from ffncc.support.errors import UnsupportedError
from ffncc.support.options import Options
from ffncc_backends.tvm.cpu import forms
from ffncc_backends.tvm.cpu.attention_layout import attention_times
from ffncc_backends.tvm.cpu.kernel import CpuKernel
from ffncc_backends.tvm.cpu.model_kernel import CpuModel


def build(graph: Graph, options: Options, packs: bool = True) -> CpuKernel:
    if options.remote:
        from ffncc_backends.tvm.cpu.remote import RemoteKernel, connect  # It imports TVM.

        return RemoteKernel(graph, connect(options.remote), options.target, options.threads)
    return CpuKernel(graph, *_device(options), packs)


def build_model(model: Model, options: Options, packs: bool = True) -> CpuModel:
    if options.remote:
        raise UnsupportedError(
            "remote is for single blocks; for a model, set target and run its saved file there"
        )
    return CpuModel(model, *_device(options), packs)


def _device(options: Options) -> tuple[Target, int, int]:
    """The target, the number of threads, and the bytes of a core's second cache."""
    target = find_target(options.target)
    l2_bytes = machine.l2_bytes() if target.runs_here else machine.COMMON_L2_BYTES
    return target, options.threads or machine.default_threads(), l2_bytes


def abilities(options: Options) -> Abilities:
    if options.remote:
        from ffncc_backends.tvm.cpu.remote import connect

        target = connect(options.remote).find_target(options.target)
    else:
        target = find_target(options.target)
    return dataclasses.replace(forms.abilities(target), attention=attention_times(target))
