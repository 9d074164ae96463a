"""The contenders of a whole-model race that run its ONNX export. Each imports only its own runtime."""

from pathlib import Path
from typing import Any

from ffncc.ir import Array


class OnnxRuntime:
    def __init__(self, path: Path, inputs: dict[str, Array], threads: int) -> None:
        from ffncc.bench.peers.onnx_runtime import session

        self.session, self.inputs = session(path, threads), inputs

    def run(self) -> Any:
        return self.session.run(None, self.inputs)[0]

    def warm_up(self) -> tuple[Array, dict[str, Any]]:
        return self.run(), {}


class OpenVino(OnnxRuntime):
    def __init__(self, path: Path, inputs: dict[str, Array], threads: int) -> None:
        from ffncc.bench.peers.open_vino import compile_model

        self.request, self.inputs = compile_model(path, threads).create_infer_request(), inputs

    def run(self) -> Any:
        return self.request.infer(self.inputs, share_inputs=True, share_outputs=True)[0]


RUNTIMES = {"ort": OnnxRuntime, "openvino": OpenVino}
