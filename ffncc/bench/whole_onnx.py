"""The contenders of a whole-model race that run an ONNX file. Each lives in a worker of its own."""

import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ffncc.bench.stack import Setup
from ffncc.bench.worker_main import resident_bytes
from ffncc.ir import Array
from ffncc.support.options import DEFAULT_TOLERANCE

Feeds = dict[str, Array]
AXES = ("batch", "sequence")  # The names of the sizes that an export leaves open.


@dataclass(frozen=True)
class Export:
    """An ONNX file of the model, for any batch size and length. `family` is transformers' `model_type`."""

    path: Path
    family: str
    heads: int
    width: int
    sample: Feeds


class AcceleratedSession:
    """Runs the export after `ffncc.accelerate`, in one session for every shape."""

    def __init__(self, export: Export, setup: Setup) -> None:
        from ffncc.onnxruntime.session import plain_session

        ffncc, version = setup.import_ffncc()
        is_lossy = setup.options.get("tolerance", DEFAULT_TOLERANCE) > DEFAULT_TOLERANCE
        short = {name: array[:1] for name, array in export.sample.items()}
        (plain := plain_session(export.path, setup.threads)).run(None, short)
        self.facts: dict[str, Any] = {"version": version, "resident_bytes_before": resident_bytes()}
        del plain
        start = time.perf_counter()
        self.session = ffncc.accelerate(
            export.path, threads=setup.threads, sample=export.sample if is_lossy else None, **setup.options
        )
        self.facts["accelerate_seconds"] = time.perf_counter() - start
        self.session.run(None, short)
        self.facts["resident_bytes_after"] = resident_bytes()

    def warm_up(self, feeds: Feeds) -> tuple[Array, dict[str, Any]]:
        self.run = partial(self.session.run, None, feeds)
        return self.run()[0], self.facts


class OnnxRuntime:
    """Runs the export in ONNX Runtime, told each shape: float32 or int8, and "optimized" or not."""

    def __init__(self, export: Export, setup: Setup) -> None:
        from ffncc.bench.peers.onnx_runtime import optimize, quantize_int8

        self.path, self.threads = export.path, setup.threads
        if "optimized" in setup.form:
            source, self.path = self.path, self.path.with_stem(f"{setup.form} fused")
            optimize(source, self.path, export.family, export.heads, export.width)
        if "int8" in setup.form:
            source, self.path = self.path, self.path.with_stem(setup.form)
            quantize_int8(source, self.path)

    def warm_up(self, feeds: Feeds) -> tuple[Array, dict[str, Any]]:
        from ffncc.bench.peers.onnx_runtime import OnnxRuntimeStack, session

        sizes = dict(zip(AXES, next(iter(feeds.values())).shape, strict=False))
        self.run = partial(session(self.path, self.threads, sizes).run, None, feeds)
        return self.run()[0], {"version": OnnxRuntimeStack.version}


class OpenVino:
    """Runs the export in OpenVINO, compiled for each shape."""

    def __init__(self, export: Export, setup: Setup) -> None:
        self.path, self.threads = export.path, setup.threads

    def warm_up(self, feeds: Feeds) -> tuple[Array, dict[str, Any]]:
        from ffncc.bench.peers.open_vino import OpenVinoStack, compile_model, fixed_to

        request = compile_model(fixed_to(self.path, feeds), self.threads).create_infer_request()
        self.run = partial(request.infer, feeds, share_inputs=True, share_outputs=True)
        return self.run()[0].copy(), {"version": OpenVinoStack.version}
