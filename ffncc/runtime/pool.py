"""The one set of threads, and of scratch buffers, that all blocks in a process share."""

import ctypes
import os
import signal
import threading

from ffncc.runtime import abi
from ffncc.runtime.image import LoadedImage
from ffncc.runtime.memory import HUGE_PAGE, Bytes, address_of, allocate, libc
from ffncc.support.errors import UnsupportedError
from ffncc.support.machine import after_fork, on_given_cores


class ThreadPool:
    """The pool of native threads, which run `ffncc_serve`. A job never waits for one of them to join."""

    def __init__(self) -> None:
        self._state = allocate(abi.POOL_BYTES)
        self._image: LoadedImage | None = None
        self.address = address_of(self._state)
        self._forget_threads()
        after_fork(self._forget_threads)
        # The threads outlive the interpreter, so their code and state must never be unmapped.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def _forget_threads(self) -> None:
        self._state[:] = 0
        self._lock = threading.Lock()
        self.threads = 1  # The caller is one of them.

    def grow(self, threads: int, image: LoadedImage) -> None:
        """Starts threads until there are that many. All images have the same pool code; one is kept."""
        with self._lock, on_given_cores():
            self._image = self._image or image
            serve = ctypes.c_void_p(self._image.address("ffncc_serve"))
            # New threads inherit this mask, which leaves signals to the program's own threads.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            try:
                while self.threads < threads:
                    thread = ctypes.byref(ctypes.c_void_p())
                    if code := libc().pthread_create(thread, None, serve, ctypes.c_void_p(self.address)):
                        raise UnsupportedError(f"cannot start {threads} threads: {os.strerror(code)}")
                    self.threads += 1
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)


_POOL: dict[None, ThreadPool] = {}


def shared_pool() -> ThreadPool:
    """The process's pool. It is made at the first call, since other systems than Linux cannot make one."""
    return _POOL.get(None) or _POOL.setdefault(None, ThreadPool())


# (size, address, memory). A call pops one and puts it back, so there are as many as simultaneous calls.
Scratch = tuple[int, int, Bytes]
SPARE_SCRATCH: list[Scratch] = []


def take_scratch(size: int) -> Scratch:
    """A spare buffer of at least `size` bytes, or else a new one."""
    try:
        scratch = SPARE_SCRATCH.pop()
        if scratch[0] >= size:
            return scratch
    except IndexError:
        pass
    memory = allocate(size + -size % HUGE_PAGE)
    return len(memory), address_of(memory), memory
