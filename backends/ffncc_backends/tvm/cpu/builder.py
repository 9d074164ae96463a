"""Machine code for a graph, from the cache or from TVM.

TVM runs in a child process, which ends when builds stop coming. The user's process then never holds
LLVM's memory, nor pays for the PyTorch import that TVM makes whenever PyTorch is installed.
"""

import atexit
import contextlib
import functools
import hashlib
import importlib
import os
import pickle
import select
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any

import ffncc.ir
from ffncc.cache import cached_build, digest
from ffncc.ir.record import Record
from ffncc.runtime import abi
from ffncc.runtime.image import Image
from ffncc.runtime.targets import Target
from ffncc.support.errors import UnsupportedError
from ffncc.support.machine import after_fork, allowed_threads, on_given_cores
from ffncc_backends.tvm.cpu.forms import MatMulForm, TileShape

_IDLE_SECONDS = 20
_MOST_BUILDERS = 3  # Each holds about 300 MB.
_START = (
    f"import sys; sys.path[:] = sys.argv[1:]; sys.modules['torch'] = None; import {__name__} as m; m.serve()"
)


@functools.cache
def compiler_digest() -> str:
    """Of the source that decides what code comes out. Its version number would miss a checkout's edits."""
    here = Path(__file__).parent
    files = [*sorted(here.rglob("*.py")), here.parent / "stages.py", Path(abi.__file__)]
    files += sorted(Path(ffncc.ir.__file__).parent.glob("*.py"))
    sources = b"".join(path.read_bytes() for path in files)
    return digest(hashlib.sha256(sources).hexdigest(), version("apache-tvm"))


# The module's name in `codegen`, the function there that emits it, and that function's arguments.
Request = tuple[str, str, tuple[Any, ...]]


def block_image(record: Record, target: Target) -> Image:
    if "guard" in record:  # The tolerance is in the weights.
        record = record | {"guard": record["guard"] | {"tolerance": 0}}
    shapes = [weight["shape"] for weight in record["weights"] if len(weight["shape"]) > 1]
    label = " ".join("×".join(map(str, shape)) for shape in shapes[:8]) or "without matmuls"
    return _image(("block", "emit_record", (record,)), record, target, f"block {label}")


def tile_image(form: MatMulForm, shape: TileShape, target: Target) -> Image:
    kind = "amx_tile" if form.amx else "vector_tile"
    label = f"tile {shape.rows}×{shape.vectors} for {form}"
    return _image((kind, f"emit_{kind}", (form, shape)), repr((form, shape)), target, label)


def limits_image(target: Target) -> Image:
    return _image(("peaks", "emit_peaks", ()), None, target, "peak measurements")


def _image(request: Request, identity: object, target: Target, label: str) -> Image:
    key = digest(compiler_digest(), target.name, identity)
    return Image.from_bytes(cached_build(key, f"{target.name} {label}", lambda: _ask((request, target))))


def generate(request: Request, target: Target) -> Image:
    module, function, arguments = request
    emit = vars(importlib.import_module(f"{__package__}.codegen.{module}"))[function]
    image: Image = emit(target, *arguments).compile(target)
    return image


def serve() -> None:
    """The child's life. A reply is an image's bytes, or a traceback's text."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Nothing that a library prints may land among the replies.
    with contextlib.suppress(EOFError, BrokenPipeError):
        while select.select([sys.stdin], [], [], _IDLE_SECONDS)[0]:
            request = pickle.load(sys.stdin.buffer)
            try:
                reply: bytes | str = generate(*request).to_bytes()
            except Exception:
                reply = traceback.format_exc()
            pickle.dump(reply, replies)
            replies.flush()


class _Builder:
    def __init__(self) -> None:
        self._forget()
        after_fork(self._forget)
        atexit.register(self._stop)

    def _forget(self) -> None:
        self.lock = threading.Lock()
        self._child: subprocess.Popen[bytes] | None = None

    def _stop(self) -> None:
        if child := self._child:
            self._child = None
            with contextlib.suppress(OSError), child:
                child.kill()

    def _exchange(self, request: object) -> Any:
        command = [sys.executable, "-c", _START, *sys.path]
        # In a session of its own, Ctrl-C reaches only the parent, which then stops it.
        self._child = child = self._child or subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        )
        assert child.stdin and child.stdout
        try:
            pickle.dump(request, child.stdin)
            child.stdin.flush()
            return pickle.load(child.stdout)
        except BaseException:
            self._stop()
            raise

    def ask(self, request: object) -> bytes:
        # The first try may meet a child that has just gone home.
        for _ in range(2):
            with contextlib.suppress(EOFError, BrokenPipeError):
                reply = self._exchange(request)
                if isinstance(reply, str):
                    raise RuntimeError(f"TVM could not build the kernel:\n{reply}")
                return bytes(reply)
        raise UnsupportedError("the process that runs TVM died; check that there is memory free for it")


_BUILDERS = [_Builder() for _ in range(_MOST_BUILDERS)]


def _ask(request: object) -> bytes:
    """The first builder that is free, so that only builds at the same time start more children."""
    builder = next((builder for builder in _BUILDERS if builder.lock.acquire(blocking=False)), None)
    if builder is None:
        (builder := _BUILDERS[0]).lock.acquire()
    try:
        return builder.ask(request)
    finally:
        builder.lock.release()


def build_together(builds: Sequence[Callable[[], Image]]) -> list[Image]:
    if len(builds) < 2:
        return [build() for build in builds]
    with on_given_cores(), ThreadPoolExecutor(min(_MOST_BUILDERS, allowed_threads())) as pool:
        return list(pool.map(lambda build: build(), builds))
