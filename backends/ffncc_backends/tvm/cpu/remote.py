"""A kernel that is built here and runs on another device, through TVM's RPC."""

import contextlib
import tarfile
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import tvm
import tvm.rpc
from ffncc.ir import Array, Graph
from ffncc.runtime.block import Build, Floats
from ffncc.runtime.c import build_words, feature_mask, host_source
from ffncc.runtime.targets import TARGETS, Target, find_target
from ffncc.support.errors import DeviceError, UnsupportedError
from ffncc.support.machine import COMMON_L2_BYTES
from ffncc_backends.tvm.cpu.kernel import CpuKernel


class RemoteDevice:
    """A session with an RPC server. It builds the short C host itself, so no cross-compiler is needed."""

    def __init__(self, address: str) -> None:
        self.address = address
        host, _, port = address.rpartition(":")
        with self.reporting_errors("cannot start a session"), tempfile.TemporaryDirectory() as folder:
            self._session = tvm.rpc.connect(host.strip("[]"), int(port))
            source, archive = Path(folder, "host.cc"), Path(folder, "host.tar")
            source.write_text(host_source("host.c", "rpc.c"))
            with tarfile.open(archive, "w") as tar:
                tar.add(source, source.name)
            self._session.upload(str(archive))
            self.functions = self._session.load_module(archive.name)
            facts = self.tensor(np.zeros(4, np.int64))
            self.functions["describe"](facts)
            x86, self.features, self.cores, l2_bytes = facts.numpy().tolist()
        self.machine = "x86_64" if x86 else "aarch64"
        self.l2_bytes = l2_bytes if l2_bytes > 0 else COMMON_L2_BYTES

    @contextlib.contextmanager
    def reporting_errors(self, failure: str = "the connection was lost") -> Iterator[None]:
        try:
            yield
        except (RuntimeError, OSError, ValueError) as error:
            if _DEVICES.get(self.address) is self:
                del _DEVICES[self.address]
            cause = str(error).strip().splitlines()[-1:] or [type(error).__name__]
            raise DeviceError(
                f"{self.address}: {failure} ({cause[0]}); check that TVM's RPC server runs there "
                "and has a C++ compiler. What tuning had learnt is kept"
            ) from error

    def tensor(self, array: Array) -> Any:
        return tvm.runtime.tensor(array, self._session.cpu())

    def runs(self, target: Target) -> bool:
        return target.machine == self.machine and not feature_mask(target) & ~self.features

    def find_target(self, name: str) -> Target:
        if name == "native":
            return next(target for target in TARGETS.values() if self.runs(target))
        if not self.runs(target := find_target(name)):
            raise UnsupportedError(f"{self.address}: its CPU does not run {name}; use target='native'")
        return target


# A server takes one session at a time, so a device's kernels share one, which ends with the last of them.
_DEVICES: weakref.WeakValueDictionary[str, RemoteDevice] = weakref.WeakValueDictionary()


def connect(address: str) -> RemoteDevice:
    return _DEVICES.get(address) or _DEVICES.setdefault(address, RemoteDevice(address))


class RemoteKernel(CpuKernel):
    """A CPU kernel whose calls and timings happen on a remote device."""

    def __init__(self, graph: Graph, device: RemoteDevice, target: str, threads: int | None) -> None:
        self._device = device
        self._weights: list[_RemoteResource] = []
        self._opened: _RemoteResource | None = None
        super().__init__(graph, device.find_target(target), threads or device.cores, device.l2_bytes)

    def use(self, build: Build) -> None:
        super().use(build)
        device = self._device
        with device.reporting_errors():
            # One byte more, since nothing can be mapped with none.
            if not self._weights:
                for weights in (build.weights, np.append(build.cold_weights, np.uint8(0))):
                    address = device.functions["keep"](device.tensor(weights), len(weights))
                    self._weights.append(_RemoteResource(device, "release", address, len(weights)))
            words, code = build_words(build), np.frombuffer(build.image.code, np.uint8)
            parts = device.tensor(words), device.tensor(code)
            addresses = (held.handle for held in self._weights)
            handle = device.functions["open_block"](*parts, *addresses, self.threads)
        self._opened = _RemoteResource(device, "close_block", handle)

    @property
    def runs_here(self) -> bool:
        return True

    @property
    def where(self) -> str:
        return f"{super().where}, on {self._device.address}"

    @property
    def redone(self) -> int:
        with self._device.reporting_errors():
            return int(self._device.functions["redone"](self._opened and self._opened.handle))

    @property
    def local_threads(self) -> int:
        return 0

    def machine(self) -> object:
        return [self._device.machine, self._device.features, self._device.cores, self._device.l2_bytes]

    def _call(self, inputs: Sequence[Floats], evicted: int) -> tuple[list[Any], float]:
        device, tokens = self._device, len(inputs[0])
        outputs = [device.tensor(np.zeros((tokens, width), np.float32)) for width in self.build.ports.outputs]
        handle = self._opened and self._opened.handle
        nanoseconds = device.functions["run_block"](
            handle, tokens, evicted, *map(device.tensor, inputs), *outputs
        )
        if nanoseconds < 0:
            raise DeviceError(f"{device.address}: refused the block its scratch memory or its threads")
        return outputs, nanoseconds / 1e9

    def __call__(self, *inputs: Floats) -> list[Floats]:
        with self._device.reporting_errors():
            return [output.numpy() for output in self._call(inputs, 0)[0]]

    def time_cold(self, *inputs: Floats) -> float:
        with self._device.reporting_errors():
            return self._call(inputs, len(self.build.weights))[1]


class _RemoteResource:
    """A handle on the device, which its function `release` frees when this object is collected."""

    def __init__(self, device: RemoteDevice, release: str, handle: int, *more: int) -> None:
        if not handle:
            raise UnsupportedError(f"{device.address}: has no memory for the block, or does not let it run")
        self.handle = handle
        weakref.finalize(self, _release, device, release, handle, *more)


def _release(device: RemoteDevice, function: str, *arguments: int) -> None:
    with contextlib.suppress(DeviceError), device.reporting_errors():
        device.functions[function](*arguments)
