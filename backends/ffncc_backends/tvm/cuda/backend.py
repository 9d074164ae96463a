"""The backend for target "cuda". Writing its kernels' source takes none of NVIDIA's packages."""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ffncc.backend import Abilities, GpuCode, Kernel
from ffncc.ir import Array, Graph, Precision, Weight
from ffncc.support.errors import UnsupportedError
from ffncc.support.options import Options
from ffncc_backends.tvm.cuda.plan import ROUNDED
from ffncc_backends.tvm.cuda.sources import arch_named, shared_limit_of, sources_for


class UnbuiltKernel:
    """A block for a GPU that this machine lacks, which can be saved but not called."""

    runs_here = False

    def __init__(self, graph: Graph, options: Options) -> None:
        arch, self._weights = options.arch and arch_named(options.arch), list(graph.weights)
        self.code = GpuCode(sources_for(graph, shared_limit_of(arch)), arch)

    def __call__(self, *inputs: Array) -> Sequence[Array]:
        raise UnsupportedError(
            f"this machine has no {self.code.arch} GPU; save the block, and load it on one"
        )

    def describe(self) -> dict[str, str]:
        return {"device": self.code.arch or "any GPU", "kernels": str(len(self.code.sources))}

    def unpack(self) -> list[Weight]:
        return self._weights


unbuilt = UnbuiltKernel


def build(graph: Graph, options: Options) -> Kernel:
    """Builds for the current GPU. With an `arch` that no GPU here has, it only generates source."""
    try:
        with _needing_the_extra():
            from ffncc_backends.tvm.cuda.driver import current_gpu
        gpu = current_gpu()
    except UnsupportedError:
        if not options.arch:
            raise
        return unbuilt(graph, options)
    if options.arch and arch_named(options.arch) != gpu.arch:
        return unbuilt(graph, options)
    return from_code(graph, GpuCode(sources_for(graph, gpu.shared_limit)))


def prebuilt(code: GpuCode) -> GpuCode:
    with _needing_the_extra():
        from ffncc_backends.tvm.cuda.nvrtc import cubins_for
    assert code.arch
    return dataclasses.replace(code, cubins=cubins_for(code.sources, code.arch))


def from_code(graph: Graph, code: GpuCode) -> Kernel:
    with _needing_the_extra():
        from ffncc_backends.tvm.cuda.driver import current_gpu
        from ffncc_backends.tvm.cuda.kernel import CudaKernel
    kernel = CudaKernel(graph, current_gpu(), code)
    kernel.load()
    return kernel


def abilities(options: Options) -> Abilities:
    return Abilities({Precision(ROUNDED, ROUNDED): 1 / 6})


@contextmanager
def _needing_the_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise UnsupportedError(
            f"target 'cuda' needs {error.name}; install it with: pip install 'ffncc[cuda]'"
        ) from error
