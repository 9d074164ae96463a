"""The command `ffncc verify`, which compares the backends with float64."""

import typer

from ffncc.cli.arguments import BAD_INPUT, CHECK_FAILED, Input, Json, Residual, print_json, read_input
from ffncc.cli.request import Request, takes_request


@takes_request()
def command(request: Request, input: Input = None, residual: Residual = None, json: Json = False) -> None:
    """Compare every backend, or only --backend, with float64."""
    from ffncc.compiler.verification import verify

    x, skip = read_input("--input", input), read_input("--residual", residual)
    verification = verify(request.graph, x, skip, **request.settings())
    if json:
        print_json(verification.to_dict())
    else:
        print(verification)
    if not verification.ok:
        measured_wrong = any(not result.ok and result.error is not None for result in verification.results)
        raise typer.Exit(CHECK_FAILED if measured_wrong else BAD_INPUT)
