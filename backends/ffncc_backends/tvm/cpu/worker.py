"""Child processes that run TVM, and that exit when no more builds come.

The user's process never holds LLVM's memory, nor pays for the PyTorch import that TVM makes if it can.
"""

import atexit
import contextlib
import importlib
import os
import pickle
import select
import subprocess
import sys
import threading
import traceback
from typing import Any

from ffncc.runtime.image import Image
from ffncc.runtime.targets import Target
from ffncc.support.errors import UnsupportedError
from ffncc.support.machine import after_fork

_IDLE_SECONDS = 20
MOST_WORKERS = 3  # Each holds about 300 MB.
_START = (
    f"import sys; sys.path[:] = sys.argv[1:]; sys.modules['torch'] = None; import {__name__} as m; m.serve()"
)

# The module's name in `codegen`, the function there that emits it, and that function's arguments.
Request = tuple[str, str, tuple[Any, ...]]


def generate(request: Request, target: Target) -> Image:
    module, function, arguments = request
    emit = vars(importlib.import_module(f"{__package__}.codegen.{module}"))[function]
    image: Image = emit(target, *arguments).compile(target)
    return image


def serve() -> None:
    """Answers build requests in the child process, each with an image's bytes or a traceback's text."""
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


class _Worker:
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
        # The first try may meet a child that has just exited for being idle.
        for _ in range(2):
            with contextlib.suppress(EOFError, BrokenPipeError):
                reply = self._exchange(request)
                if isinstance(reply, str):
                    raise RuntimeError(f"TVM could not build the kernel:\n{reply}")
                return bytes(reply)
        raise UnsupportedError("the process that runs TVM died; check that there is memory free for it")


# One set serves the whole process, because a child takes a second to start and holds much memory.
_WORKERS = [_Worker() for _ in range(MOST_WORKERS)]


def ask(request: Request, target: Target) -> bytes:
    """Builds on the first free worker, so that only simultaneous builds start more children."""
    worker = next((worker for worker in _WORKERS if worker.lock.acquire(blocking=False)), None)
    if worker is None:
        (worker := _WORKERS[0]).lock.acquire()
    try:
        return worker.ask((request, target))
    finally:
        worker.lock.release()
