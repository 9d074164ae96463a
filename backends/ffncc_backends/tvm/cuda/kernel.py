"""Builds, launches and times a block on a GPU. Its sources are given, so this needs no TVM."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import numpy as np

from ffncc.backend import GpuCode, Schedule
from ffncc.cache import digest
from ffncc.ir import Array, Graph, Weight
from ffncc.support.errors import UnsupportedError
from ffncc_backends.tvm.cuda import nvrtc
from ffncc_backends.tvm.cuda.bound import BoundSequence, TensorCall
from ffncc_backends.tvm.cuda.driver import Gpu
from ffncc_backends.tvm.cuda.launch import KernelSpec
from ffncc_backends.tvm.cuda.migrations import released_schedules
from ffncc_backends.tvm.cuda.plan import DTYPES, LaunchPlan, MatmulStep, plans_for
from ffncc_backends.tvm.cuda.schedules import Schedules
from ffncc_backends.tvm.cuda.sequence import LaunchSequence
from ffncc_backends.tvm.cuda.tensors import LIBRARIES, TensorLibrary, library_of, readable
from ffncc_backends.tvm.cuda.weights import DeviceWeights

TOKENS_AT_ONCE = 16384  # Longer inputs go in pieces, which bounds the scratch memory and the grid.
_CALLS_KEPT = 1024

# By stream and signatures. A block's programs share one such cache, which any new schedule clears.
Calls = dict[Hashable, TensorCall]


class CudaProgram:
    """One plan's loaded kernels and schedules. It takes and gives float32, rounded to the plan's dtype."""

    runs_here = True
    token_ranges: Sequence[int] = (8, 16, 32, 64, 128, 256, 512, 1024, 2048, 8192)

    def __init__(
        self, plan: LaunchPlan, gpu: Gpu, weights: DeviceWeights, code: GpuCode, calls: Calls
    ) -> None:
        self.plan, self.gpu, self.weights, self._calls = plan, gpu, weights, calls
        self._sources, self._cubins = code.sources, code.cubins if code.arch == gpu.arch else {}
        self.schedules = Schedules(plan, self.token_ranges, code.sources, gpu)
        self._captured: list[object] = []
        self._functions: dict[KernelSpec, Any] = {}

    def load(self) -> None:
        """Builds all that the present schedules launch, so that no call has to."""
        self._load(spec for tokens in self.token_ranges for spec in self.schedules.specs(tokens))

    def __call__(self, *inputs: Array) -> list[Array]:
        tokens, dtype = len(inputs[0]), self.plan.dtype
        outputs = [np.empty((tokens, width), dtype) for width in self.plan.graph.ports.outputs]
        for start in range(0, tokens, TOKENS_AT_ONCE):
            piece = slice(start, start + TOKENS_AT_ONCE)
            rounded = [rows[piece].astype(dtype, copy=False) for rows in inputs]
            with self._staged(rounded) as (enqueue, results):
                enqueue()
                for result, y in zip(results, outputs, strict=True):
                    self.gpu.download(result, y[piece])
        return [y.astype(np.float32, copy=False) for y in outputs]

    def tensor_call(self, library: TensorLibrary, inputs: Sequence[Any], stream: int) -> TensorCall:
        """Prepares a call for tensors like these, which kernels can read as they lie."""
        leading, widths = tuple(inputs[0].shape[:-1]), self.plan.graph.ports.outputs
        dtypes = [library.names[tensor.dtype] for tensor in (*inputs, *[inputs[0]] * len(widths))]
        row_bytes = [port.width * DTYPES[dtype] for port, dtype in zip(self.plan.ports, dtypes, strict=True)]
        tokens = math.prod(leading)
        counts = {start: min(TOKENS_AT_ONCE, tokens - start) for start in range(0, tokens, TOKENS_AT_ONCE)}
        calls = {count: self._bind(count, dtypes, stream) for count in set(counts.values())}
        pieces = [
            (calls[count], [start * size for size in (*row_bytes, 0)] if start else None)
            for start, count in counts.items()
        ]
        scratch_size = max((call.scratch_bytes for call in calls.values()), default=0) // DTYPES[dtypes[0]]
        shapes = [(*leading, width) for width in widths]
        return TensorCall(library, self._captured, shapes, scratch_size + 1, pieces)

    def describe(self) -> dict[str, str]:
        arithmetic = "; ".join(dict.fromkeys(map(_arithmetic, self.plan.matmuls.values())))
        return {"arithmetic": arithmetic or "float32", **self.schedules.describe()}

    @cached_property
    def tuning_key(self) -> str:
        names = (spec.name for spec in KernelSpec.every(self.plan, self.gpu.shared_limit))
        code = [self._sources[name] for name in names if name in self._sources]
        return digest(code, self.gpu.name, self.gpu.arch, self.gpu.processors)

    def choices(self, tokens: int) -> Mapping[str, Sequence[int]]:
        return self.schedules.choices(tokens)

    def schedule(self, tokens: int) -> Schedule:
        return dict(self.schedules.chosen[self.schedules.range_of(tokens)])

    def set_schedule(self, tokens: int, schedule: Schedule) -> None:
        if not self.schedules.offers(tokens, schedule):
            raise UnsupportedError(f"the schedule {dict(schedule)} is not among {self.choices(tokens)}")
        self._load(self.schedules.specs(tokens, schedule))
        self.schedules.chosen[self.schedules.range_of(tokens)] = dict(schedule)
        self._calls.clear()

    def time(self, tokens: int) -> float:
        # Zeros would flatter the tensor cores, which then draw less power.
        tokens, rng = min(tokens, TOKENS_AT_ONCE), np.random.default_rng(0)
        # Whoever asks for bfloat16 arithmetic most likely has bfloat16 tensors.
        is_rounded = not all(step.is_float32 for step in self.plan.matmuls.values())
        dtype = "bfloat16" if self.plan.dtype == "float32" and is_rounded else self.plan.dtype
        rows = [
            np.resize(rng.standard_normal((17, width)).astype(dtype), (tokens, width))
            for width in self.plan.graph.ports.inputs.values()
        ]
        with self._staged(rows) as (enqueue, _):
            enqueue()  # The first touch of new memory is slow.
            return self.gpu.time(enqueue)

    @contextmanager
    def _staged(self, inputs: Sequence[Array]) -> Iterator[tuple[Callable[[], None], list[int]]]:
        """Copies the inputs to the GPU. Yields a function that launches on them, and output addresses."""
        x, ports, addresses = inputs[0], self.plan.ports, []
        bound = self._bind(len(x), [str(x.dtype)] * len(ports), 0)
        with self.gpu:
            try:
                for size in (*(x.itemsize * len(x) * port.width for port in ports), bound.scratch_bytes):
                    addresses.append(self.gpu.allocate(size))
                for address, rows in zip(addresses, inputs, strict=False):
                    self.gpu.upload(address, rows)
                yield partial(bound.enqueue, addresses), addresses[len(inputs) : -1]
            finally:
                self.gpu.free(addresses)

    def _bind(self, tokens: int, dtypes: Sequence[str], stream: int) -> BoundSequence:
        sequence = LaunchSequence(
            self.plan, self.schedules.tiling(tokens), self.weights.addresses, tokens, dtypes
        )
        self._load(sequence.specs)
        return BoundSequence(self.gpu, sequence, self._functions, stream)

    def _load(self, specs: Iterable[KernelSpec]) -> None:
        if new := [spec for spec in dict.fromkeys(specs) if spec not in self._functions]:
            missing = {each.name: self._sources[each.name] for each in new if each.name not in self._cubins}
            cubins = {**self._cubins, **nvrtc.cubins_for(missing, self.gpu.arch)}
            self._functions |= {spec: self.gpu.load(spec, cubins[spec.name]) for spec in new}


class CudaKernel(CudaProgram):
    """A block on a GPU: the float32 program, which takes any tensor, with those for 16-bit tensors."""

    def __init__(self, graph: Graph, gpu: Gpu, code: GpuCode) -> None:
        plan, *narrow = plans_for(graph)
        super().__init__(plan, gpu, DeviceWeights(gpu, plan, graph), code, {})
        self.narrow = {each.dtype: CudaProgram(each, gpu, self.weights, code, self._calls) for each in narrow}
        self._adopted: dict[str, CudaProgram] = {}
        self._names = list(graph.inputs)
        self.schedules.take(released_schedules(plan, gpu))
        for program in (self, *self.narrow.values()) if code.schedules else ():
            program.schedules.take(code.schedules.get(program.tuning_key, {}))

    @property
    def code(self) -> GpuCode:
        schedules = {each.tuning_key: each.schedules.chosen for each in (self, *self.narrow.values())}
        return GpuCode(self._sources, self.gpu.arch, schedules=schedules)

    @property
    def adopted(self) -> Set[str]:
        return self._adopted.keys()

    def adopt(self, dtype: str) -> None:
        self.narrow[dtype].load()
        self._adopted[dtype] = self.narrow[dtype]
        self._calls.clear()

    def on_device(self, *inputs: Any) -> list[Any]:
        x, device = inputs[0], self.gpu.ordinal
        library = library_of(x)
        clean = [
            readable(name, library, each, device) for name, each in zip(self._names, inputs, strict=True)
        ]
        stream, dtype = library.stream(device), clean[0].dtype
        if (call := self._calls.get(key := (stream, *map(library.signature, clean)))) is None:
            if len(self._calls) >= _CALLS_KEPT:
                self._calls.clear()
            program = self._adopted.get(library.names[dtype], self)
            call = self._calls[key] = program.tensor_call(library, clean, stream)
        outputs = call(clean)
        return outputs if dtype == x.dtype else [library.cast_back(y, x) for y in outputs]

    def repeat(self, inputs: Sequence[Any]) -> list[Any] | None:
        library = LIBRARIES.get(type(inputs[0]))
        if library is None or not all(isinstance(tensor, library.kind) for tensor in inputs):
            return None
        call = self._calls.get((library.stream(self.gpu.ordinal), *map(library.signature, inputs)))
        return None if call is None else call(inputs)

    def describe(self) -> dict[str, str]:
        gpu = self.gpu
        lines = {"device": f"{gpu.name} ({gpu.arch}, {gpu.processors} multiprocessors)", **super().describe()}
        for dtype, program in self._adopted.items():
            lines |= {f"{dtype} {heading}": text for heading, text in program.describe().items()}
        return lines

    def unpack(self) -> list[Weight]:
        return self.weights.download()


def _arithmetic(matmul: MatmulStep) -> str:
    if not matmul.is_float32:
        return f"{matmul.operand.dtype} products, float32 sums"
    return f"float32, in our tiles as {'two' if matmul.is_widened else 'three'} TF32 products"
