"""The command `ffncc explain`, which writes an HTML page on a compile."""

from pathlib import Path
from typing import Annotated

import typer

from ffncc.cli.arguments import Json, print_written
from ffncc.cli.request import Request, takes_request
from ffncc.support.files import Output, atomic_write

_SIGNATURE = rb"\A<!doctype html>.{0,1024}<title>ffncc: "


@takes_request()
def command(
    request: Request,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The page to write. Default: report.html.")
    ] = None,
    json: Json = False,
) -> None:
    """Write an HTML page on what the compiler did, and why."""
    from ffncc.explain import explain, explain_model
    from ffncc.ir.model import Model

    loaded, settings = request.loaded, request.settings()
    path = output or Path("report.html")
    target = Output(path, _SIGNATURE, named=output is not None)
    target.check()
    words = request.batch.words if request.batch else ()
    page, report = (
        explain_model(loaded, **settings) if isinstance(loaded, Model) else explain(loaded, words, **settings)
    )
    with atomic_write(target) as file:
        file.write(page.encode())
    print_written(report, [path], json)
