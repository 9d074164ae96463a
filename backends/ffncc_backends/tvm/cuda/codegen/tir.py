"""Helpers for writing a kernel with TVM's builder. Each adds to the function being built.

Addresses are plain integers, and every access is a PTX instruction, so each load and store has the
width that is written here.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from tvm import tirx
from tvm.script import tirx as script
from tvm.tirx.script import builder

Expr = Any  # TVM ships no types.
Registers = Any  # an array that is private to a thread, and is indexed only by unrolled loops

PTX_TYPES = {"bfloat16": "bf16", "float16": "f16"}

let = builder.Bind
select = tirx.Select
smaller, all_of = tirx.min, tirx.all
unrolled = builder.unroll


def constant(value: float, dtype: str = "float32") -> Expr:
    return tirx.const(value, dtype)


def opaque(value: float) -> Expr:
    """Makes a float32 constant from its bits. TVM would fold `x * 0` to 0, and refuse `x / 0`."""
    with np.errstate(over="ignore"):
        return let(as_float(constant(int(np.float32(value).view(np.uint32)), "uint32")))


def cast(value: Expr, dtype: str) -> Expr:
    return constant(value, dtype) if isinstance(value, int) else tirx.Cast(dtype, value)


def wide(value: Expr) -> Expr:
    """Casts to int64, since offsets into global memory can pass 2^31."""
    return cast(value, "int64")


def divide(count: Expr, size: Expr) -> tuple[Expr, Expr]:
    """Returns the quotient and remainder of numbers that are not negative."""
    return let(tirx.truncdiv(count, size)), let(tirx.truncmod(count, size))


def as_float(word: Expr) -> Expr:
    return builder.reinterpret("float32", word)


def as_word(value: Expr) -> Expr:
    return builder.reinterpret("uint32", value)


def library(function: str, *arguments: Expr, dtype: str = "float32") -> Expr:
    """Calls a function of CUDA's maths library, at its full accuracy."""
    return builder.call_pure_extern(dtype, function, *arguments)


def registers(count: int, dtype: str = "float32", fill: Expr | None = None) -> Registers:
    array = builder.alloc_buffer((count,), dtype, scope="local", layout=None)
    if fill is not None:
        with unrolled(count) as place:
            assign(array, place, fill)
    return array


def assign(array: Registers, place: Expr, value: Expr) -> None:
    builder.buffer_store(array, value, [place])


def span(array: Registers, first: Expr, count: int = 4) -> list[Expr]:
    return [array[first + place] for place in range(count)]


def loop(start: Expr, stop: Expr, unroll: int = 1) -> Any:
    return builder.serial(start, stop, unroll=unroll if unroll > 1 else False)


@contextmanager
def when(*conditions: Expr) -> Iterator[None]:
    """Builds code that runs only if all conditions hold."""
    with builder.If(all_of(*conditions)), builder.Then():
        yield


def leave_if(condition: Expr) -> None:
    with when(condition):
        builder.evaluate(builder.thread_return())


def ptx(instruction: str, *operands: Expr) -> None:
    builder.evaluate(script.ptx[instruction](*operands))


def computed(instruction: str, *operands: Expr, dtype: str = "float32") -> Expr:
    """Emits an instruction, and returns its result."""
    result = registers(1, dtype)
    ptx(instruction, result[0], *operands)
    return result[0]


def barrier() -> None:
    builder.evaluate(script.cuda.cta_sync())


def from_lane(value: Expr, distance: int) -> Expr:
    """Fetches `value` from the lane whose number differs by the bit `distance`."""
    return let(builder.tvm_warp_shuffle_xor(constant(2**32 - 1, "uint32"), value, distance, 32, 32))


def pointer(space: str, address: Expr) -> Expr:
    return cast(address, "uint32") if space == "shared" else builder.reinterpret("handle", address)


def _access(space: str, count: int, bits: int) -> str:
    return f"{space}.v{count}.b{bits}" if count > 1 else f"{space}.b{bits}"


def load(space: str, targets: Sequence[Expr], address: Expr, bits: int = 32) -> None:
    ptx(f"ld.{_access(space, len(targets), bits)}", *targets, pointer(space, address))


def load_fragments(targets: Sequence[Expr], address: Expr) -> None:
    """Lanes 8i to 8i + 7 each name 16 shared bytes. As target i, lane 4g + t gets word t of the g-th."""
    ptx("ldmatrix.sync.aligned.m8n8.x4.shared.b16", *targets, pointer("shared", address))


def loaded(space: str, address: Expr, dtype: str = "float32") -> Expr:
    return computed(f"ld.{space}.b32", pointer(space, address), dtype=dtype)


def store(space: str, address: Expr, values: Sequence[Expr], bits: int = 32) -> None:
    ptx(f"st.{_access(space, len(values), bits)}", pointer(space, address), *values)


def take_ticket(address: Expr) -> Expr:
    """Adds one to a counter, and returns its old value. It publishes earlier stores, and sees others'."""
    one = constant(1, "uint32")
    instruction = "atom.acq_rel.gpu.global.add.u32"
    return cast(computed(instruction, pointer("global", address), one, dtype="uint32"), "int32")


def widen(word: Expr, half: int, dtype: str) -> Expr:
    """Converts the low or high 16-bit number in a word to float32."""
    sixteen = constant(16, "uint32")
    if dtype == "bfloat16":
        return as_float(word & constant(0xFFFF0000, "uint32") if half else word << sixteen)
    return computed("cvt.f32.f16", cast(word >> sixteen if half else word, "uint16"))


def narrow(low: Expr, high: Expr, dtype: str) -> Expr:
    """Rounds two float32 numbers to 16 bits each, in one word."""
    return computed(f"cvt.rn.{PTX_TYPES[dtype]}x2.f32", high, low, dtype="uint32")
