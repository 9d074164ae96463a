"""The command `ffncc run`, which computes the output for an input."""

import dataclasses
import io
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ffncc.cli.arguments import Input, Json, Residual, format_array, print_json, read_input
from ffncc.cli.request import Request, takes_request
from ffncc.support.errors import InputError
from ffncc.support.files import Output, atomic_write
from ffncc.support.inputs import protect

if TYPE_CHECKING:
    from ffncc.ir import Array, Graph


@takes_request()
def command(
    request: Request,
    input: Input = None,
    residual: Residual = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Save the result as .npy, or .npz for tags.")
    ] = None,
    trace: Annotated[bool, typer.Option("--trace", help="Also print each node's float64 value.")] = False,
    prompt: Annotated[
        str | None, typer.Option("--prompt", help="A text to continue, or one to put before each to embed.")
    ] = None,
    prompt_name: Annotated[
        str | None, typer.Option("--prompt-name", help="An embedder's own prompt.")
    ] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Send the prompt as a user's message.")] = False,
    max_new_tokens: Annotated[int | None, typer.Option("--max-new-tokens", help="Default: 256.")] = None,
    temperature: Annotated[float | None, typer.Option("--temperature", help="0 is greedy.")] = None,
    top_k: Annotated[int | None, typer.Option("--top-k", help="Draw from so many tokens; 0 is all.")] = None,
    top_p: Annotated[
        float | None, typer.Option("--top-p", help="Draw from this share of the chances.")
    ] = None,
    repetition_penalty: Annotated[
        float | None, typer.Option("--repetition-penalty", help="1 is none.")
    ] = None,
    seed: Annotated[int | None, typer.Option("--seed", help="Make the draws repeatable.")] = None,
    stop: Annotated[
        list[str] | None, typer.Option("--stop", help="End before this text. Repeatable.")
    ] = None,
    json: Json = False,
) -> None:
    """Run a block on --input, or a whole model on --text or --prompt. Either may be a saved .ffn file."""
    embedding = _given(prompt=prompt, prompt_name=prompt_name)
    generation = _given(
        chat=chat,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        repetition_penalty=repetition_penalty,
        seed=seed,
        stop=stop or None,
    )
    if request.whole or request.is_saved_model or (input is None and (request.text or prompt is not None)):
        _refuse(_given(input=input, residual=residual, trace=trace), "a block, and not a whole model")
        _run_model(request, output, json, embedding, generation)
    elif input is None:
        raise InputError("give --input for a block, or --text or --prompt for a whole model")
    else:
        _refuse(embedding | generation, "a whole model, and not a block")
        _run_block(request, input, residual, output, trace, json)


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None and value is not False}


def _refuse(given: dict[str, Any], purpose: str) -> None:
    for name in given:
        raise InputError(f"--{name.replace('_', '-')} is for {purpose}; leave it out")


def _run_model(
    request: Request, output: Path | None, json: bool, embedding: dict[str, Any], generation: dict[str, Any]
) -> None:
    from ffncc.cli.run_model import answer_file, check_request, continue_prompt
    from ffncc.runtime.model import VERBS

    text, prompt = request.text, embedding.get("prompt")
    if text:
        protect(text)
    request = dataclasses.replace(request, whole=True, text=None)  # The texts are to run, and no sample.
    model = request.saved_model() if request.is_saved else None
    interface = (model or request.whole_model).interface
    check_request(interface, request.source, text, prompt, output)
    if VERBS[interface.task] != "generate":
        _refuse(generation, "a language model")
    if VERBS[interface.task] != "encode":
        _refuse(_given(prompt_name=embedding.get("prompt_name")), "an embedder")
    if model is None:
        from ffncc.compiler.built import compile

        model = compile(request.whole_model, **request.settings())
    if text:
        answer_file(model, text, output, json, **embedding)
    else:
        continue_prompt(model, embedding["prompt"], generation.pop("chat", False), json, **generation)


def _run_block(
    request: Request, input: str, residual: str | None, output: Path | None, trace: bool, json: bool
) -> None:
    import numpy as np

    x, skip = read_input("--input", input), read_input("--residual", residual)
    nodes = []
    if request.is_saved:
        if trace:
            raise InputError(f"{request.source}: is already compiled, so --trace does not apply to it")
        y = request.load_saved()(x, skip)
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
        print(f"{text}\n    {format_array(value, '    ')}")
    print(f"wrote {output}, of shape {y.shape}" if output else format_array(y))


def _trace(graph: "Graph", rows: "list[Array]", batch: tuple[int, ...]) -> list[tuple[str, "Array"]]:
    from ffncc.ir.reference import trace
    from ffncc.ir.text import format_node

    graph = graph.expanded()
    values, names = trace(graph, *rows), graph.value_names
    return [(format_node(n, names), values[n].reshape(*batch, *values[n].shape[1:])) for n in graph.nodes]
