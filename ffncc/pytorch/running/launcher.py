"""Calls compiled blocks with tensors. Nothing else in this package knows how a kernel is called."""

import ctypes
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ffncc.backend import DeviceKernel, Kernel, Unpackable
from ffncc.compiler.built import Built
from ffncc.ir import Weight
from ffncc.pytorch.running.threads import team_address, team_size
from ffncc.pytorch.weights.pages import unmap_pages
from ffncc.runtime.block import NativeBlock
from ffncc.runtime.compiled import Compiled
from ffncc.runtime.memory import address_of
from ffncc.support.errors import InputError

_FLOAT32 = torch.float32
# A quick view of any memory, which a tensor does not offer.
_view_at = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_READ_ONLY = 0x100  # PyBUF_READ


class Launcher:
    """Calls one compiled block, on the CPU or a GPU."""

    def __init__(self, compiled: Compiled, device: torch.device, threads: int | None) -> None:
        self.compiled, self.device, self.threads = compiled, device, threads
        self.name = compiled.report.name
        self.input_widths = list(compiled.ports.inputs.values())
        self.output_widths = list(compiled.ports.outputs)
        self.place = 0  # of its first output among the kernel's
        self._d_model = self.input_widths[0]
        self.native = compiled.kernel if isinstance(compiled.kernel, NativeBlock) else None
        self._on_gpu = compiled.kernel if isinstance(compiled.kernel, DeviceKernel) else None
        if self.native and (team := team_address()):
            self.native.borrow_threads(team)

    def launch(self, inputs: Sequence[Tensor], dtypes: Sequence[torch.dtype]) -> list[Tensor]:
        """Runs the kernel on plain tensors. The outputs are new, and have `dtypes`."""
        x, native = inputs[0], self.native
        if self._on_gpu and dtypes.count(x.dtype) == len(dtypes):
            # A GPU's kernel reads any of the float dtypes, and gives that of the first input.
            if (outputs := self._on_gpu.repeat(inputs)) is None:
                self._check(inputs)
                outputs = self._on_gpu.on_device(*inputs)
            return list(outputs)
        if len(inputs) > 1 or (*x.shape,)[-1:] != (self._d_model,) or not (native and x.is_cpu):
            self._check(inputs)
        return self.launch_checked(inputs, dtypes)

    def launch_checked(self, inputs: Sequence[Tensor], dtypes: Sequence[torch.dtype]) -> list[Tensor]:
        """Runs the kernel on inputs whose shapes and device are known to be right."""
        native, shape = self.native, (*inputs[0].shape,)
        if native is None:
            found = self.compiled(*(each.detach().float().contiguous() for each in inputs))
            outputs = list(found) if isinstance(found, tuple) else [found]
            return [y.to(dtype) for y, dtype in zip(outputs, dtypes, strict=True)]
        rows = [each.contiguous() if each.dtype is _FLOAT32 else each.float().contiguous() for each in inputs]
        outputs = [rows[0].new_empty(*shape[:-1], width) for width in self.output_widths]
        if tokens := math.prod(shape[:-1]):
            native.threads = team_size(self.threads)
            native.run([each.data_ptr() for each in rows + outputs], tokens)
        return [y if dtype is _FLOAT32 else y.to(dtype) for y, dtype in zip(outputs, dtypes, strict=True)]

    def _check(self, inputs: Sequence[Tensor]) -> None:
        self.compiled.ports.check(inputs)
        if any(x.device != self.device for x in inputs):
            raise InputError(f"{self.name}: runs on {self.device}; move its inputs there")

    @property
    def can_join(self) -> bool:
        """Whether the block may be built again as part of a larger kernel. Experts are too large to copy."""
        block = self.compiled
        is_dense = isinstance(block, Built) and all(node["op"] != "route" for node in block.record["nodes"])
        return is_dense and isinstance(block.kernel, Unpackable) and self.device.type == "cpu"

    def weights(self) -> list[Weight]:
        """Gives the weights that the kernel can give back, as it holds them: perhaps rounded, or rescaled."""
        return unpacked(self.compiled.kernel)

    def __deepcopy__(self, memo: object) -> "Launcher":
        return self  # A kernel never changes.


def unpacked(kernel: Kernel) -> list[Weight]:
    """Gives a kernel's weights. Those that only a redone token reads then leave resident memory again."""
    weights = kernel.unpack() if isinstance(kernel, Unpackable) else []
    if isinstance(kernel, NativeBlock):
        unmap_pages(address_of(kernel.build.cold_weights), len(kernel.build.cold_weights))
    return weights


class SharedOutputs:
    """The outputs of a kernel's last call that nobody has taken yet, with a copy of that call's input.

    An input is known by its values, since nothing tells of a write to an inference tensor.
    """

    def __init__(self, launcher: Launcher) -> None:
        self.launcher = launcher
        self.dtypes = [_FLOAT32] * len(launcher.output_widths)
        self.last: tuple[object, bytes, dict[int, Tensor]] = None, b"", {}

    def take(self, x: Tensor, place: int) -> Tensor:
        """Gives one output for `x`, which is contiguous float32 on the CPU."""
        kind, values, outputs = self.last
        own_kind = x.shape, torch.is_inference_mode_enabled()
        own_values = _view_at(x.data_ptr(), x.nbytes, _READ_ONLY) if x.numel() else b""
        is_same = kind == own_kind and values.startswith(own_values)  # `==` would go byte by byte.
        if not is_same or (y := outputs.pop(place, None)) is None:
            outputs = dict(enumerate(self.launcher.launch([x], self.dtypes)))
            y = outputs.pop(place)
            self.last = own_kind, bytes(own_values), outputs
        elif not outputs:
            self.last = None, b"", outputs
        return y


class OutputLauncher(Launcher):
    """Gives one output of a kernel that has several. The first to be called computes them all."""

    def __init__(self, shared: SharedOutputs, place: int, name: str) -> None:
        vars(self).update(vars(shared.launcher))
        self.shared, self.place, self.name = shared, place, name
        self.output_widths = [self.output_widths[place]]

    def launch(self, inputs: Sequence[Tensor], dtypes: Sequence[torch.dtype]) -> list[Tensor]:
        [x], [dtype] = inputs, dtypes
        if not x.is_cpu:
            self._check(inputs)
        y = self.shared.take(x.contiguous() if x.dtype is _FLOAT32 else x.float().contiguous(), self.place)
        return [y if dtype is _FLOAT32 else y.to(dtype)]
