"""The command `ffncc accelerate`, which writes a faster ONNX model."""

import dataclasses
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from ffncc.cli import arguments as a
from ffncc.support.errors import InputError
from ffncc.support.inputs import AnyPath
from ffncc.support.options import DEFAULT_TOLERANCE, Options
from ffncc.whole_model import ONNX_FILES, find_onnx_file


def command(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="An .onnx file, or a folder or hub model that has one.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder for the model and its library.")],
    tolerance: a.Tolerance = DEFAULT_TOLERANCE,
    quality: a.Quality = None,
    min_cosine: a.MinCosine = None,
    max_logit_error: a.MaxLogitError = None,
    max_kl: a.MaxKl = None,
    sample: Annotated[
        Path | None, typer.Option("--sample", help="Real inputs to plan on: an .npz, by the model's names.")
    ] = None,
    text: a.Text = None,
    tokenizer: Annotated[
        str | None,
        typer.Option(
            "--tokenizer", help="For texts: a tokenizer.json, its folder or a hub id. Default: the model's."
        ),
    ] = None,
    also: a.Also = None,
    target: Annotated[
        str, typer.Option("--target", help="A CPU that this one can stand in for.")
    ] = Options.target,
    threads: a.Threads = None,
    tune: a.Tune = 0,
    gelu: a.Gelu = Options.gelu,
    tokens: a.Tokens = None,
    json: a.Json = False,
) -> None:
    """Write a faster ONNX model, and the library that ONNX Runtime needs to run it."""
    from ffncc.frontends import source_kind
    from ffncc.hosts.text import TextSample, open_tokenizer
    from ffncc.onnxruntime import write_accelerated

    if text and sample:
        raise InputError("give --sample or --text, and not both")
    limits = {
        "quality": quality,
        "min_cosine": min_cosine,
        "max_logit_error": max_logit_error,
        "max_kl": max_kl,
    }
    takes_texts = text or (not sample and Options.parse(limits).limit_name)
    if tokenizer and not takes_texts:
        raise InputError("--tokenizer goes with --text, or with a limit such as --quality")
    on_hub = not os.path.lexists(model) and source_kind(model) == "hub"
    path, commit = _downloaded(model) if on_hub else (find_onnx_file(model), None)
    given: Any = a.read_arrays(sample)
    if takes_texts:
        source = tokenizer or (model if on_hub else _tokenizer_beside(path))
        opened = open_tokenizer(source, commit if source == model else None)
        given = TextSample.from_file(text, opened) if text else opened
    settings = {"target": target, "threads": threads, "tune": tune, "gelu": gelu, "tokens": tokens}
    report, paths = write_accelerated(
        path,
        output,
        also or (),
        tolerance=tolerance,
        sample=given,
        **limits,
        **settings,
    )
    if json:
        a.print_json({**dataclasses.asdict(report), "files": list(map(str, paths))})
    else:
        print(report, *(f"wrote {path}" for path in paths), sep="\n")


def _downloaded(repo: str) -> tuple[Path, str | None]:
    """Gives a hub model's ONNX file, and the commit that its tokenizer must come from too."""
    from ffncc.frontends.checkpoint.hub import Repository
    from ffncc.frontends.wording import blaming

    with blaming(repo):
        files = Repository(repo, None)
        if not (name := next(filter(files.has, ONNX_FILES), None)):
            raise InputError(
                f"has no {' or '.join(ONNX_FILES)}; export the model to ONNX, and give that file"
            )
        return files.path(name), files.revision


def _tokenizer_beside(model: AnyPath) -> str:
    from ffncc.hosts.text import TOKENIZER_FILE, tokenizer_beside

    if not (found := tokenizer_beside(model)):
        raise InputError(
            f"there is no {TOKENIZER_FILE} beside {model} to read texts with; name one with --tokenizer"
        )
    return str(found)
