"""Packs ffncc's own source into a zip archive, which Python can import from or run."""

import io
import zipfile
from collections.abc import Mapping
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path

import ffncc

_MAIN = "from ffncc.bench.gpu.program import main\n\nraise SystemExit(main())\n"


def source_archive(files: Mapping[str, str] = {}, backends: Mapping[str, str] = {}) -> bytes:
    """Returns the archive, with any more `files`, and `backends` as entry points."""
    [tvm] = entry_points(group="ffncc.backends", name="tvm")
    entries = "".join(f"{name} = {module}\n" for name, module in {"tvm": tvm.module, **backends}.items())
    contents = {
        "__main__.py": _MAIN,
        "ffncc_backends/__init__.py": "",
        "ffncc-0.dist-info/METADATA": f"Name: ffncc\nVersion: {ffncc.__version__}\n",
        "ffncc-0.dist-info/entry_points.txt": f"[ffncc.backends]\n{entries}",
    }
    with zipfile.ZipFile(archive := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as zipped:
        for name, text in {**contents, **files}.items():
            zipped.writestr(name, text)
        for package in (ffncc, import_module(tvm.module)):
            root = Path(package.__path__[0])
            for file in sorted(root.rglob("*.py")):
                inside = Path(*package.__name__.split("."), file.relative_to(root))
                zipped.writestr(inside.as_posix(), file.read_bytes())
    return archive.getvalue()
