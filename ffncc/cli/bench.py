"""The command `ffncc bench`, which races ffncc against other runtimes."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ffncc.cli import arguments as shared
from ffncc.support.errors import InputError
from ffncc.support.files import Output, atomic_write
from ffncc.support.json_output import write_json
from ffncc.support.options import DEFAULT_TOLERANCE, Options

_MOST_TOKENS = 1 << 16  # Far past where a larger batch changes the speed.


def _list_option(name: str, text: str) -> Any:
    return typer.Option(name, metavar="A,B,...", help=text)


def command(
    source: Annotated[str | None, typer.Argument(metavar="[SOURCE]", help="The block to race.")] = None,
    layer: shared.Layer = None,
    stack: shared.Stack = None,
    revision: shared.Revision = None,
    suite: Annotated[bool, typer.Option("--suite", help="Race the five standard shapes.")] = False,
    shapes: Annotated[
        str | None, _list_option("--shapes", "Of the suite, or such as gelu:1024x4096.")
    ] = None,
    tokens: Annotated[str | None, _list_option("--tokens", "Token counts. Default: 1,8,128,1024.")] = None,
    peers: Annotated[str | None, _list_option("--peers", "Such as ort,openvino; or none.")] = None,
    study: Annotated[
        str | None, typer.Option("--study", help="threads, overhead, experts, memory or compile.")
    ] = None,
    whole: Annotated[bool, typer.Option("--whole", help="Race whole models, not blocks.")] = False,
    baseline: Annotated[
        Path | None, typer.Option("--baseline", metavar="DIR", help="Also race the ffncc in this checkout.")
    ] = None,
    rounds: Annotated[int, typer.Option("--rounds", min=1, help="Turns for each contender in a cell.")] = 5,
    stack_mb: Annotated[
        int | None,
        typer.Option("--stack-mb", min=0, help="Weights to cycle through. Default: past the cache."),
    ] = None,
    backend: shared.Backend = "tvm",
    target: shared.Target = "native",
    threads: shared.Threads = None,
    tune: shared.Tune = 0,
    tolerance: shared.Tolerance = DEFAULT_TOLERANCE,
    sample: shared.Sample = None,
    gelu: shared.Gelu = "auto",
    chart: Annotated[
        Path | None, typer.Option("--chart", metavar="FILE", help="Draw the roofline as SVG.")
    ] = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print the tables as Markdown.")] = False,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Also write the JSON here.")] = None,
    as_json: shared.Json = False,
) -> None:
    """Race ffncc against the other runtimes that are installed."""
    from ffncc.bench import blocks
    from ffncc.bench import whole as models
    from ffncc.bench.chart import of_cells
    from ffncc.bench.contenders import lineup
    from ffncc.bench.stack import default_stack_bytes
    from ffncc.bench.studies import STUDIES, StudyRequest
    from ffncc.bench.suite import SUITE, TOKENS, BlockSource, shape_block
    from ffncc.support.machine import allowed_threads

    settings: dict[str, Any] = {
        "backend": backend,
        "target": target.lower(),
        "tune": tune,
        "tolerance": tolerance,
        "gelu": gelu,
    }
    if Options.parse(settings | {"threads": threads}).target == "cuda":
        raise InputError(
            "target is 'cuda', but these are CPU runtimes; see `python -m ffncc.bench.gpu_suite DIR`"
        )
    _refuse_together({"SOURCE": source, "--suite or --shapes": suite or shapes})
    _refuse_together({"--study": study, "--whole": whole, "--chart": chart})
    _refuse_together({"--study": study, "--peers": peers})
    _refuse_together({f"--study {study}": study in ("memory", "compile"), "--baseline": baseline})
    _refuse_together({"--whole": whole, "--suite or --shapes": suite or shapes})
    _refuse_together({"--whole": whole, "--sample": sample})
    _refuse_together({"--json": as_json, "--markdown": markdown})
    if not source and (layer, stack, revision) != (None, None, None):
        raise InputError("--layer, --stack and --revision choose within a SOURCE; give one, or drop them")
    for path in (chart, output):
        if path and (path.is_dir() or not path.parent.is_dir()):  # Found now, not after minutes of timing.
            raise InputError(f"{path}: cannot write it; name a file in a folder that exists")
    if sample:
        settings["sample"] = shared.read_arrays(sample)
    for path in filter(None, (chart, output)):
        if source and path.exists():
            shared.protect_source(source, revision)
        Output(path).check()
    counts = _token_counts(tokens)
    names = None if peers is None else [name for name in _items(peers.lower()) if name != "none"]
    chosen = list(map(shape_block, _items(shapes) if shapes else SUITE if suite else ()))
    if source:
        chosen = [BlockSource(source, source, {"layer": layer, "stack": stack, "revision": revision})]
    stack_bytes = default_stack_bytes() if stack_mb is None else stack_mb << 20
    method = blocks.Method(threads or allowed_threads(), stack_bytes, rounds)
    checkout = _checkout(baseline) if baseline else None

    if whole:
        sources = [source] if source else models.DEFAULT_MODELS
        found = models.race(sources, counts, settings, names, checkout, method.threads, rounds)
    elif study:
        if study not in STUDIES:
            raise InputError(f"study is {study!r}; set it to one of: {', '.join(STUDIES)}")
        found = STUDIES[study](StudyRequest(chosen, counts, settings, method, checkout))
    elif chosen:
        planned_for = {"tokens": counts[0]} if len(counts) == 1 else {}
        found = blocks.race(chosen, counts or TOKENS, lineup(settings | planned_for, names, checkout), method)
    else:
        raise InputError("nothing to race; give a SOURCE, --suite, --shapes, --study or --whole")

    if as_json:
        shared.print_json(found.data)
    else:
        print(*(table.markdown() if markdown else table for table in found.tables), sep="\n")
    if output:
        write_json(output, found.data)
    if chart:
        with atomic_write(chart) as file:
            file.write(of_cells(found.cells).encode())
    for cell in found.cells:
        cell.require_accuracy()


def _refuse_together(given: dict[str, object]) -> None:
    names = [name for name, value in given.items() if value]
    if len(names) > 1:
        raise InputError(f"{names[0]} does not go with {names[1]}; give one of them")


def _items(text: str) -> list[str]:
    return list(dict.fromkeys(text.replace(",", " ").split()))


def _token_counts(text: str | None) -> list[int]:
    items = _items(text or "")
    if not all(item.isdecimal() and len(item) < 9 and 1 <= int(item) <= _MOST_TOKENS for item in items):
        raise InputError(f"--tokens is {text!r}; give counts from 1 to {_MOST_TOKENS:,}, such as 1,128")
    return list(map(int, items))


def _checkout(folder: Path) -> Path:
    for part in ("ffncc/__init__.py", "backends/ffncc_backends"):
        if not (folder / part).exists():
            raise InputError(f"{folder}: has no {part}; give --baseline the root of a checkout of ffncc")
    return folder.resolve()
