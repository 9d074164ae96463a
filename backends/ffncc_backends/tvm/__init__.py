"""The TVM backend: generated kernels for CPUs and NVIDIA GPUs."""

from importlib import import_module
from typing import TYPE_CHECKING, cast

from ffncc.support.errors import UnsupportedError

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from ffncc.backend import (
        Abilities,
        Backend,
        GpuCode,
        Kernel,
        Limits,
        ModelKernel,
        Portable,
        SourceBackend,
    )
    from ffncc.ir import Graph
    from ffncc.ir.model import Model
    from ffncc.runtime.image import Image
    from ffncc.runtime.targets import Target
    from ffncc.support.options import Options


def _device(options: "Options") -> "Backend":
    device = "cuda" if options.target == "cuda" else "cpu"
    return cast("Backend", import_module(f"{__name__}.{device}.backend"))


def build(graph: "Graph", options: "Options") -> "Kernel":
    return _device(options).build(graph, options)


def build_model(model: "Model", options: "Options") -> "ModelKernel":
    if options.target == "cuda":
        raise UnsupportedError(
            "a whole model compiles only for CPUs; for a GPU, use accelerate on it in PyTorch"
        )
    return _device(options).build_model(model, options)


def abilities(options: "Options") -> "Abilities":
    return _device(options).abilities(options)


def distinct_targets(sources: "Sequence[Graph | Model]", machine: str) -> "list[Target]":
    from ffncc_backends.tvm.cpu import backend

    return backend.distinct_targets(sources, machine)


def without_weights(source: "Graph | Model", options: "Options") -> "Kernel | ModelKernel":
    from ffncc_backends.tvm.cpu import backend

    return backend.without_weights(source, options)


def repack_image(machine: str) -> "Image":
    from ffncc_backends.tvm.cpu import builder

    return builder.repack_image(machine)


def attention_image(target: "Target", depth: int | None, width: int | None, precision: str) -> "Image":
    from ffncc_backends.tvm.cpu import builder

    return builder.attention_image(target, depth, width, precision)


def _gpu() -> "SourceBackend":
    return cast("SourceBackend", import_module(f"{__name__}.cuda.backend"))


def unbuilt(graph: "Graph", options: "Options") -> "Portable":
    return _gpu().unbuilt(graph, options)


def prebuilt(code: "GpuCode") -> "GpuCode":
    return _gpu().prebuilt(code)


def from_code(graph: "Graph", code: "GpuCode") -> "Kernel":
    return _gpu().from_code(graph, code)


def meter(options: "Options") -> "Callable[[float], Limits]":
    from ffncc_backends.tvm.cpu.limits import Meter

    return Meter(options.target, options.threads).measure
