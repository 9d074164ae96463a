"""The command `ffncc compile`, which builds, checks and saves."""

from pathlib import Path
from typing import Annotated

import typer

from ffncc.cli.arguments import Also, Json, print_json, print_written
from ffncc.cli.request import Request, takes_request
from ffncc.support.errors import InputError
from ffncc.support.files import Output
from ffncc.support.inputs import release
from ffncc.support.options import Options


@takes_request()
def command(
    request: Request,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Save it as an .ffn file.")] = None,
    also: Also = None,
    emit: Annotated[
        Path | None,
        typer.Option("--emit", metavar="DIR", help="Write a CUDA block that runs without ffncc installed."),
    ] = None,
    json: Json = False,
) -> None:
    """Build a block or a whole model, check it against float64, and print the IR and the report."""
    from ffncc.compiler.built import compile

    if also and not output:
        raise InputError("--also adds code to a saved block: give it with -o block.ffn")
    if emit and request.whole:
        raise InputError("--emit writes one block: give it without --whole")
    if emit:
        if request.target != "cuda" or output:
            raise InputError("--emit writes CUDA source: give it with --target cuda, and without -o")
        _emit(request, emit, json)
        return
    if output and output.suffix.lower() != ".ffn":
        raise InputError(f"{output}: a saved block's name ends in .ffn; for ONNX or C, see `ffncc export`")
    graph, settings = request.loaded, request.settings()
    if Path(request.source).suffix.lower() == ".ffn":
        release(Path(request.source).expanduser())  # A saved block may be rebuilt in place.
    if output:
        Output(output).check()
    compiled = compile(graph, **settings)
    if output:
        compiled.save(output, also or ())
    report = compiled.report
    if not (json or request.whole):
        print(f"IR before the passes\n{report.ir_before}\n\nIR after the passes\n{report.ir_after}\n")
    print_written(report, [output] if output else [], json)


def _emit(request: Request, folder: Path, json: bool) -> None:
    from ffncc.emit import emit

    files = [str(path) for path in emit(request.graph, folder, Options.parse(request.settings()))]
    if json:
        print_json({"files": files})
    else:
        print("\n".join(f"wrote {file}" for file in files))
