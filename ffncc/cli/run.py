"""The command `ffncc run`, which computes the output for an input."""

import io
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ffncc.cli.arguments import Input, Json, Residual, print_json, read_input
from ffncc.cli.request import Request, takes_request
from ffncc.support.errors import InputError
from ffncc.support.files import Output, atomic_write
from ffncc.support.inputs import protect

if TYPE_CHECKING:
    from ffncc.ir import Array, Graph
    from ffncc.runtime.compiled import Compiled

_PRINTED_IN_FULL = 64  # numbers


@takes_request()
def command(
    request: Request,
    input: Input,
    residual: Residual = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Save the result as .npy.")] = None,
    trace: Annotated[bool, typer.Option("--trace", help="Also print each node's float64 value.")] = False,
    json: Json = False,
) -> None:
    """Run a block, or a saved .ffn file, on an input."""
    import numpy as np

    x, skip = read_input("--input", input), read_input("--residual", residual)
    nodes = []
    if Path(request.source).suffix.lower() == ".ffn":
        y = _load_saved(request, trace)(x, skip)
    else:
        from ffncc.compiler.built import compile

        graph = request.graph
        rows = graph.ports.rows(x, skip)[1]
        settings = request.settings()
        if output:
            Output(output).check()
        y = compile(graph, **settings)(x, skip)
        nodes = _trace(graph, rows, y.shape[:-1]) if trace else []
    if output:
        np.save(content := io.BytesIO(), y)  # Writing to a file itself, NumPy would not say why that failed.
        with atomic_write(output) as file:
            file.write(content.getbuffer())
    if json:
        result: dict[str, Any] = {"shape": y.shape} | ({"file": str(output)} if output else {"y": y.tolist()})
        steps = [{"node": text, "value": value.tolist()} for text, value in nodes]
        print_json(result | ({"trace": steps} if trace else {}))
        return
    for text, value in nodes:
        print(f"{text}\n    {_format(value, '    ')}")
    print(f"wrote {output}, of shape {y.shape}" if output else _format(y))


def _load_saved(request: Request, trace: bool) -> "Compiled":
    from ffncc.runtime.load import load_compiled

    unused = [name for name in request.changed(Request) if name not in ("source", "threads")]
    if unused := unused + ["trace"] * trace:
        raise InputError(f"{request.source}: is already compiled, so --{unused[0]} does not apply to it")
    protect(request.source)
    return load_compiled(request.source, threads=request.threads)


def _trace(graph: "Graph", rows: "list[Array]", batch: tuple[int, ...]) -> list[tuple[str, "Array"]]:
    from ffncc.ir.reference import trace
    from ffncc.ir.text import format_node

    graph = graph.expanded()
    values, names = trace(graph, *rows), graph.value_names
    return [(format_node(n, names), values[n].reshape(*batch, *values[n].shape[1:])) for n in graph.nodes]


def _format(values: "Array", indent: str = "") -> str:
    import numpy as np

    return np.array2string(
        values,
        100,
        separator=", ",
        prefix=indent,
        threshold=_PRINTED_IN_FULL,
        formatter={"all": "{:.8g}".format},
    )
