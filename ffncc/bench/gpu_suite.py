"""Writes the GPU suite as one small folder, for a machine that has PyTorch and no TVM or network."""

import argparse
import shlex
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import ffncc
from ffncc.bench.gpu import shape, shipped
from ffncc.bench.suite import shape_spec
from ffncc.emit.archive import source_archive
from ffncc.emit.files import PROGRAM, write_folder
from ffncc.emit.writing import saved_unbuilt
from ffncc.ir import Graph
from ffncc.ir.record import to_record
from ffncc.support.errors import Error
from ffncc.support.options import Options

# Those that matter most come first, and so does bfloat16: nearly all GPU models are large, and 16-bit.
SHAPES = ("swiglu:4096x14336", "bert", "llama-1b", "smollm2", "minilm", "transformer")
DTYPES = ("bfloat16", "float32")
_EXPERTS = {"count": 5, "top_k": 2, "score": "softmax", "normalize": True}
# Small blocks whose sizes leave every tile an edge.
CHECKS = {
    "check-bfloat16": shape_spec("swiglu:201x333:bfloat16"),
    "check-float32": shape_spec("gelu:200x328:float32"),
    "check-experts": shape_spec("swiglu:72x136:float16") | {"experts": _EXPERTS},
}


def write(folder: Path, shapes: Sequence[str], arch: str | None) -> None:
    from ffncc.pytorch.finding.discover import discover  # It says so if PyTorch is missing.

    from ffncc.bench.gpu import checks  # isort: skip

    options = Options(target="cuda", arch=arch)
    raced = {
        f"{each.replace(':', '-')}-{dtype}": shape_spec(each) | {"dtype": dtype}
        for each in shapes
        for dtype in DTYPES
    }
    contents = {shape.SAVED: saved_unbuilt(ffncc.load(next(iter(CHECKS.values()))), options)[0]}

    def graphs() -> Iterator[Graph]:
        for rank, (name, spec) in enumerate((CHECKS | raced).items()):
            described = shape.SuiteBlock(rank, name, name in raced, to_record(ffncc.load(spec)))
            contents[f"{name}/{shape.FILE}"] = described.to_bytes()
            print(f"writing {name}", flush=True)
            yield described.graph()
        for dtype in shape.MODEL_DTYPES:
            yield from (site.graph for [site] in discover(checks.small_model(dtype), False)[0])

    sources = shipped.archive_files(graphs(), options)
    contents[PROGRAM] = source_archive(sources, {shipped.NAME: shipped.__name__})
    write_folder(folder, contents)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m ffncc.bench.gpu_suite", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--arch", help="leave out the tiles that this architecture cannot hold")
    parser.add_argument("--shapes", nargs="+", default=SHAPES)
    request = parser.parse_args(arguments)
    try:
        write(request.folder, request.shapes, request.arch)
    except Error as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    print(f"on the GPU's machine, run: python {shlex.quote(str(request.folder / PROGRAM))}")
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
