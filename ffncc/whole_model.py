"""`accelerate`, which hands a model to its host. Neither host needs the other's packages."""

import os
from pathlib import Path
from typing import Any

from ffncc.support.errors import InputError
from ffncc.support.inputs import AnyPath

ONNX_FILES = ("onnx/model.onnx", "model.onnx")  # where exporters put the model


def accelerate(model: Any, *arguments: Any, **settings: Any) -> Any:
    """Make a whole model faster, at a checked accuracy.

    A PyTorch module is changed in place. An ONNX file, an exporter's folder or an `onnx.ModelProto` gives an
    `onnxruntime.InferenceSession`. Either then has an `ffncc_report`.

    `settings` are those of `ffncc.compile`, but `sample` is an input of the model. With one, `tolerance`
    holds on the model's results. `plan` is a file from `ffncc.save_plan`, in place of planning and compiling.
    """
    if isinstance(model, str | os.PathLike) or type(model).__name__ == "ModelProto":
        from ffncc import onnxruntime

        if arguments:
            raise InputError("accelerate: give the settings for an ONNX model by name")
        source = find_onnx_file(model) if isinstance(model, str | os.PathLike) else model
        return onnxruntime.accelerate(source, **settings)
    if type(model).__name__ == "InferenceSession":
        raise InputError("accelerate: give the path of the ONNX file, and not a session")
    from ffncc import pytorch

    return pytorch.accelerate(model, *arguments, **settings)


def find_onnx_file(source: AnyPath) -> AnyPath:
    """Gives the model in an exporter's folder. Any other `source` is returned as it is."""
    if not os.path.isdir(folder := os.path.expanduser(source)):  # noqa: PTH111, PTH112 (Path's may raise)
        return source
    for name in ONNX_FILES[::-1]:
        if Path(folder, name).is_file():
            return Path(folder, name)
    paths = (path for pattern in ("*", "onnx/*") for path in Path(folder).glob(pattern))
    found = sorted(path for path in paths if path.suffix.lower() == ".onnx" and not path.name.startswith("."))
    if not found:
        raise InputError(f"{source}: has no .onnx file; export the model to ONNX, and give that file")
    if len(found) > 1:
        names = ", ".join(str(path.relative_to(folder)) for path in found)
        raise InputError(f"{source}: has several models ({names}); give one of those files")
    return found[0]
