"""The contenders that run a file which PyTorch exported. Each imports only its own runtime."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ffncc.bench.peers.saturation import int8_saturates
from ffncc.bench.stack import Setup
from ffncc.bench.whole import corpus
from ffncc.bench.whole.job import RacedModel
from ffncc.bench.whole.padded import AXES, Feeds, Forward, PaddedRunner, SideBySide, Signature
from ffncc.ir import Array


@dataclass(frozen=True)
class Export:
    """A model's files, for any batch size and length, and a batch to plan on."""

    raced: RacedModel
    signature: Signature
    sample: Feeds
    onnx: Path
    openvino: Path | None


def _first_output(session: Any, feeds: Feeds) -> Array:
    output: Array = session.run(None, feeds)[0]
    return output


class AcceleratedSession(PaddedRunner):
    """`ffncc.accelerate` in ONNX Runtime. One session serves every shape."""

    def __init__(self, export: Export, setup: Setup) -> None:
        super().__init__(export.signature)
        ffncc, self.version = setup.import_ffncc()
        needs_sample = "tolerance" in setup.options or ("quality" in setup.options and not self.padder)
        sample = export.sample if needs_sample else None
        start = time.perf_counter()
        self.session = ffncc.accelerate(export.onnx, threads=setup.threads, sample=sample, **setup.options)
        self.facts["start_seconds"] = time.perf_counter() - start

    def forwards(self, fixed: Feeds | None) -> Mapping[str, Forward]:
        return {"": partial(_first_output, self.session)}


class _PeerRunner(PaddedRunner):
    """A peer that is opened once for all texts, and again for each fixed shape."""

    _for_any_shape: Mapping[str, Forward] | None = None

    def open(self, fixed: Feeds | None) -> Mapping[str, Forward]:
        raise NotImplementedError

    def forwards(self, fixed: Feeds | None) -> Mapping[str, Forward]:
        if fixed:
            return self.open(fixed)
        self._for_any_shape = self._for_any_shape or self.open(None)
        return self._for_any_shape


class OnnxRuntime(_PeerRunner):
    """ONNX Runtime in float32 or int8. Its settings are with and without the offline optimizer."""

    def __init__(self, export: Export, setup: Setup) -> None:
        from ffncc.bench.peers import onnx_runtime as peer

        super().__init__(export.signature)
        self.version, self.threads = peer.OnnxRuntimeStack.version, setup.threads
        model, prepared = export.signature, export.raced.prepared
        key = [export.onnx.parent.name, self.version]
        optimize = partial(
            peer.optimize, export.onnx, family=model.family, heads=model.heads, width=model.width
        )
        self.files = {"optimized": prepared("optimized.onnx", key, optimize), "plain": export.onnx}
        if setup.form == "int8":
            self.files = {
                name: prepared(
                    f"{name}-int8.onnx", [key, int8_saturates()], partial(peer.quantize_int8, path)
                )
                for name, path in self.files.items()
            }

    def open(self, fixed: Feeds | None) -> Mapping[str, Forward]:
        from ffncc.bench.peers.onnx_runtime import model_session

        sizes = dict(zip(AXES, next(iter(fixed.values())).shape, strict=False)) if fixed else {}
        return {
            name: partial(_first_output, model_session(path, self.threads, sizes))
            for name, path in self.files.items()
        }

    def side_by_side(self, setting: str) -> SideBySide:
        from ffncc.bench.peers.onnx_runtime import model_session

        return SideBySide([partial(_first_output, model_session(self.files[setting], 1, {}))] * self.threads)


class OpenVino(_PeerRunner):
    """OpenVINO in float32, bfloat16 or int8. Its settings are the model's origin, or int8's hint."""

    def __init__(self, export: Export, setup: Setup) -> None:
        from ffncc.bench.peers import open_vino as peer

        super().__init__(export.signature)
        self.version, self.threads = peer.OpenVinoStack.version, setup.threads
        assert export.openvino
        if setup.form == "int8":
            key = [export.openvino.parent.name, version("nncf"), int8_saturates()]
            write = partial(peer.quantize_int8, export.openvino, self._calibration(export))
            path = export.raced.prepared("int8.xml", key, write)
            hints = ["bf16", "f32"] if peer.has_bfloat16() else ["f32"]
            self.settings = {f"{hint} hint": (path, hint) for hint in hints}
        else:
            hint = peer.precision_hint(setup.form)
            self.settings = {"from PyTorch": (export.openvino, hint), "from ONNX": (export.onnx, hint)}

    def _calibration(self, export: Export) -> list[Feeds]:
        if not self.padder:
            return [export.sample]
        return [
            self.padder.pad([each])
            for each in self.padder.encode(corpus.sample(export.signature.takes_pairs))
        ]

    def open(self, fixed: Feeds | None) -> Mapping[str, Forward]:
        from ffncc.bench.peers.open_vino import compile_model, fixed_to

        return {
            name: _infer(compile_model(fixed_to(path, fixed) if fixed else path, self.threads, hint))
            for name, (path, hint) in self.settings.items()
        }

    def side_by_side(self, setting: str) -> SideBySide:
        from ffncc.bench.peers.open_vino import compile_model

        path, hint = self.settings[setting]
        model = compile_model(path, self.threads, hint, streams=self.threads)
        return SideBySide([_infer(model) for _ in range(self.threads)])


def _infer(compiled: Any) -> Forward:
    """A request of its own on a model that OpenVINO has compiled."""
    infer = compiled.create_infer_request().infer
    return lambda feeds: infer(feeds, share_inputs=True)[0]
