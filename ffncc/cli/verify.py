"""The command `ffncc verify`, which compares the backends with float64."""

import typer

from ffncc.cli.arguments import BAD_INPUT, CHECK_FAILED, Input, Json, Residual, print_json, read_input
from ffncc.cli.request import Request, takes_request
from ffncc.cli.texts import sample_texts
from ffncc.support.errors import InputError
from ffncc.support.options import Options

_MOST_TEXTS = 64  # of a file, because float64 is slow


@takes_request()
def command(request: Request, input: Input = None, residual: Residual = None, json: Json = False) -> None:
    """Compare every backend, or only --backend, with float64."""
    from ffncc.compiler.verification import verify

    x, skip = read_input("--input", input), read_input("--residual", residual)
    if request.whole or request.is_saved_model:
        if x is not None or skip is not None:
            raise InputError("--input and --residual are for a block; a whole model takes --text")
        model = request.saved_model("text", "tolerance") if request.is_saved else request.whole_model
        settings = request.changed(Options)
        if request.is_saved:
            settings.pop("threads", None)
        texts = request.text and sample_texts(request.text, model.interface)[:_MOST_TEXTS]
        verification = verify(model, texts, **settings)
    else:
        verification = verify(request.graph, x, skip, **request.settings())
    if json:
        print_json(verification.to_dict())
    else:
        print(verification)
    if not verification.ok:
        measured_wrong = any(not result.ok and result.error is not None for result in verification.results)
        raise typer.Exit(CHECK_FAILED if measured_wrong else BAD_INPUT)
