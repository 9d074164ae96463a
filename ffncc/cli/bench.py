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
    sources: Annotated[
        list[str] | None, typer.Argument(metavar="[SOURCE]...", help="The block to race; or models.")
    ] = None,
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
    workloads: Annotated[
        str | None, _list_option("--workloads", "With --whole: such as query,passages, or generate,prompt.")
    ] = None,
    prepared: Annotated[
        Path | None,
        typer.Option("--prepared", metavar="DIR", help="With --whole: keep the peers' models here."),
    ] = None,
    llama_cpp: Annotated[
        list[Path] | None,
        typer.Option("--llama-cpp", metavar="DIR", help="With --whole: a build to race. May be repeated."),
    ] = None,
    baseline: Annotated[
        Path | None, typer.Option("--baseline", metavar="DIR", help="Also race the ffncc in this checkout.")
    ] = None,
    rounds: Annotated[
        int | None, typer.Option("--rounds", min=1, help="Turns in a cell. Default: 5; with --whole, 3.")
    ] = None,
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
        Path | None, typer.Option("--chart", metavar="FILE", help="Draw the results as SVG.")
    ] = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print the tables as Markdown.")] = False,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Also write the JSON here.")] = None,
    as_json: shared.Json = False,
) -> None:
    """Race ffncc against the other runtimes that are installed."""
    from ffncc.bench import blocks
    from ffncc.bench.chart import of_cells
    from ffncc.bench.contenders import lineup
    from ffncc.bench.stack import default_stack_bytes
    from ffncc.bench.studies import STUDIES, StudyRequest
    from ffncc.bench.suite import SUITE, TOKENS, BlockSource, shape_block
    from ffncc.bench.whole import races
    from ffncc.bench.whole.job import Job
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
    source, others = (sources[0], sources[1:]) if sources else (None, [])
    for_whole = {
        "a second SOURCE": others,
        "--workloads": workloads,
        "--prepared": prepared,
        "--llama-cpp": llama_cpp,
    }
    for name in (name for name, value in for_whole.items() if value and not whole):
        raise InputError(f"{name} goes with --whole")
    _refuse_together({"a second SOURCE": others, "--revision": revision})
    _refuse_together({"SOURCE": source, "--suite or --shapes": suite or shapes})
    _refuse_together({"--study": study, "--whole": whole})
    _refuse_together({"--study": study, "--chart": chart})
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
        for each in sources if sources and path.exists() else ():
            shared.protect_source(each, revision)
        Output(path).check()
    counts = _token_counts(tokens)
    names = None if peers is None else [name for name in _items(peers.lower()) if name != "none"]
    chosen = list(map(shape_block, _items(shapes) if shapes else SUITE if suite else ()))
    if source:
        chosen = [BlockSource(source, source, {"layer": layer, "stack": stack, "revision": revision})]
    stack_bytes = default_stack_bytes() if stack_mb is None else stack_mb << 20
    method = blocks.Method(threads or allowed_threads(), stack_bytes, rounds or (3 if whole else 5))
    checkout = _checkout(baseline) if baseline else None

    if whole:
        wanted = _items((workloads or "").lower())
        job = Job(settings, method.threads, method.rounds, wanted, counts, names, checkout, llama_cpp or ())
        found = races.race(sources or races.DEFAULT_MODELS, revision, prepared, job)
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
        drawn = races.chart(found.cells, job) if whole else of_cells(found.cells)
        with atomic_write(chart) as file:
            file.write(drawn.encode())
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
