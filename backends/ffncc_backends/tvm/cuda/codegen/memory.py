"""A kernel's view of its arguments, and of rows in global memory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from ffncc.ir import Weight
from ffncc_backends.tvm.cuda.codegen import tir
from ffncc_backends.tvm.cuda.codegen.tir import Expr, Registers
from ffncc_backends.tvm.cuda.launch import QUAD, CommonArguments
from ffncc_backends.tvm.cuda.plan import DTYPES, Buffer, Memory


@dataclass(frozen=True)
class Quads:
    """The places of a thread's `count` quads, each four neighbouring numbers. Only rows are in range."""

    count: int
    row: Callable[[Expr], Expr]
    column: Callable[[Expr], Expr]
    one_column: bool = False


@dataclass(frozen=True)
class GlobalMatrix:
    """Rows in global memory. For a caller's tensor, `dtype` is the argument with its place in DTYPES.

    It may be a part of wider rows: their columns `first`, `first + step` and so on.
    """

    address: Expr
    width: int
    pitch: int
    dtype: Expr = "float32"
    first: int = 0
    step: int = 1

    def part(self, columns: range) -> "GlobalMatrix":
        return replace(self, width=len(columns), first=columns.start, step=columns.step)

    @property
    def _run(self) -> int:
        """The numbers in one access."""
        is_aligned = self.step == 1 and not any(size % QUAD for size in (self.first, self.width, self.pitch))
        return QUAD if is_aligned else 1

    def read(self, quads: Quads) -> Registers:
        """Loads as float32. A column past the end repeats an earlier one, so a width of 1 is broadcast."""
        values = tir.registers(quads.count * QUAD)
        run = self._run
        for dtype in self._dtypes():
            size = DTYPES[dtype]
            words = max(1, run * size // 4)
            raw = values if size == 4 else tir.registers(quads.count * QUAD, "uint32")
            # All the loads come before any use of one, so that their waits overlap.
            with tir.unrolled(quads.count) as quad, tir.unrolled(QUAD // run) as part:
                column = tir.smaller(quads.column(quad) + part, self.width - run)
                address = self._at(quads.row(quad), column, size)
                tir.load("global", tir.span(raw, quad * QUAD + part, words), address, min(32, 8 * run * size))
            if size == 2:
                with tir.unrolled(quads.count * QUAD // run) as access:
                    for place in range(run):
                        value = tir.widen(raw[access * run + place // 2], place % 2, dtype)
                        tir.assign(values, access * run + place, value)
        return values

    def write(self, quads: Quads, values: Registers, is_live: Callable[[Expr], Expr] | None = None) -> None:
        """Stores the quads that are live, leaving out columns past the end."""
        run = self._run
        for dtype in self._dtypes():
            size = DTYPES[dtype]
            with tir.unrolled(quads.count) as quad, tir.unrolled(QUAD // run) as part:
                column, words = quads.column(quad) + part, tir.span(values, quad * QUAD + part, run)
                if size == 2:
                    pairs = (words[place : place + 2] for place in range(0, run, 2))
                    words = [tir.narrow(pair[0], pair[-1], dtype) for pair in pairs]
                with tir.when(column < self.width, *([is_live(quad)] if is_live else [])):
                    address = self._at(quads.row(quad), column, size)
                    tir.store("global", address, words, min(32, 8 * run * size))

    def _at(self, row: Expr, column: Expr, size: int) -> Expr:
        start = self.address + tir.wide(row) * (self.pitch * size)
        return start + tir.wide((self.first + column * self.step) * size)

    def _dtypes(self) -> Iterator[str]:
        """Yields each dtype that it may have. Code that is built meanwhile runs only for that one."""
        if isinstance(self.dtype, str):
            yield self.dtype
            return
        for code, dtype in enumerate(DTYPES):
            with tir.when(self.dtype == code):
                yield dtype


@dataclass(frozen=True)
class KernelFrame:
    """A kernel's arguments, its thread's indices, and the address of its `shared` memory."""

    common: CommonArguments[Expr]
    addresses: dict[Memory, Expr]
    dtypes: dict[Buffer, Expr]  # of the caller's tensors
    block_index: tuple[Expr, Expr, Expr]
    thread: Expr
    threads: int
    shared: Expr

    def matrix(self, memory: Buffer | Weight) -> GlobalMatrix:
        address = self.addresses[memory]
        if isinstance(memory, Weight):
            return GlobalMatrix(address, memory.shape[-1], memory.shape[-1])
        return GlobalMatrix(address, memory.width, memory.pitch, self.dtypes.get(memory, memory.dtype))

    def counter(self, place: Expr) -> Expr:
        return self.common.counters + tir.wide(4 * (self.common.first_counter + place))
