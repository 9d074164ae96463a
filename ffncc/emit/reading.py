"""Builds and checks the block of an emitted folder."""

import dataclasses
import os
from pathlib import Path

from ffncc.backend import GpuCode, Kernel, Tunable, source_backend
from ffncc.compiler.build import adopt_narrow, check
from ffncc.compiler.check import Reference
from ffncc.emit.files import BLOCK, PROGRAM, reading_part
from ffncc.emit.migrations import MANIFEST, read_first_release
from ffncc.ir import Activation, Graph, Node, Quantize
from ffncc.ir.record import from_record
from ffncc.passes.fuse import fuse
from ffncc.runtime.compiled import Compiled
from ffncc.runtime.container import reading
from ffncc.runtime.gpu import on_this_gpu, stored_code, stored_weights
from ffncc.runtime.load import block_header, is_for_gpu
from ffncc.runtime.report import Report
from ffncc.support.errors import AccuracyError, InputError, UnsupportedError
from ffncc.support.inputs import protect
from ffncc.support.options import Options
from ffncc.tuning import recall


def is_emitted(folder: Path) -> bool:
    return (folder / BLOCK).exists() or (folder / MANIFEST).exists()


def load(folder: str | os.PathLike[str]) -> Compiled:
    """Builds an emitted block for the current GPU, applies any tuning records, and checks it."""
    return EmittedFolder(Path(folder)).compile()


class EmittedFolder:
    """A folder that `emit` wrote. Its kernels are code, so take one only from whom you trust."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._code: GpuCode | None = None
        if (folder / MANIFEST).exists() and not (folder / BLOCK).exists():
            self.graph, self.report = read_first_release(folder)
        else:
            protect(folder / BLOCK)
            with reading(folder / BLOCK) as file:
                if not is_for_gpu(header := block_header(file)):
                    raise InputError(f"{file.path}: is for CPUs; open it with ffncc.load_compiled")
                self.report = Report.from_dict(header["report"])
                self.graph = from_record(header["graph"], stored_weights(file, header), self.report.name)
                self._code = stored_code(file, header["builds"][0])
        self.exact = _exact(self.graph.expanded())

    def compile(self) -> Compiled:
        kernel = self._kernel()
        assert isinstance(kernel, Tunable)
        recall(kernel)
        reference, tolerance = Reference(self.exact), self.report.tolerance
        result = check(reference, kernel, tolerance)
        if not result.ok:
            raise AccuracyError(
                f"{self.folder}: has an error of {result.error:.2e} on this GPU, "
                f"past the tolerance of {tolerance:g}"
            )
        report = on_this_gpu(self.report, kernel, adopt_narrow(reference, kernel, tolerance)[1])
        report = dataclasses.replace(report, error=result.error, measured_on=reference.label)
        return Compiled(kernel, self.graph.ports, report, Options(target="cuda", tolerance=tolerance))

    def _kernel(self) -> Kernel:
        if self._code:  # The source that the user sees, and may have edited, is what is built.
            files = {name: self.folder / f"{name}.cu" for name in self._code.sources}
            sources = {name: _read_text(file) for name, file in files.items() if file.exists()}
            return source_backend().from_code(self.graph, GpuCode({**self._code.sources, **sources}))
        try:  # The first release's kernels take other arguments, so its graph is compiled again.
            return source_backend().build(fuse(self.graph.expanded())[0], Options(target="cuda"))
        except ImportError as error:
            raise UnsupportedError(
                f"{self.folder}: is from ffncc 0.1.0; without TVM, import ffncc from the {PROGRAM} in it"
            ) from error


def _exact(graph: Graph) -> Graph:
    """Returns the graph with the same weights, but nothing else rounded or approximated."""

    def exact(_: Node, node: Node) -> Node:
        if isinstance(node, Activation):
            return dataclasses.replace(node, form=None)
        return node.x if isinstance(node, Quantize) else node

    return graph.mapped(exact)


def _read_text(path: Path) -> str:
    with reading_part(path):
        return path.read_text(encoding="utf-8-sig")
