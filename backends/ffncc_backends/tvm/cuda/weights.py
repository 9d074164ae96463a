"""Uploads a block's weights to a GPU, and downloads them again."""

import weakref
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ffncc.ir import Array, Graph, Weight
from ffncc_backends.tvm.cuda.driver import Gpu
from ffncc_backends.tvm.cuda.plan import LaunchPlan, Memory, Panel, pointers


class DeviceWeights:
    """A block's weights on a GPU. Vectors are float32; one copy of each matrix serves us and cuBLASLt."""

    def __init__(self, gpu: Gpu, plan: LaunchPlan, graph: Graph) -> None:
        self._gpu, self._stand_ins = gpu, plan.graph.weights
        self._names = [weight.name for weight in graph.weights]
        self.addresses: dict[Memory, int] = {}
        owned: list[int] = []
        # At exit the driver may have shut down already, and it frees everything anyway.
        weakref.finalize(self, gpu.free, owned).atexit = False
        given = dict(zip(self._stand_ins, graph.weights, strict=True))

        def allocate(memory: Memory, size: int) -> int:
            owned.append(gpu.allocate(size))
            self.addresses[memory] = owned[-1]
            return owned[-1]

        with gpu:
            for memory in dict.fromkeys(memory for step in plan.steps for memory in pointers(step)):
                if isinstance(memory, Weight):
                    values = np.ascontiguousarray(given[memory].dense())
                    gpu.upload(allocate(memory, values.nbytes), values)
                elif isinstance(memory, Panel):
                    start = allocate(memory, memory.nbytes)
                    for weight, expert, offset, padded in _matrices(memory):
                        padded[:, : memory.depth] = given[weight].values[expert]
                        gpu.upload(start + offset, padded)
            gpu.synchronize()  # The last copy may be under way still, and other streams do not wait for it.

    def download(self) -> list[Weight]:
        found: dict[Weight, Array] = {w: np.empty(w.shape, w.values.dtype) for w in self._stand_ins}
        with self._gpu:
            for memory, start in self.addresses.items():
                if isinstance(memory, Weight):
                    found[memory][...] = self._gpu.download(start, np.empty(memory.shape, np.float32))
                elif isinstance(memory, Panel):
                    for weight, expert, offset, padded in _matrices(memory):
                        found[weight][expert] = self._gpu.download(start + offset, padded)[:, : memory.depth]
        return [replace(w, name=name, values=found[w]) for w, name in zip(found, self._names, strict=True)]


def _matrices(panel: Panel) -> Iterator[tuple[Weight, tuple[int, ...], int, Array]]:
    """Yields each matrix's weight, its expert's index, its offset in the panel, and a host buffer for it."""
    first = panel.weights[0]
    padded, offset = np.zeros((panel.width, panel.pitch), first.values.dtype), 0
    for expert in np.ndindex(first.shape[:-2]):
        for weight in panel.weights:
            yield weight, expert, offset, padded
            offset += padded.nbytes
