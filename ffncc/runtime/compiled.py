"""The callable that users get for a compiled or loaded block. It needs only NumPy."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from ffncc.backend import DeviceKernel, Guarded, Kernel
from ffncc.runtime.report import Report
from ffncc.support.arrays import FLOAT32, Ports, is_on_gpu, like
from ffncc.support.errors import InputError, UnsupportedError, raise_if_out_of_memory
from ffncc.support.options import Options


class Compiled:
    """A checked block: (..., width) for each input to the same for each output, for any number of tokens."""

    def __init__(self, kernel: Kernel, ports: Ports, report: Report, options: Options) -> None:
        self.kernel, self.ports, self.report = kernel, ports, report
        self.options = dataclasses.replace(options, sample=None)
        self.d_model, self.d_out = ports.d_model, ports.outputs[0]
        self.has_residual_input = "residual" in ports.inputs
        self._is_plain = len(ports.inputs) == len(ports.outputs) == 1
        self._names = list(ports.inputs)
        self._redone_by_checks = kernel.redone if isinstance(kernel, Guarded) else 0
        self._device = kernel if isinstance(kernel, DeviceKernel) else None

    def __repr__(self) -> str:
        return f"<Compiled {self.report.name!r}: {self.ports} on {self.report.backend}>"

    @property
    def redone(self) -> int:
        """How many tokens the guard has had redone in float32, in all calls so far."""
        return self.kernel.redone - self._redone_by_checks if isinstance(self.kernel, Guarded) else 0

    def __call__(self, /, *arrays: Any, **named: Any) -> Any:
        """Runs the block on inputs given by position or by name. Several outputs come as a tuple."""
        try:
            # A clean batch goes straight to the kernel: on a tiny block, these tests are most of a call.
            if self._is_plain and len(arrays) == 1 and not named and type(x := arrays[0]) is np.ndarray:
                shape = x.shape
                if x.dtype == FLOAT32 and x.size and shape[-1:] == (self.d_model,) and x.flags.carray:
                    if len(shape) == 2:
                        return self.kernel(x)[0]
                    return self.kernel(x.reshape(-1, self.d_model))[0].reshape(*shape[:-1], self.d_out)
            if self._device and len(arrays) + len(named) == len(self._names):
                given = (*arrays, *map(named.get, self._names[len(arrays) :])) if named else arrays
                if repeated := self._device.repeat(given):
                    return repeated[0] if len(repeated) == 1 else tuple(repeated)
            inputs = self.ports.bind(arrays, named)
            outputs = (
                self._on_device(self._device, inputs)
                if self._device and is_on_gpu(inputs[0])
                else self._on_host(inputs)
            )
            return outputs[0] if len(outputs) == 1 else tuple(outputs)
        except Exception as error:
            raise_if_out_of_memory(error, "running the block", "give it fewer tokens at a time")
            raise

    def _on_host(self, inputs: list[Any]) -> Sequence[Any]:
        leading, rows = self.ports.rows(*inputs)
        widths = self.ports.outputs
        outputs = self.kernel(*rows) if len(rows[0]) else [np.empty(0, FLOAT32) for _ in widths]
        return [like(inputs[0], y.reshape(*leading, width)) for y, width in zip(outputs, widths, strict=True)]

    def _on_device(self, kernel: DeviceKernel, inputs: list[Any]) -> Sequence[Any]:
        names = self._names
        for name, tensor in zip(names, inputs, strict=True):
            if not is_on_gpu(tensor):
                raise InputError(f"{name}: is in host memory, but {names[0]} is on a GPU; move it there")
        self.ports.check(inputs)
        return kernel.on_device(*inputs)

    def save(self, path: str | os.PathLike[str], also: Sequence[str] = ()) -> None:
        """Writes one file that `ffncc.load_compiled` runs without the compiler. `also` adds CPU targets."""
        self._refuse_to_ship()

    def export_c(
        self, folder: str | os.PathLike[str], name: str = "ffn", also: Sequence[str] = ()
    ) -> list[Path]:
        """Writes a shared library and its header, and gives their paths. `also` adds CPU targets."""
        self._refuse_to_ship()

    def _refuse_to_ship(self) -> NoReturn:
        raise UnsupportedError(
            f"{self.report.name}: only a block just compiled can be saved; for a saved block, copy its file"
        )
