"""The command `ffncc export`, which writes an ONNX model or a C library."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from ffncc.cli.arguments import Also, Json, print_written
from ffncc.cli.request import Request, takes_request
from ffncc.support.errors import InputError


class ExportFormat(StrEnum):
    ONNX = "onnx"
    C = "c"


@takes_request("arch")
def command(
    request: Request,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The .onnx file, or the C library's folder.")
    ],
    format: Annotated[ExportFormat, typer.Option("--format", case_sensitive=False)] = ExportFormat.ONNX,
    rank: Annotated[
        int | None, typer.Option("--rank", help="ONNX: 3 for (batch, sequence, d), the default, or 2.")
    ] = None,
    name: Annotated[str | None, typer.Option("--name", help="C: the library's name. Default: ffn.")] = None,
    also: Also = None,
    json: Json = False,
) -> None:
    """Write a checked block or whole model as an ONNX model or as a C library."""
    by_format: dict[ExportFormat, dict[str, Any]] = {
        ExportFormat.ONNX: {"rank": rank},
        ExportFormat.C: {"name": name, "also": also or None},
    }
    given = {kind: {k: v for k, v in own.items() if v is not None} for kind, own in by_format.items()}
    extras = given.pop(format)
    for kind, stray in given.items():
        if stray:
            raise InputError(f"--{next(iter(stray))} goes with --format {kind}")
    if format is ExportFormat.C:
        from ffncc.compiler.built import compile

        compiled = compile(request.loaded, **request.settings())
        print_written(compiled.report, compiled.export_c(output, **extras), json)
    else:
        from ffncc.compiler.export import export_onnx

        print_written(export_onnx(request.loaded, output, **extras, **request.settings()), [output], json)
