"""A small systems language over TVM's IRBuilder: variables, loops, functions and raw memory.

Addresses and indices are int64. Memory goes through one-line LLVM functions, because TIR has no
atomics, and because it promises LLVM that differently declared buffers never overlap.
"""

import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tvm
from ffncc.runtime.abi import WORD
from ffncc.runtime.image import Image
from ffncc.runtime.targets import Target
from ffncc_backends.tvm.cpu.link import link
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder

T: Any = builder
Expr = Any  # A TIR expression, or a Python int where an int64 is meant.


def i64(value: Expr) -> Expr:
    return T.int64(int(value)) if isinstance(value, int) else value


def dtype_of(value: Expr) -> str:
    return str(value.ty.dtype)


def let(value: Expr) -> Expr:
    """Evaluates `value` here, once."""
    if isinstance(value, int):
        return value
    # With `T.bind`, TVM's analyser would expand values into one another, and take exponential time over it.
    return Variable(value).get()


def minimum(a: Expr, b: Expr) -> Expr:
    return let(T.min(i64(a), i64(b)))


def maximum(a: Expr, b: Expr) -> Expr:
    return let(T.max(i64(a), i64(b)))


def select(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    return let(T.Select(condition, i64(then), i64(otherwise)))


def div(a: Expr, b: Expr) -> Expr:
    """Divides by truncation, which is right because no operand here is negative."""
    return let(T.truncdiv(i64(a), i64(b)))


def mod(a: Expr, b: Expr) -> Expr:
    return let(T.truncmod(i64(a), i64(b)))


def ceil_div(a: Expr, b: Expr) -> Expr:
    return div(a + b - 1, b)


def even_share(total: Expr, most: Expr, multiple: Expr) -> Expr:
    """Returns the size of the fewest near-equal parts of at most about `most`, rounded up to `multiple`."""
    return let(ceil_div(ceil_div(total, ceil_div(total, most)), multiple) * multiple)


class Variable:
    """A mutable local variable, which LLVM keeps in a register."""

    def __init__(self, value: Expr) -> None:
        value = i64(value)
        self._buffer = T.alloc_buffer((1,), dtype_of(value), scope="local", layout=None)
        self.set(value)

    def get(self) -> Expr:
        return self._buffer[0]

    def set(self, value: Expr) -> None:
        T.buffer_store(self._buffer, i64(value), [0])

    def add(self, value: Expr) -> None:
        self.set(self.get() + value)


@contextmanager
def loop(count: Expr) -> Iterator[Expr]:
    with T.serial(i64(0), i64(count)) as index:
        yield index


@contextmanager
def steps(start: Expr, stop: Expr, step: Expr) -> Iterator[Expr]:
    position = Variable(start)
    with T.While(position.get() < stop):
        yield let(position.get())
        position.add(step)


@contextmanager
def when(condition: Expr) -> Iterator[None]:
    with T.If(condition), T.Then():
        yield


def equal(a: Expr, b: Expr) -> Expr:
    return T.EQ(i64(a), i64(b))


def intrinsic(dtype: str, name: str, *arguments: Expr) -> Expr:
    return let(T.call_llvm_pure_intrin(dtype, f"llvm.{name}", *arguments))


def instruction(name: str, *arguments: Expr) -> None:
    """Calls an LLVM intrinsic for its side effect."""
    T.evaluate(T.call_llvm_intrin("void", f"llvm.{name}", *arguments))


def pointer(base: Expr, offset: Expr = 0) -> Expr:
    return T.handle_add_byte_offset(T.reinterpret("handle", base), i64(offset))


def call(name: str, *arguments: Expr) -> None:
    T.evaluate(T.call_extern("void", name, *map(i64, arguments)))


def llvm_type(dtype: str) -> str:
    match = re.fullmatch(r"(bool|float|u?int)(\d*)(?:x(\d+))?", dtype)
    assert match
    kind, bits, lanes = match.groups()
    scalar = {"16": "half", "32": "float", "64": "double"}[bits] if kind == "float" else f"i{bits or 1}"
    return f"<{lanes} x {scalar}>" if lanes else scalar


class Module:
    """The functions of one build, and the LLVM helpers that they use."""

    def __init__(self) -> None:
        self._functions: dict[str, Any] = {}
        self._helpers: dict[tuple[str, ...], str] = {}

    @contextmanager
    def function(self, name: str, arguments: int) -> Iterator[list[Expr]]:
        """Defines a C function that takes int64s and returns nothing."""
        with IRBuilder() as context, T.prim_func(s_tir=True):
            T.func_name(name)
            T.func_ret(tvm.ir.TupleType([]))
            yield [T.arg(f"a{i}", T.int64()) for i in range(arguments)]
        self._functions[name] = context.get()

    def llvm(self, dtype: str, body: str, *arguments: Expr) -> Expr:
        """Inlines LLVM IR. `body` reads %a0, %a1, ... and, unless `dtype` is void, defines %r."""
        values = [i64(argument) for argument in arguments]
        parameters = ", ".join(f"{llvm_type(dtype_of(value))} %a{i}" for i, value in enumerate(values))
        name = self._helpers.setdefault((dtype, parameters, body), f"helper{len(self._helpers)}")
        if dtype == "void":
            return call(name, *values)
        return let(T.call_extern(dtype, name, *values))

    # Accesses are volatile so that they stay as written: LLVM would otherwise hoist a tile's loads
    # until its sums spill, and turn loops into calls of memset.
    _AT = "%b = inttoptr i64 %a0 to ptr\n%p = getelementptr i8, ptr %b, i64 %a1\n"

    def load(self, dtype: str, base: Expr, offset: Expr = 0) -> Expr:
        return self.llvm(
            dtype, f"{self._AT}%r = load volatile {llvm_type(dtype)}, ptr %p, align 1", base, offset
        )

    def store(self, value: Expr, base: Expr, offset: Expr = 0) -> None:
        kind = llvm_type(dtype_of(i64(value)))
        self.llvm("void", f"{self._AT}store volatile {kind} %a2, ptr %p, align 1", base, offset, value)

    def word(self, base: Expr, index: Expr) -> Expr:
        return self.load("int64", base, i64(index) * WORD)

    def set_word(self, base: Expr, index: Expr, value: Expr) -> None:
        self.store(value, base, i64(index) * WORD)

    def atomic_load(self, base: Expr, index: int) -> Expr:
        return self.llvm(
            "int64", f"{self._AT}%r = load atomic i64, ptr %p seq_cst, align 8", base, index * WORD
        )

    def atomic(self, operation: str, base: Expr, index: int, value: Expr) -> Expr:
        """Does an atomic `add` or `xchg`, and returns the word's earlier value."""
        body = f"{self._AT}%r = atomicrmw {operation} ptr %p, i64 %a2 seq_cst"
        return self.llvm("int64", body, base, index * WORD, value)

    def compare_and_swap(self, base: Expr, index: int, expected: Expr, value: Expr) -> Expr:
        body = f"{self._AT}%s = cmpxchg ptr %p, i64 %a2, i64 %a3 seq_cst seq_cst\n"
        return self.llvm(
            "bool", body + "%r = extractvalue {i64, i1} %s, 1", base, index * WORD, expected, value
        )

    def call_address(self, address: Expr, *arguments: Expr) -> None:
        passed = ", ".join(f"i64 %a{i + 1}" for i in range(len(arguments)))
        self.llvm("void", f"%f = inttoptr i64 %a0 to ptr\ncall void %f({passed})", address, *arguments)

    def assembly(self, dtype: str, text: str, constraints: str, *arguments: Expr) -> Expr:
        passed = ", ".join(f"{llvm_type(dtype_of(i64(value)))} %a{i}" for i, value in enumerate(arguments))
        result = "call void" if dtype == "void" else f"%r = call {llvm_type(dtype)}"
        return self.llvm(dtype, f'{result} asm sideeffect "{text}", "{constraints}"({passed})', *arguments)

    def compile(self, target: Target) -> Image:
        definitions = []
        for (dtype, parameters, body), name in self._helpers.items():
            kind, value = ("void", "") if dtype == "void" else (llvm_type(dtype), "%r")
            definitions.append(f"define {kind} @{name}({parameters}) {{\n{body}\nret {kind} {value}\n}}")
        with self.function("helpers", 0), T.attr(0, "pragma_import_llvm", "\n".join(definitions)):
            T.evaluate(0)
        machine = tvm.target.Target(
            {
                "kind": "llvm",
                "mtriple": f"{target.machine}-linux-gnu",
                "mcpu": "x86-64" if target.machine == "x86_64" else "generic",
                "mattr": [f"+{feature}" for feature in target.features],
                "opt-level": 2,
            }
        )
        # The functions are already as low as TIR goes; the usual pipeline would only wrap them in its ffi.
        lowered = tvm.tirx.transform.BindTarget(machine)(tvm.IRModule(self._functions))
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "block.o")
            tvm.get_global_func("target.build.llvm")(lowered, machine).write_to_file(str(path))
            return link(path.read_bytes())


def branch(value: Expr, cases: Sequence[int], emit: Callable[[int], None]) -> None:
    """Emits one copy for each case, and runs the one that equals `value`."""
    for case in cases:
        with when(equal(value, case)):
            emit(case)
