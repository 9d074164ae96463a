"""Writes an emitted folder."""

from pathlib import Path

from ffncc.backend import GpuCode, Portable, source_backend
from ffncc.compiler.build import build_checked
from ffncc.compiler.save import add_gpu_block
from ffncc.emit.archive import source_archive
from ffncc.emit.files import BLOCK, PROGRAM, write_folder
from ffncc.ir import Graph
from ffncc.ir.record import to_record
from ffncc.runtime.container import Writer
from ffncc.support.errors import InputError
from ffncc.support.options import Options


def emit(graph: Graph, folder: Path, options: Options) -> list[Path]:
    """Writes the block, its kernels' source, and the program that runs it."""
    block, code = saved_unbuilt(graph, options)
    sources = {f"{name}.cu": source.encode() for name, source in code.sources.items()}
    return write_folder(folder, {**sources, BLOCK: block, PROGRAM: source_archive()})


def saved_unbuilt(graph: Graph, options: Options) -> tuple[bytes, GpuCode]:
    """Returns a saved block that holds its kernels only as source, which takes none of NVIDIA's packages."""
    if options.backend != "tvm" or options.tune:
        raise InputError(
            "--emit builds nothing, so leave out --backend and --tune; tune on the GPU's machine"
        )
    planned, kernel, report = build_checked(
        graph, options, lambda each: source_backend().unbuilt(each, options)
    )
    assert isinstance(kernel, Portable)
    writer = Writer()
    header = add_gpu_block(writer, to_record(planned.graph), kernel.unpack(), report, kernel.code)
    return b"".join(writer.parts(header)), kernel.code
