"""Gets the source of every kernel that a graph's schedules may launch, from the cache or from TVM."""

import functools
import hashlib
import json
import re
import zlib
from importlib.metadata import version
from pathlib import Path

import ffncc.ir
from ffncc.cache import cached_build, digest
from ffncc.ir import Graph
from ffncc.ir.record import to_record
from ffncc.support.errors import InputError
from ffncc_backends.tvm.cuda.launch import KernelSpec
from ffncc_backends.tvm.cuda.plan import plans_for
from ffncc_backends.tvm.cuda.tiles import OLDEST_ARCH

# The most shared memory that a thread block may have, from CUDA's table of compute capabilities.
_SHARED_KB = {80: 163, 87: 163, 90: 227, 100: 227, 103: 227, 110: 227}
_LEAST_SHARED_KB = 99


def arch_named(text: str) -> str:
    found = re.fullmatch(r"sm_(\d{2,3})a?", text.lower())
    if not found or int(found[1]) < OLDEST_ARCH:
        raise InputError(f"arch is {text!r}; set it to sm_{OLDEST_ARCH} or later, such as sm_90")
    return f"sm_{int(found[1])}"


def shared_limit_of(arch: str | None) -> int:
    """Returns a thread block's most shared memory; without an architecture, that of the roomiest GPU."""
    return (_SHARED_KB.get(int(arch[3:]), _LEAST_SHARED_KB) if arch else max(_SHARED_KB.values())) << 10


def sources_for(graph: Graph, shared_limit: int) -> dict[str, str]:
    """Returns each kernel's source by its name."""
    specs = [spec for plan in plans_for(graph) for spec in KernelSpec.every(plan, shared_limit)]

    def write() -> bytes:
        from ffncc_backends.tvm.cuda.codegen import generate  # TVM takes seconds to import.

        return zlib.compress(json.dumps({spec.name: generate(spec) for spec in specs}).encode())

    key = digest(_generator_digest(), to_record(graph), [spec.name for spec in specs])
    shapes = " ".join("×".join(map(str, matmul.w.shape)) for matmul in graph.matmuls)
    stored = cached_build(key, f"CUDA source {shapes or graph.d_model}", write)
    return dict(json.loads(zlib.decompress(stored)))


@functools.cache
def _generator_digest() -> str:
    here = Path(__file__).parent
    files = (*here.rglob("*.py"), here.with_name("stages.py"), *Path(ffncc.ir.__file__).parent.glob("*.py"))
    text = b"".join(path.read_bytes() for path in sorted(files))
    return digest(hashlib.sha256(text).hexdigest(), version("apache-tvm"))
