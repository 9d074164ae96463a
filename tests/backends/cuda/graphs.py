"""Graphs as the CUDA backend gets them."""

import json
from types import SimpleNamespace

from ffncc.backend import GpuCode
from ffncc.ir import Format, Precision
from ffncc.ir.record import to_record
from ffncc.ir.reference import evaluate
from ffncc.passes import pipeline
from ffncc.passes.driver import run_passes
from ffncc.passes.quantize import Rounding
from ffncc_backends.tvm.cuda.codegen import generate
from ffncc_backends.tvm.cuda.kernel import CudaKernel
from ffncc_backends.tvm.cuda.launch import KernelSpec
from ffncc_backends.tvm.cuda.plan import Buffer, LaunchPlan, plans_for, pointers, without_weights
from ffncc_backends.tvm.cuda.schedules import ESTIMATED_TILE, Schedules
from ffncc_backends.tvm.cuda.sequence import LaunchSequence
from tests.blocks import make_inputs, run, worst_error

BFLOAT16 = Precision(Format("bfloat16"), Format("bfloat16"))
GENERATED = {}


def lowered(graph, precision=None):
    """With a `precision`, every matrix but a router's is rounded to it."""
    names = tuple(matmul.w.name for matmul in graph.matmuls if matmul.w.name != "router")
    roundings = (Rounding(names, precision),) if precision else ()
    return run_passes(graph, pipeline("auto", 0, roundings))[-1].graph


def plan_of(graph, precision=None):
    return LaunchPlan(without_weights(lowered(graph, precision)))


class LazySources(dict):
    """Generates only the kernels that a test launches."""

    def __init__(self, graph, generate):
        super().__init__(
            {spec.name: spec for plan in plans_for(graph) for spec in KernelSpec.every(plan, 1 << 20)}
        )
        self.generate, self.record = generate, json.dumps(to_record(graph))

    def __getitem__(self, name):
        if (key := (self.generate, self.record, name)) not in GENERATED:
            GENERATED[key] = self.generate(super().__getitem__(name))
        return GENERATED[key]


def kernel_for(graph, gpu, generate=generate, ours=True):
    """`graph` has been lowered. With `ours`, no matmul goes to cuBLASLt; without, the defaults hold."""
    kernel = CudaKernel(graph, gpu, GpuCode(LazySources(graph, generate)))
    for program in (kernel, *kernel.narrow.values()) if ours else ():
        use_our_tiles(program.schedules)
    return kernel


def use_our_tiles(schedules):
    for schedule in schedules.chosen.values():
        schedule.update({knob: ESTIMATED_TILE for knob in schedule if knob.startswith("tile")})


def default_call(plan, tokens, dtype, ours=True):
    gpu = SimpleNamespace(name="Large", shared_limit=227 << 10, processors=132)
    names = [spec.name for spec in KernelSpec.every(plan, 1 << 20)]
    schedules = Schedules(plan, [tokens], names, gpu)
    if ours:
        use_our_tiles(schedules)
    weights = {each: 0 for step in plan.steps for each in pointers(step) if not isinstance(each, Buffer)}
    return LaunchSequence(plan, schedules.tiling(tokens), weights, tokens, [dtype] * len(plan.ports))


def error_of(kernel, graph, tokens):
    x, residual = make_inputs(graph, tokens)
    return worst_error(run(kernel, x, residual), evaluate(graph, x, residual))


def force(kernel, tokens, tile, splits=1):
    """That tile for every product, and so many splits for each that can have them."""
    schedule = {
        knob: tile if knob.startswith("tile") else splits if splits in values else values[0]
        for knob, values in kernel.choices(tokens).items()
    }
    kernel.set_schedule(tokens, schedule)
