"""The command `ffncc verify`, which compares the backends with float64."""

from typing import Annotated, Any

import typer

from ffncc.cli.arguments import BAD_INPUT, CHECK_FAILED, Input, Json, Residual, print_json, read_input
from ffncc.cli.request import Request, takes_request
from ffncc.cli.texts import sample_texts
from ffncc.support.errors import InputError
from ffncc.support.options import LIMIT_OPTIONS, MODEL_TOLERANCE, Options

_MOST_TEXTS = 64  # of a file, because float64 is slow


@takes_request()
def command(
    request: Request,
    input: Input = None,
    residual: Residual = None,
    against: Annotated[
        str | None,
        typer.Option("--against", metavar="SOURCE", help="The checkpoint of a saved model, if it moved."),
    ] = None,
    json: Json = False,
) -> None:
    """Compare every backend, or only --backend, with float64; or a model's answers with its limit."""
    from ffncc.compiler.verdicts import Verification
    from ffncc.compiler.verification import verify

    x, skip = read_input("--input", input), read_input("--residual", residual)
    if against and not request.is_saved_model:
        raise InputError("--against is for a saved whole model; leave it out")
    if request.whole or request.is_saved_model:
        if x is not None or skip is not None:
            raise InputError("--input and --residual are for a block; a whole model takes --text")
        settings = request.changed(Options)
        has_limit = bool(settings.keys() & LIMIT_OPTIONS)
        model: Any
        if request.is_saved:
            model = request.saved_model("text", "tolerance", *LIMIT_OPTIONS)
            settings = {name: value for name, value in settings.items() if name != "threads"} | {
                "against": against
            }
            has_limit |= model.report.promise is not None
        else:
            model = request.whole_model
            has_limit |= (request.tolerance or 0) > MODEL_TOLERANCE
        texts = (
            request.text and sample_texts(request.text, model.interface)[: None if has_limit else _MOST_TEXTS]
        )
        verification = verify(model, texts, **settings)
    else:
        verification = verify(request.graph, x, skip, **request.settings())
    if json:
        print_json(verification.to_dict())
    else:
        print(verification)
    if not verification.ok:
        measured_wrong = not isinstance(verification, Verification) or any(
            not result.ok and result.error is not None for result in verification.results
        )
        raise typer.Exit(CHECK_FAILED if measured_wrong else BAD_INPUT)
