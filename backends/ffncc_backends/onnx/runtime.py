"""Running a lowered block in ONNX Runtime."""

import ctypes
import os
import weakref
from pathlib import Path

import numpy as np

import onnx
from ffncc.ir import Array, Graph, Weight
from ffncc.support.machine import after_fork, allowed_threads, on_given_cores
from ffncc.support.options import Options
from ffncc.support.ort import ort
from ffncc_backends.onnx.lower import Lowered, lower
from ffncc_backends.onnx.residency import kept_out_of_memory
from ffncc_backends.onnx.storage import data_files, write_model

_FATAL = 4  # A lesser fault is also raised, and would be told twice.

_sessions: weakref.WeakSet[ort.InferenceSession] = weakref.WeakSet()


def _never_free_inherited_sessions() -> None:
    """Leaks sessions in a forked child: freeing one, even at exit, waits for threads that are not there."""
    for session in _sessions:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))


after_fork(_never_free_inherited_sessions)


class _Session:
    """An ONNX Runtime session with its defaults and optimiser, but whose threads rest between calls."""

    runs_here = True

    def __init__(self, lowered: Lowered, options: Options) -> None:
        model, self._options = lowered.model, options
        self._names, self._batch = [port.name for port in model.graph.inputs], (None,) * (lowered.rank - 2)
        self._summary = f"{len(model.graph)} nodes of opset {model.opset_imports['']}"

    def _settings(self) -> ort.SessionOptions:
        settings = ort.SessionOptions()
        settings.log_severity_level = _FATAL
        settings.intra_op_num_threads = self._options.threads or allowed_threads()
        settings.add_session_config_entry("session.force_spinning_stop", "1")
        return settings

    def _open(self, model: bytes | Path, settings: ort.SessionOptions) -> None:
        with on_given_cores():
            self._session = ort.InferenceSession(model, settings, providers=["CPUExecutionProvider"])
        _sessions.add(self._session)

    def __call__(self, *inputs: Array) -> list[Array]:
        feed = {name: rows[self._batch] for name, rows in zip(self._names, inputs, strict=True)}
        return [y.reshape(len(inputs[0]), -1) for y in self._session.run(None, feed)]

    def describe(self) -> dict[str, str]:
        return {"runtime": f"ONNX Runtime {ort.__version__}", "model": self._summary}


class FileKernel(_Session):
    """A kernel that writes an ONNX file, and runs that file."""

    def __init__(self, graph: Graph, path: Path, rank: int, options: Options) -> None:
        super().__init__(lowered := lower(graph, rank), options)
        write_model(lowered, path)
        onnx.checker.check_model(path, full_check=True)
        settings = self._settings()
        # External weights are then read where they are mapped, and not copied.
        settings.add_session_config_entry("session.disable_prepacking", "1")
        settings.add_session_config_entry("session.load_model_format", "ONNX")  # whatever the file's suffix
        self._open(path, settings)
        self._data = data_files(path)

    def __call__(self, *inputs: Array) -> list[Array]:
        with kept_out_of_memory(self._data):
            return super().__call__(*inputs)


class OnnxKernel(_Session):
    """A kernel that runs in memory. Weights go as arrays, since a serialised model cannot pass 2 GB."""

    def __init__(self, graph: Graph, options: Options) -> None:
        super().__init__(lowered := lower(graph, 2), options)
        self._weights, self._lent = graph.weights, {}
        for name, piece in lowered.pieces.items():
            lowered.keep_apart(name, "memory", 0)
            array = np.ascontiguousarray(piece.array)
            bits = array.view(f"u{array.itemsize}")  # The runtime does not know NumPy's bfloat16.
            kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            self._lent[name] = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, kind)
        self._model = lowered.to_bytes()
        self._start()

    def _start(self) -> None:
        settings = self._settings()
        settings.add_external_initializers(list(self._lent), list(self._lent.values()))
        self._open(self._model, settings)
        self._process = os.getpid()

    def __call__(self, *inputs: Array) -> list[Array]:
        if self._process != os.getpid():
            self._start()
        return super().__call__(*inputs)

    def unpack(self) -> list[Weight]:
        return list(self._weights)
