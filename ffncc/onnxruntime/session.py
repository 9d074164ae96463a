"""Opening and running ONNX Runtime's sessions."""

import os
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import onnx

from ffncc.hosts.plan import ModelPlan
from ffncc.hosts.report import HostReport
from ffncc.onnxruntime.library import LIBRARY
from ffncc.runtime.memory import Bytes
from ffncc.support.errors import UnsupportedError
from ffncc.support.machine import default_threads, on_given_cores
from ffncc.support.ort import ort

MODEL = "model.onnx"
_PROVIDERS = ["CPUExecutionProvider"]
_FATAL = 4  # A lesser fault is also raised, and would be told twice.


class Session(ort.InferenceSession):  # type: ignore[misc]
    """A session of an accelerated model. It maps what it needs of its files, which may then be deleted."""

    ffncc_plan: ModelPlan
    ffncc_report: HostReport

    def __init__(self, folder: Path, options: Any, lent: Mapping[str, Bytes] = {}) -> None:
        """Opens `folder`'s model, with the arrays in `lent` as the initializers of those names."""
        self._lent = {name: ort.OrtValue.ortvalue_from_numpy(array) for name, array in lent.items()}
        for name, value in self._lent.items():
            options.add_initializer(name, value)
        _register(options, folder / LIBRARY)
        with on_given_cores():
            super().__init__(folder / MODEL, options, _PROVIDERS, enable_fallback=0)
        self.disable_fallback()

    def set_providers(self, *_: object, **__: object) -> NoReturn:
        raise UnsupportedError(
            "an accelerated session cannot be opened anew; for other providers or options, open the files "
            "that `ffncc accelerate` writes"
        )


def _register(options: Any, library: Path) -> None:
    """Loads a copy of the library from memory, since its folder may be mounted noexec."""
    with os.fdopen(os.memfd_create(LIBRARY), "wb") as copy:
        copy.write(library.read_bytes())
        copy.flush()
        link = library.with_name(f"{secrets.token_hex(8)}.so")  # The loader knows a library by its path.
        link.symlink_to(f"/proc/self/fd/{copy.fileno()}")
        options.register_custom_ops_library(str(link))


def session_options(threads: int | None, quiet: bool = False) -> Any:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads or default_threads()
    if quiet:
        options.log_severity_level = _FATAL
    return options


def plain_session(model: Path | onnx.ModelProto, threads: int | None, weights: Mapping[str, Any] = {}) -> Any:
    """Opens the original model, with `weights` in place of the initializers of those names."""
    options = session_options(threads, quiet=True)
    values = {name: ort.OrtValue.ortvalue_from_numpy(array) for name, array in weights.items()}
    for name, value in values.items():
        options.add_initializer(name, value)
    options.add_session_config_entry("session.load_model_format", "ONNX")  # whatever the file's suffix
    options.add_session_config_entry("session.disable_prepacking", "1")  # It runs only once.
    source = model if isinstance(model, Path) else model.SerializeToString()
    with on_given_cores():
        session = ort.InferenceSession(source, options, _PROVIDERS, enable_fallback=0)
    session.borrowed = values  # It reads them in place.
    return session
