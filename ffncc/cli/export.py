"""`ffncc export`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from ffncc.cli.arguments import Json, print_written
from ffncc.cli.request import Request, takes_request


class Format(StrEnum):
    ONNX = "onnx"
    C = "c"


@takes_request("backend", "arch")
def command(
    request: Request,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The .onnx file, or the C library's folder.")
    ],
    format: Annotated[Format, typer.Option("--format", case_sensitive=False)] = Format.ONNX,
    rank: Annotated[
        int, typer.Option("--rank", help="ONNX input axes: 3 (batch, sequence, d) or 2 (tokens, d).")
    ] = 3,
    json: Json = False,
) -> None:
    """Write a checked block as an ONNX model or as a C library."""
    from ffncc.export import export_onnx

    report = export_onnx(request.graph(), output, rank=rank, **request.settings())
    print_written(report, output, json)
