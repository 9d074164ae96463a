"""The function that copies packed weights from one target's layout to another's, as a table directs."""

from collections.abc import Callable

from ffncc.runtime.abi import COPY_WORDS, WORD, Conversion, Copy, Side
from ffncc.runtime.targets import Target
from ffncc_backends.tvm.cpu.codegen.tir import Expr, Module, T, div, equal, let, loop, mod, steps, when
from ffncc_backends.tvm.cpu.codegen.vectors import Vectors

_VECTOR = 16  # bytes in a register of every target


def emit_repack(target: Target) -> Module:
    """`target` is an architecture's least, so that one image serves all of its CPUs."""
    module = Module()
    vectors = Vectors(module, target)
    with module.function("ffncc_repack", 3) as [table, count, memories], loop(count) as number:
        row = let(table + number * COPY_WORDS * WORD)
        copy = {field: module.word(row, field) for field in Copy}
        sides = [
            {field: module.word(row, len(Copy) + side * len(Side) + field) for field in Side}
            for side in range(2)
        ]
        word_bytes = [side[Side.WORD_STRIDE] for side in sides]

        def start(side: dict[Side, Expr], expert: Expr, piece: Expr) -> Expr:
            strip, part = div(piece, side[Side.PIECES]), mod(piece, side[Side.PIECES])
            return let(
                module.word(memories, side[Side.MEMORY])
                + side[Side.OFFSET]
                + expert * side[Side.EXPERT_STRIDE]
                + strip * side[Side.STRIP_STRIDE]
                + part * side[Side.PIECE_STRIDE]
            )

        def shift_bytes(source: Expr, to: Expr) -> None:
            addend, size = T.Cast("uint8", copy[Copy.ADDEND]), copy[Copy.BYTES]
            whole = let(size - mod(size, _VECTOR))
            with steps(0, whole, _VECTOR) as at:
                module.store(let(module.load("uint8x16", source, at) + T.Broadcast(addend, _VECTOR)), to, at)
            with steps(whole, size, 1) as at:
                module.store(let(module.load("uint8", source, at) + addend), to, at)

        def add_pairs(source: Expr, to: Expr) -> None:
            with steps(0, copy[Copy.BYTES], _VECTOR) as at:
                pieces = [module.load(vectors.ints, source, at + i * div(word_bytes[0], 2)) for i in (0, 1)]
                first = [vectors.from_bits(each << vectors.integer(16)) for each in pieces]
                second = [vectors.from_bits(each & vectors.integer(-0x10000)) for each in pieces]
                for i, (high, low) in enumerate((first, second)):
                    module.store(let(high + low), to, at + i * div(word_bytes[1], 2))

        def widen_halves(source: Expr, to: Expr) -> None:
            with steps(0, copy[Copy.BYTES], _VECTOR // 2) as at:
                halves = let(T.Cast(vectors.ints, module.load("uint16x4", source, at)))
                module.store(vectors.widened_float16(halves), to, 2 * at)

        conversions: dict[Conversion, Callable[[Expr, Expr], None]] = {
            Conversion.NONE: shift_bytes,
            Conversion.BFLOAT16_PAIRS: add_pairs,
            Conversion.FLOAT16: widen_halves,
        }
        with loop(copy[Copy.EXPERTS]) as expert, loop(copy[Copy.PIECES]) as piece:
            source, to = (start(side, expert, piece) for side in sides)
            for conversion, convert in conversions.items():
                with when(equal(copy[Copy.CONVERSION], conversion)), loop(copy[Copy.WORDS]) as word:
                    convert(let(source + word * word_bytes[0]), let(to + word * word_bytes[1]))
    return module
