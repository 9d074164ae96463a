"""Graph or model in, checked ONNX file out."""

import os
import re
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, overload

from ffncc.backend import FileBackend, find_backend
from ffncc.compiler.build import build_checked, require_graph
from ffncc.compiler.model import build_checked_model, model_options
from ffncc.ir import Graph
from ffncc.ir.model import Model
from ffncc.runtime.model_report import ModelReport
from ffncc.runtime.report import Report
from ffncc.support.errors import InputError, reason
from ffncc.support.files import Output, contains, writing
from ffncc.support.inputs import AnyPath
from ffncc.support.options import Options

_NEUTRAL = {"backend": "onnx", "target": "native", "tune": 0, "remote": None}
# A model whose weights lie in a data file is smaller than this, even with thousands of experts.
_MAX_SKELETON_BYTES = 64 << 20


@overload
def export_onnx(graph: Graph, path: AnyPath, *, rank: int = 3, **settings: Any) -> Report: ...


@overload
def export_onnx(graph: Model, path: AnyPath, **settings: Any) -> ModelReport: ...


def export_onnx(
    graph: Graph | Model, path: AnyPath, *, rank: int | None = None, **settings: Any
) -> Report | ModelReport:
    """Write a block or a whole model as standard ONNX. The file takes `path` only once it passes its check.

    A block has its inputs' names, and the output "y", or "y0", "y1" and so on. They are (batch, sequence,
    width), or (tokens, width) with `rank=2`. A model takes a padded batch of token ids, and gives its
    answers. The limits on accuracy, `sample` and `gelu` mean what they do to `compile`.
    """
    if not isinstance(graph, Model):
        require_graph(graph)
    settings = {"backend": "onnx"} | settings
    options = model_options(settings) if isinstance(graph, Model) else Options.parse(settings)
    for name, neutral in _NEUTRAL.items():
        if getattr(options, name) != neutral:
            raise InputError(f"{name} is {getattr(options, name)!r}, but an ONNX file has none; leave it out")
    if rank is not None and isinstance(graph, Model):
        raise InputError("rank is for a block; a whole model takes (batch, sequence), so leave it out")
    if not isinstance(rank, int | None) or rank not in (None, 2, 3):
        raise InputError(
            f"rank is {rank!r}; set it to 3 for (batch, sequence, width) or 2 for (tokens, width)"
        )
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"path is {path!r}; set it to the name of the file to write")
    backend = find_backend(options.backend)
    assert isinstance(backend, FileBackend)
    output = Output(path, None if _is_source(graph, path) else backend.SIGNATURE)
    with _staged(backend, output) as fresh_path:
        if isinstance(graph, Model):
            built = build_checked_model(
                graph, options, lambda m: backend.write_model(m, fresh_path(), options)
            )
            return built.report
        return build_checked(graph, options, lambda g: backend.write(g, fresh_path(), rank or 3, options))[2]


@contextmanager
def _staged(backend: FileBackend, output: Output) -> Iterator[Callable[[], Path]]:
    """Gives a function that clears a place for each attempt's files. The last attempt's move into place."""
    target = output.check()
    try:
        earlier = backend.data_files(target)
        with writing() as files:
            staged = files.folder(output) / target.name

            def fresh_path() -> Path:
                for failed in backend.data_files(staged):
                    failed.unlink()
                return staged

            yield fresh_path
            # The model moves last: until then the earlier one, and the data that it reads, are untouched.
            mode = _common_mode([target, *earlier]) if target.exists() else None
            for data in backend.data_files(staged):  # The digest in its name is signature enough.
                files.add(Output(target.with_name(data.name), b"", False, mode), data)
            files.add(output, staged)
    except OSError as error:
        raise InputError(f"{output.path}: cannot write it: {reason(error)}") from error
    _remove_unused(earlier)


def _is_source(graph: Graph | Model, path: AnyPath) -> bool:
    """Whether the graph was loaded from this export, which may hold the only exact copy of its weights."""
    with suppress(OSError, ValueError):
        return Path(path).samefile(graph.name)
    return False


def _common_mode(replaced: list[Path]) -> int:
    """The mode for a new data file: as private as any file of the export that it replaces."""
    mode = 0o777
    for file in replaced:
        with suppress(FileNotFoundError):  # Another export may have removed it meanwhile.
            mode &= stat.S_IMODE(file.stat().st_mode)
    return mode


def _remove_unused(data: list[Path]) -> None:
    """Removes the data files that no model beside them reads, not even a copy of the replaced one."""
    for file in data:
        with suppress(OSError):
            if not any(_may_read(model, file) for model in file.parent.iterdir()):
                file.unlink()


def _may_read(model: Path, data: Path) -> bool:
    if not model.is_file() or (model.suffix != ".onnx" and model.stat().st_size > _MAX_SKELETON_BYTES):
        return False
    return contains(model, re.escape(os.fsencode(data.name))) or not os.access(model, os.R_OK)
