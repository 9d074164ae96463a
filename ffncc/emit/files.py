"""The files of an emitted folder: their names, and how they are written and read."""

import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from ffncc.runtime.container import SIGNATURE
from ffncc.support.errors import InputError
from ffncc.support.files import Output, make_folder, writing
from ffncc.support.inputs import protect

BLOCK, PROGRAM = "block.ffn", "ffncc.pyz"
# By suffix, what tells an earlier output, which may be replaced, from a file of the user's.
_SIGNATURES = {
    ".ffn": SIGNATURE + rb'.*"builds": \[\{"device": "cuda"',
    ".pyz": rb"\APK.*ffncc/emit(/reading)?\.py",
    ".json": rb'\A\{"rank": ',  # a block of the GPU suite
    ".cu": rb"__launch_bounds__\([^)]*\) ffncc_\d",
}


def write_folder(folder: Path, contents: Mapping[str, bytes]) -> list[Path]:
    """Writes all of the files, or none."""
    paths = [folder / name for name in contents]
    with writing() as files:
        for path, content in zip(paths, contents.values(), strict=True):
            make_folder(path.parent)
            with files.open(Output(path, _SIGNATURES[path.suffix], named=False)) as file:
                file.write(content)
    return paths


@contextmanager
def reading_part(path: Path) -> Iterator[Path]:
    """Turns any failure to read the file into an error that names it."""
    protect(path)
    try:
        yield path
    except (OSError, ValueError, LookupError, TypeError, EOFError, zipfile.BadZipFile) as error:
        if isinstance(error, InputError) and "is missing or damaged" in str(error):
            raise
        raise InputError(f"{path}: is missing or damaged ({error}); write the folder again") from error
