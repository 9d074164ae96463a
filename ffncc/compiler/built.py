"""Defines `compile` and its result, a compiled block that can also be saved and exported."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, overload

from ffncc.backend import Kernel, Portable, source_backend
from ffncc.compiler.build import build, build_checked
from ffncc.compiler.bundle import bundle
from ffncc.compiler.c_library import export_c
from ffncc.compiler.model import BuiltModel, compile_model
from ffncc.compiler.roofline import RooflineMeter
from ffncc.compiler.save import add_block, add_gpu_block
from ffncc.ir import Graph
from ffncc.ir.model import Model
from ffncc.ir.record import to_record
from ffncc.runtime.compiled import Compiled
from ffncc.runtime.container import Header, Writer
from ffncc.runtime.report import Report
from ffncc.support.errors import InputError, needing_memory
from ffncc.support.options import Options


class Built(Compiled):
    """A compiled block that can also be saved and exported.

    `record` is the planned graph without its weights' values, which only `kernel` holds.
    """

    def __init__(self, kernel: Kernel, planned: Graph, report: Report, options: Options) -> None:
        super().__init__(kernel, planned.ports, report, options)
        self.record = to_record(planned)

    def roofline_meter(self) -> RooflineMeter:
        return RooflineMeter(self.kernel, self.record, self.report, self.options)

    @needing_memory("saving the block")
    def save(self, path: str | os.PathLike[str], also: Sequence[str] = ()) -> None:
        writer = Writer()
        writer.write(path, self.add_to(writer, also))

    def add_to(self, writer: Writer, also: Sequence[str] = ()) -> Header:
        """Adds the block's sections to a file, and gives the header that `open_saved` takes."""
        if not isinstance(kernel := self.kernel, Portable):
            return add_block(writer, bundle(self, self.record, also))
        if also:
            raise InputError(
                "also: adds CPU targets to a CPU's block; one for CUDA runs on any GPU without it"
            )
        code = source_backend().prebuilt(kernel.code)
        return add_gpu_block(writer, self.record, kernel.unpack(), self.report, code)

    @needing_memory("exporting the block")
    def export_c(
        self, folder: str | os.PathLike[str], name: str = "ffn", also: Sequence[str] = ()
    ) -> list[Path]:
        return export_c(bundle(self, self.record, also), folder, name)


@overload
def compile(graph: Graph, **settings: Any) -> Built: ...
@overload
def compile(graph: Model, **settings: Any) -> BuiltModel: ...
def compile(graph: Graph | Model, **settings: Any) -> Built | BuiltModel:
    """Builds a block or a whole model, and checks it against float64. `Options` lists the settings."""
    if isinstance(graph, Model):
        return compile_model(graph, settings)
    options = Options.parse(settings)
    planned, kernel, report = build_checked(graph, options, lambda lowered: build(lowered, options))
    return Built(kernel, planned.graph, report, options)
