"""ffncc: a graph compiler for the transformer feed-forward block."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ffncc.support.errors import (
    AccuracyError,
    DeviceError,
    Error,
    InputError,
    OutOfMemoryError,
    ShapeError,
    UnsupportedError,
)
from ffncc.support.version import __version__ as __version__

if TYPE_CHECKING:
    from ffncc.compiler.built import compile as compile
    from ffncc.compiler.export import export_onnx as export_onnx
    from ffncc.compiler.tracing import trace as trace
    from ffncc.compiler.verification import verify as verify
    from ffncc.frontends import load as load
    from ffncc.frontends import load_model as load_model
    from ffncc.hosts.plan import save_plan as save_plan
    from ffncc.runtime.load import load_compiled as load_compiled
    from ffncc.whole_model import accelerate as accelerate

# Imported on first use, so that running a saved block needs none of the compiler's dependencies.
_HOMES = {
    "accelerate": "ffncc.whole_model",
    "compile": "ffncc.compiler.built",
    "export_onnx": "ffncc.compiler.export",
    "load": "ffncc.frontends",
    "load_compiled": "ffncc.runtime.load",
    "load_model": "ffncc.frontends",
    "save_plan": "ffncc.hosts.plan",
    "trace": "ffncc.compiler.tracing",
    "verify": "ffncc.compiler.verification",
}

__all__ = [
    "AccuracyError",
    "DeviceError",
    "Error",
    "InputError",
    "OutOfMemoryError",
    "ShapeError",
    "UnsupportedError",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ffncc' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, *_HOMES]
