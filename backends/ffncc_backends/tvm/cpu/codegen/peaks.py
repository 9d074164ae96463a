"""Emits loops that only multiply or only read, to measure a machine's limits."""

from ffncc.runtime.abi import LINE
from ffncc.runtime.targets import Target
from ffncc_backends.tvm.cpu.codegen import amx_tile
from ffncc_backends.tvm.cpu.codegen.tir import (
    Module,
    T,
    Variable,
    div,
    i64,
    instruction,
    loop,
    pointer,
    steps,
)
from ffncc_backends.tvm.cpu.codegen.vectors import Vectors

# Hardware prefetchers bring more from several streams than from one.
_STREAMS = 8


def emit_peaks(target: Target) -> Module:
    """Emits functions that each take memory and a count, of iterations or of bytes."""
    module = Module()
    v = Vectors(module, target)
    with module.function("fma", 2) as [memory, turns]:
        factor = module.load(v.floats, memory)
        sums = [
            Variable(module.load(v.floats, memory)) for _ in range(target.tile_rows * target.tile_vectors)
        ]
        with loop(turns):
            for total in sums:
                total.set(v.fma(factor, factor, total.get()))
        for total in sums:
            module.store(total.get(), memory, LINE)
    with module.function("read", 2) as [memory, size]:
        length = div(size, _STREAMS)
        with steps(0, length, LINE) as offset:
            for stream in range(_STREAMS):
                module.load("int32", memory + length * stream, offset)
    if target.has("amx-tile"):
        with module.function("amx", 2) as [memory, turns]:
            amx_tile.configure(module, memory, 16)
            for register in range(8):
                instruction("x86.tileloadd64", T.int8(register), pointer(memory, LINE), i64(LINE))
            with loop(turns):
                for register in range(4):
                    instruction(
                        "x86.tdpbf16ps", *map(T.int8, (register, 4 + register // 2, 6 + register % 2))
                    )
            amx_tile.release()
    return module
