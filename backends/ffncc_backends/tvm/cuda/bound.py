"""Launches with all but their tensors' addresses worked out, so that a repeated call is cheap."""

import threading
from array import array
from collections.abc import Callable, Mapping, Sequence
from ctypes import c_void_p
from dataclasses import dataclass
from functools import partial
from operator import add
from typing import Any

from cuda.bindings import driver as cu

from ffncc_backends.tvm.cuda.driver import Gpu, call
from ffncc_backends.tvm.cuda.launch import CONSTANT, SCRATCH, KernelLaunch, KernelSpec
from ffncc_backends.tvm.cuda.sequence import LaunchSequence
from ffncc_backends.tvm.cuda.tensors import TensorLibrary


class BoundSequence:
    """A launch sequence that is bound to loaded kernels and a stream.

    Each distinct argument has a 64-bit slot, which launches point at. A 32-bit one is its low half.
    """

    def __init__(
        self, gpu: Gpu, sequence: LaunchSequence, functions: Mapping[KernelSpec, Any], stream: int
    ) -> None:
        self._gpu, self.scratch_bytes = gpu, sequence.scratch_bytes
        workspace = SCRATCH, sequence.scratch_bytes
        arguments = {workspace, *(each for launch in sequence.launches for each in launch.arguments)}
        self._slots = array("Q", (offset for _, offset in arguments))
        self._moving = [(slot, *each) for slot, each in enumerate(arguments) if each[0] != CONSTANT]
        slots = {each: self._slots.buffer_info()[0] + 8 * slot for slot, each in enumerate(arguments)}
        # The driver copies arguments during a launch, so calls only have to take turns for that long.
        self._lock = threading.Lock()

        self._launches: list[Callable[[], object]] = []
        self._tables = []  # The driver gets only their addresses.
        for launch in sequence.launches:
            places = [slots[argument] for argument in launch.arguments]
            if isinstance(launch, KernelLaunch):
                self._tables.append(table := array("Q", places))
                how = (*launch.shape, cu.CUstream(stream), table.buffer_info()[0], 0)
                self._launches.append(partial(call, cu.cuLaunchKernel, functions[launch.spec], *how))
            else:
                with gpu:
                    matmul = gpu.matmul(launch.shape)
                pointers = [*map(c_void_p.from_address, (*places, slots[workspace])), c_void_p(stream)]
                self._launches.append(partial(matmul.enqueue, *pointers))
                self.scratch_bytes = max(self.scratch_bytes, sequence.scratch_bytes + matmul.workspace_bytes)

    def enqueue(self, addresses: Sequence[int]) -> None:
        """Launches on `addresses`: those of the ports' tensors, and then that of the scratch memory."""
        if not self._gpu.is_current():
            with self._gpu:
                return self.enqueue(addresses)
        with self._lock:
            for slot, base, offset in self._moving:
                self._slots[slot] = addresses[base] + offset
            for launch in self._launches:
                launch()
        return None


@dataclass(frozen=True)
class TensorCall:
    """A call that is ready for any tensors of one signature. It allocates outputs and scratch memory."""

    library: TensorLibrary
    captured: list[object]  # keeps alive the tensors that CUDA graphs use
    output_shapes: list[tuple[int, ...]]
    scratch_size: int
    pieces: list[tuple[BoundSequence, list[int] | None]]  # each with the bytes that it skips of each tensor

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        x, library = inputs[0], self.library
        outputs = [library.empty(x, *shape) for shape in self.output_shapes]
        tensors = (*inputs, *outputs, library.empty(x, self.scratch_size))
        addresses = [*map(library.address, tensors)]
        for sequence, skipped in self.pieces:
            sequence.enqueue([*map(add, addresses, skipped)] if skipped else addresses)
        if library.must_keep_alive(x):
            self.captured.append(tensors)
        return outputs
