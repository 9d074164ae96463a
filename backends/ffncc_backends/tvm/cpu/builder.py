"""Gets the machine code of blocks and tiles from the cache, or else from a worker that runs TVM."""

import functools
import hashlib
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
from ffncc.runtime.targets import TARGETS, Target
from ffncc.support.machine import allowed_threads, on_given_cores
from ffncc_backends.tvm.cpu import worker
from ffncc_backends.tvm.cpu.attention_layout import attention_form
from ffncc_backends.tvm.cpu.forms import MatMulForm, TileShape


@functools.cache
def compiler_digest() -> str:
    """Digests the source that decides the generated code. A version number would miss a checkout's edits."""
    here = Path(__file__).parent
    files = [*sorted(here.rglob("*.py")), here.parent / "stages.py", Path(abi.__file__)]
    files += sorted(Path(ffncc.ir.__file__).parent.glob("*.py"))
    sources = b"".join(path.read_bytes() for path in files)
    return digest(hashlib.sha256(sources).hexdigest(), version("apache-tvm"))


def code_record(record: Record) -> Record:
    """The part of a graph's record that decides its code. A guard's tolerance is in the weights."""
    return record | {"guard": record["guard"] | {"tolerance": 0}} if "guard" in record else record


def block_image(record: Record, target: Target) -> Image:
    record = code_record(record)
    shapes = [weight["shape"] for weight in record["weights"] if len(weight["shape"]) > 1]
    label = " ".join("×".join(map(str, shape)) for shape in shapes[:8]) or "without matmuls"
    return build_image(("block", "emit_record", (record,)), record, target, f"block {label}")


def tile_image(form: MatMulForm, shape: TileShape, target: Target) -> Image:
    kind = "amx_tile" if form.amx else "vector_tile"
    label = f"tile {shape.rows}×{shape.vectors} for {form}"
    return build_image((kind, f"emit_{kind}", (form, shape)), repr((form, shape)), target, label)


def step_image(request: worker.Request, label: str, target: Target) -> Image:
    """The code of a model's driver, or of one of its steps that is no block."""
    return build_image(request, repr(request), target, label)


def attention_image(target: Target, depth: int | None, width: int | None, precision: str) -> Image:
    """The code of a host's attention. Targets that would use the same instructions share the least one's."""
    form = attention_form(target, precision)
    *_, least = (
        each
        for each in TARGETS.values()
        if (each.machine, each.lanes, attention_form(each, precision)) == (target.machine, target.lanes, form)
    )
    request = "host_attention", "emit_host_attention", (form, depth, width)
    return build_image(request, repr(request), least, f"attention for a host, in {precision}")


def repack_image(machine: str) -> Image:
    least = [target for target in TARGETS.values() if target.machine == machine][-1]
    return build_image(("repack", "emit_repack", ()), "repack", least, "repacking of weights")


def limits_image(target: Target) -> Image:
    return build_image(("peaks", "emit_peaks", ()), None, target, "peak measurements")


def build_image(request: worker.Request, identity: object, target: Target, label: str) -> Image:
    key = digest(compiler_digest(), target.name, identity)
    return Image.from_bytes(cached_build(key, f"{target.name} {label}", lambda: worker.ask(request, target)))


def build_together(builds: Sequence[Callable[[], Any]]) -> list[Any]:
    if len(builds) < 2:
        return [build() for build in builds]
    with on_given_cores(), ThreadPoolExecutor(min(worker.MOST_WORKERS, allowed_threads())) as pool:
        return list(pool.map(lambda build: build(), builds))
