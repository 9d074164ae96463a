"""Builds kernels with NVRTC. It needs no GPU, no driver and no header."""

import functools
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from cuda.bindings import nvrtc

from ffncc.cache import cached_build, digest
from ffncc.support.errors import UnsupportedError

# No fast-math: it would flush subnormal numbers and loosen square roots and exponentials.
# NVRTC's own cache would start the driver, which a process that forks later cannot undo.
FLAGS = ("--std=c++17", "--disable-warnings", "--no-cache")


def cubins_for(sources: Mapping[str, str], arch: str) -> dict[str, bytes]:
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return dict(zip(sources, pool.map(lambda text: cubin_for(text, arch), sources.values()), strict=True))


def cubin_for(source: str, arch: str) -> bytes:
    key = digest(source, arch, FLAGS, _version())
    return cached_build(key, f"a CUDA kernel for {arch}", lambda: build(source, arch)[0])


def build(source: str, arch: str, *flags: str) -> tuple[bytes, str]:
    """Returns the cubin and the compiler's log."""
    options = [flag.encode() for flag in (*FLAGS, f"--gpu-architecture={arch}", *flags)]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    try:
        [status] = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = _read(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
        text = log.rstrip(b"\0").decode(errors="replace").strip()
        if status:
            raise UnsupportedError(f"NVRTC {_version()} cannot build a kernel for {arch}: {text[:2000]}")
        return _read(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), text
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _read(program: Any, measure: Any, fill: Any) -> bytes:
    content = bytearray(measure(program)[1])
    fill(program, content)
    return bytes(content)


@functools.cache
def _version() -> str:
    try:
        return ".".join(map(str, nvrtc.nvrtcVersion()[1:]))
    except RuntimeError as error:
        raise UnsupportedError("NVRTC does not load; install it with: pip install 'ffncc[cuda]'") from error
