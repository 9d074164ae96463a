"""The CPU side of the TVM backend."""

import dataclasses
from collections.abc import Sequence

from ffncc.backend import Abilities
from ffncc.ir import Graph
from ffncc.ir.model import Attend, Model
from ffncc.runtime.targets import TARGETS, Target, find_target
from ffncc.support import machine
from ffncc.support.errors import UnsupportedError
from ffncc.support.options import Options
from ffncc_backends.tvm.cpu import forms
from ffncc_backends.tvm.cpu.attention_layout import attention_form, attention_times
from ffncc_backends.tvm.cpu.kernel import CpuKernel
from ffncc_backends.tvm.cpu.model_kernel import CpuModel


def build(graph: Graph, options: Options) -> CpuKernel:
    if options.remote:
        from ffncc_backends.tvm.cpu.remote import RemoteKernel, connect  # It imports TVM.

        return RemoteKernel(graph, connect(options.remote), options.target, options.threads)
    return CpuKernel(graph, *_device(options))


def build_model(model: Model, options: Options) -> CpuModel:
    if options.remote:
        raise UnsupportedError(
            "remote is for single blocks; for a model, set target and run its saved file there"
        )
    return CpuModel(model, *_device(options))


def without_weights(source: Graph | Model, options: Options) -> CpuKernel | CpuModel:
    if isinstance(source, Model):
        return CpuModel(source, *_device(options), packs=False)
    return CpuKernel(source, *_device(options), packs=False)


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


def distinct_targets(sources: Sequence[Graph | Model], machine: str) -> list[Target]:
    """The fewest targets that give each usual CPU of `machine` its best instructions for `sources`."""
    graphs = [graph for each in sources for graph in (each.graphs if isinstance(each, Model) else [each])]
    graphs += [graph.guard.exact for graph in graphs if graph.guard]
    steps = [step for each in sources if isinstance(each, Model) for step in each.steps]

    def code(target: Target) -> tuple[object, ...]:
        products = (forms.choose_form(target, matmul) for graph in graphs for matmul in graph.matmuls)
        attention = (attention_form(target, step.precision) for step in steps if isinstance(step, Attend))
        return target.lanes, *products, *attention

    # Of targets with the same code the last is kept, which has the fewest features.
    return list(
        {code(each): each for each in TARGETS.values() if each.machine == machine and each.features}.values()
    )
