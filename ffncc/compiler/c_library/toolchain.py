"""Runs the C compiler, and links libraries that load on any glibc from 2.28 on."""

import os
import platform
import shlex
import subprocess
from pathlib import Path

from ffncc.support.errors import UnsupportedError

_ELF_MACHINES = {"x86_64": 62, "aarch64": 183}
_FIRST_GLIBC = {"x86_64": "GLIBC_2.2.5", "aarch64": "GLIBC_2.17"}
# glibc 2.32 and 2.34 moved these from libpthread to libc, under new versions. Before 2.30 the loader also
# insists on the library that the linker saw, so they are linked against a stub of the old libpthread.
_MOVED_FUNCTIONS = ("pthread_create", "pthread_join", "pthread_sigmask")
_THREADS_LIBRARY = "libpthread.so.0"


def link(work: Path, machine: str, library: str, *objects: str) -> None:
    """Builds `library` from the library.c and any `objects` in the folder `work`."""
    (work / "threads.c").write_text("".join(f"void {name}(void) {{}}\n" for name in _MOVED_FUNCTIONS))
    (work / "threads.map").write_text(f"{_FIRST_GLIBC[machine]} {{ global: pthread_*; }};")
    stub = [
        "-fvisibility=default",
        "-nostdlib",
        f"-Wl,-soname,{_THREADS_LIBRARY},--version-script,threads.map",
    ]
    run_compiler(work, machine, "threads.so", "-shared", *stub, "threads.c")
    run_compiler(
        work, machine, library, "-shared", f"-Wl,-soname,{library}", "library.c", *objects, "threads.so"
    )


def run_compiler(work: Path, machine: str, output: str, *arguments: str) -> None:
    usual = "cc" if machine == platform.machine() else f"{machine}-linux-gnu-gcc"
    compiler = shlex.split(os.environ.get("CC") or usual)
    command = [*compiler, "-O2", "-fPIC", "-pthread", "-fvisibility=hidden", *arguments, "-o", output]
    environment = os.environ | {"TMPDIR": str(work)}  # Its own files hold the weights too.
    try:
        done = subprocess.run(command, cwd=work, env=environment, capture_output=True, text=True)
    except OSError as error:
        raise UnsupportedError(
            f"building a library needs a C compiler for {machine}: install {usual}, or set CC"
        ) from error
    if done.returncode:
        raise UnsupportedError(f"{compiler[0]} could not build the library:\n{done.stderr.strip()}")
    with (work / output).open("rb") as built:
        if built.read(20)[18] != _ELF_MACHINES[machine]:
            raise UnsupportedError(
                f"{compiler[0]} does not build for {machine}; set CC to one that does, such as {usual}"
            )
