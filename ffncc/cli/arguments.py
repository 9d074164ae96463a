"""The options that the verbs share, and how their values are read and their results printed."""

import os
import re
import tokenize
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ffncc.support.errors import InputError, UnsupportedError, reason
from ffncc.support.inputs import protect
from ffncc.support.json_output import json_text

if TYPE_CHECKING:
    from ffncc.ir import Array
    from ffncc.runtime.model_report import ModelReport
    from ffncc.runtime.report import Report

CHECK_FAILED, BAD_INPUT = 1, 2  # exit statuses
_PRINTED_IN_FULL = 64  # numbers

Source = Annotated[
    str,
    typer.Argument(
        metavar="SOURCE", help="A spec (.yaml, .json), an .onnx file, a checkpoint folder or a hub id."
    ),
]
Whole = Annotated[bool, typer.Option("--whole", help="Take the whole model, and not one block of it.")]
Pooling = Annotated[
    str | None, typer.Option("--pooling", help="Make a whole model an embedder: mean, first, last or none.")
]
Layer = Annotated[int | None, typer.Option("--layer", help="Which layer of a model, from 0.")]
Stack = Annotated[str | None, typer.Option("--stack", help="Which stack, such as encoder or decoder.")]
Revision = Annotated[str | None, typer.Option("--revision", help="A hub model's branch, tag or commit.")]
Backend = Annotated[str | None, typer.Option("--backend", help="tvm (the default), numpy or onnx.")]
Target = Annotated[str, typer.Option("--target", help="native, cuda, or a CPU such as avx2 or aarch64.")]
Threads = Annotated[int | None, typer.Option("--threads", help="Default: every core that is allowed.")]
Tune = Annotated[float, typer.Option("--tune", metavar="SECONDS", help="Search for a faster schedule.")]
_TOLERANCE = typer.Option("--tolerance", help="The worst token's relative error to accept.")
Tolerance = Annotated[float, _TOLERANCE]
OptionalTolerance = Annotated[float | None, _TOLERANCE]
Quality = Annotated[str | None, typer.Option("--quality", help="A whole model's accuracy: high or fast.")]
MinCosine = Annotated[
    float | None, typer.Option("--min-cosine", help="An embedder's least cosine with the exact embedding.")
]
MaxLogitError = Annotated[
    float | None, typer.Option("--max-logit-error", help="The most that a classifier's logit may move.")
]
MaxKl = Annotated[float | None, typer.Option("--max-kl", help="A language model's mean KL divergence.")]
Sample = Annotated[
    Path | None,
    typer.Option("--sample", help="Real inputs to plan on: an .npy, or an .npz with x and residual."),
]
Text = Annotated[
    Path | None,
    typer.Option("--text", help="A file of real text: on each line a passage, or two and a tab between."),
]
Gelu = Annotated[str, typer.Option("--gelu", metavar="FORM", help="Force a GELU form by name.")]
Tokens = Annotated[int | None, typer.Option("--tokens", help="The batch size to plan for.")]
Arch = Annotated[str | None, typer.Option("--arch", help="A CUDA architecture, such as sm_90.")]
Remote = Annotated[str | None, typer.Option("--remote", metavar="HOST:PORT", help="Tune and check there.")]
Also = Annotated[
    list[str] | None, typer.Option("--also", metavar="TARGET", help="Add code for another CPU. Repeatable.")
]
Input = Annotated[
    str | None, typer.Option("--input", help="An .npy file, or numbers: 2,1,3 or '2,1,3;0,1,0'.")
]
Residual = Annotated[
    str | None, typer.Option("--residual", help="A parallel block's second input, likewise.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def protect_source(source: str, revision: str | None = None) -> None:
    """Protects `source` from writers now, for a command that reads it late or in another process."""
    from ffncc.frontends.listing import list_blocks

    with suppress(UnsupportedError):  # A reader protects the files before it judges the model.
        list_blocks(source, None, revision)


def read_arrays(path: Path | None) -> "Array | dict[str, Array] | None":
    """The array in an .npy file, or those in an .npz by name."""
    import numpy as np

    if path is None:
        return None
    protect(path)
    try:
        # Mapped, so that a header cannot ask for more memory than the file has bytes.
        stored = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(stored, np.ndarray):
            return np.array(stored)
        stored.close()
    except OSError as error:
        raise InputError(f"{path}: cannot read it: {reason(error)}") from error
    except (ValueError, EOFError, SyntaxError, tokenize.TokenError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{path}: is not a whole .npy or .npz file of numbers; save it with NumPy"
        ) from error
    from ffncc.frontends.formats import open_npz

    return {name: tensor.whole() for name, tensor in open_npz(path).items()}


def read_input(option: str, text: str | None) -> "Array | None":
    """The array that `--input` or `--residual` gives."""
    import numpy as np

    if text is None:
        return None
    try:
        lines = re.split(r";|\]\s*,?\s*\[", text.strip("[]; "))
        rows = [[float(item) for item in line.replace(",", " ").split()] for line in lines]
    except ValueError:
        if not (Path(text).suffix[1:].isalpha() or os.path.lexists(text)):
            raise InputError(f"{option} is {text!r}; give an .npy file, or numbers such as 2,1,3") from None
        stored = read_arrays(Path(text))
        if isinstance(stored, dict):
            raise InputError(f"{text}: is an .npz; {option} takes one array, in an .npy file") from None
        return stored
    if len({len(row) for row in rows}) > 1:
        raise InputError(f"{option}: its rows differ in length; give d_model numbers in each")
    return np.array(rows if len(rows) > 1 else rows[0])


def format_array(values: "Array", indent: str = "") -> str:
    import numpy as np

    return np.array2string(
        values,
        100,
        separator=", ",
        prefix=indent,
        threshold=_PRINTED_IN_FULL,
        formatter={"all": "{:.8g}".format},
    )


def print_json(data: Any) -> None:
    print(json_text(data))


def print_written(report: "Report | ModelReport", paths: Sequence[Path], as_json: bool) -> None:
    if as_json:
        print_json({**report.to_dict(), "files": [str(path) for path in paths]})
    else:
        print(report, *(f"wrote {path}" for path in paths), sep="\n")
