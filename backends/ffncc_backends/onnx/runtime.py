"""Runs a lowered block or model in ONNX Runtime."""

import ctypes
import os
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import onnx
from ffncc.ir import Array, Graph, Weight
from ffncc.support.batch import Batch
from ffncc.support.machine import after_fork, allowed_threads, on_given_cores
from ffncc.support.options import Options
from ffncc.support.ort import ort
from ffncc_backends.onnx.lower import Lowered
from ffncc_backends.onnx.residency import kept_out_of_memory
from ffncc_backends.onnx.steps import IDS, MASK, PROMPT, TYPES
from ffncc_backends.onnx.storage import data_files, write_model

_FATAL = 4  # A lesser fault is also raised, and would be told twice.
_TOKENS_AT_ONCE = 1024  # with padding: enough to fill the matmuls, and few enough to stay in cache

_sessions: weakref.WeakSet[ort.InferenceSession] = weakref.WeakSet()


def _never_free_inherited_sessions() -> None:
    """Leaks sessions in a forked child: freeing one, even at exit, waits for threads that are not there."""
    for session in _sessions:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))


after_fork(_never_free_inherited_sessions)


class RestingSession:
    """An ONNX Runtime session with its defaults and optimiser, but whose threads rest between calls."""

    def __init__(self, lowered: Lowered, options: Options) -> None:
        model, self._options = lowered.model, options
        self.input_names = [str(port.name) for port in model.graph.inputs]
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

    def run(self, feed: dict[str, Array]) -> list[Array]:
        return list(self._session.run(None, feed))

    def describe(self) -> dict[str, str]:
        return {"runtime": f"ONNX Runtime {ort.__version__}", "model": self._summary}


class FileSession(RestingSession):
    """A session that writes an ONNX file, and runs that file."""

    def __init__(self, lowered: Lowered, path: Path, options: Options) -> None:
        super().__init__(lowered, options)
        write_model(lowered, path)
        onnx.checker.check_model(path, full_check=True)
        settings = self._settings()
        # External weights are then read where they are mapped, and not copied.
        settings.add_session_config_entry("session.disable_prepacking", "1")
        settings.add_session_config_entry("session.load_model_format", "ONNX")  # whatever the file's suffix
        self._open(path, settings)
        self._data = data_files(path)

    def run(self, feed: dict[str, Array]) -> list[Array]:
        with kept_out_of_memory(self._data):
            return super().run(feed)


class MemorySession(RestingSession):
    """A session with no file. Weights go as arrays, since a serialised model cannot pass 2 GB."""

    def __init__(self, lowered: Lowered, options: Options) -> None:
        super().__init__(lowered, options)
        self._arrays = {}
        for name, piece in lowered.pieces.items():
            lowered.keep_apart(name, "memory", 0)
            self._arrays[name] = np.ascontiguousarray(piece.array)
        self._model = lowered.to_bytes()
        self._start()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_session", "_lent")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start()

    def _start(self) -> None:
        lent = {}
        for name, array in self._arrays.items():
            bits = array.view(f"u{array.itemsize}")  # The runtime does not know NumPy's bfloat16.
            kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            lent[name] = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, kind)
        settings = self._settings()
        settings.add_external_initializers(list(lent), list(lent.values()))
        self._open(self._model, settings)
        self._lent, self._process = lent, os.getpid()  # The session reads `lent` for as long as it lives.

    def run(self, feed: dict[str, Array]) -> list[Array]:
        if self._process != os.getpid():
            self._start()
        return super().run(feed)


class OnnxKernel:
    """A block in a session whose ports have `rank` axes."""

    runs_here = True

    def __init__(self, graph: Graph, session: RestingSession, rank: int) -> None:
        self._weights, self._session, self._batch = graph.weights, session, (None,) * (rank - 2)

    def __call__(self, *inputs: Array) -> list[Array]:
        feed = {name: rows[self._batch] for name, rows in zip(self._session.input_names, inputs, strict=True)}
        return [y.reshape(len(inputs[0]), -1) for y in self._session.run(feed)]

    def describe(self) -> dict[str, str]:
        return self._session.describe()

    def unpack(self) -> list[Weight]:
        return list(self._weights)


class OnnxModelKernel:
    """A whole model in a session. Attention computes padding, so texts of like length run together."""

    runs_here = True

    def __init__(self, session: RestingSession) -> None:
        self._session = session

    def __call__(self, batch: Batch) -> Array:
        answers: dict[int, Array] = {}
        for texts in _like_lengths(batch.lengths):
            answers.update(zip(texts, self._run(batch, texts), strict=True))
        return np.concatenate([answers[text] for text in range(len(batch))])

    def _run(self, batch: Batch, texts: list[int]) -> list[Array]:
        """Returns the rows of those texts' answers."""
        lengths = batch.lengths[texts]
        places = np.arange(lengths.max())
        mask = places < lengths[:, None]
        rows = (batch.offsets[texts, None] + places) * mask
        known = {IDS: batch.ids[rows], MASK: mask, TYPES: batch.types[rows], PROMPT: batch.prompt_tokens}
        [y] = self._session.run(
            {name: np.asarray(known[name], np.int64) for name in self._session.input_names}
        )
        return list(y[:, None]) if y.ndim == 2 else [y[at, :length] for at, length in enumerate(lengths)]

    def describe(self) -> dict[str, str]:
        return self._session.describe()


def _like_lengths(lengths: Array) -> Iterator[list[int]]:
    """Yields groups of texts by their numbers, longest first."""
    order = np.argsort(-lengths, kind="stable").tolist()
    start = 0
    while start < len(order):
        stop = start + max(1, _TOKENS_AT_ONCE // int(lengths[order[start]]))
        yield order[start:stop]
        start = stop
