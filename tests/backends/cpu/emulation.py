"""Runs the code for wider x86 targets on AVX2. Only the instructions themselves are replaced."""

import contextlib
import ctypes
import dataclasses
import functools
import shutil
import subprocess
import tempfile
import threading
from pathlib import Path

import pytest

from ffncc.runtime.targets import TARGETS, Target
from ffncc_backends.tvm.cpu import builder, worker


@dataclasses.dataclass(frozen=True)
class Emulated(Target):
    claimed: tuple[str, ...]

    def has(self, feature):
        return feature in self.claimed and feature != "clflushopt"


def can_run(target):
    return TARGETS["avx2"].runs_here and target.machine == "x86_64" and bool(shutil.which("cc"))


def emulated(target):
    builder.build_image = _image  # Other targets pass through it untouched.
    fields = dataclasses.asdict(target) | {"features": TARGETS["avx2"].features}
    return Emulated(**fields, claimed=target.features)


_real_image, _built, _one_at_a_time = builder.build_image, {}, threading.Lock()


def _image(request, identity, target, label):
    if not isinstance(target, Emulated):
        return _real_image(request, identity, target, label)
    key = repr((identity, target))  # Never the disk's cache: the code holds addresses in this process.
    if key not in _built:
        with _one_at_a_time, _software_instructions():
            _built[key] = worker.generate(request, target)
    return _built[key]


@functools.cache
def _tile_unit():
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-O3", "-mavx2", "-fno-strict-aliasing", "-shared", "-fPIC", "-o", f"{folder}/tiles.so"]
        subprocess.run(["cc", *flags, Path(__file__).with_name("tiles.c")], check=True)
        return ctypes.CDLL(f"{folder}/tiles.so")


@contextlib.contextmanager
def _software_instructions():
    from ffncc_backends.tvm.cpu.codegen.tir import Module, T, dtype_of, let
    from ffncc_backends.tvm.cpu.codegen.vectors import Vectors

    modules, pure, effect, start, pinned = (
        [],
        T.call_llvm_pure_intrin,
        T.call_llvm_intrin,
        Module.__init__,
        Vectors.pinned,
    )

    def part(x, place, parts, dtype="int32"):
        """Every `parts`-th lane, widened."""
        lanes = int(dtype_of(x).partition("x")[2])
        picked = T.Shuffle([x], list(range(place, lanes, parts)))
        if dtype == "uint8":
            picked = T.reinterpret(f"uint8x{lanes // parts}", picked)
        return T.Cast(f"int32x{lanes // parts}", picked)

    def dot(a, b, parts, dtype="int32"):
        a, b = let(a), let(b)
        return functools.reduce(T.Add, (part(a, i, parts, dtype) * part(b, i, parts) for i in range(parts)))

    def saturated(x):
        return T.Cast(
            "int16x32", T.Max(T.Min(x, T.Broadcast(T.int32(32767), 32)), T.Broadcast(T.int32(-32768), 32))
        )

    software = {
        "vpdpbusd": lambda total, a, b: total + dot(a, b, 4, "uint8"),
        "vpdpwssd": lambda total, a, b: total + dot(a, b, 2),
        "pmaddw": lambda a, b: dot(a, b, 2),
        "pmaddubs": lambda a, b: saturated(dot(a, b, 2, "uint8")),
    }

    def pure_intrinsic(dtype, name, *arguments):
        wide = name.startswith("llvm.x86.avx512.")
        return software[name.split(".")[3]](*arguments) if wide else pure(dtype, name, *arguments)

    def intrinsic(dtype, name, *arguments):
        if not name.startswith("llvm.x86."):
            return effect(dtype, name, *arguments)
        address = ctypes.cast(_tile_unit()[name.removeprefix("llvm.x86.")], ctypes.c_void_p).value
        words = [
            T.Cast("int64", a)
            if "int" in str(a.ty) and "Pointer" not in repr(a.ty)
            else T.reinterpret("int64", a)
            for a in arguments
        ]
        modules[-1].call_address(address, *words)
        return 0

    def leading_halves(v):
        return lambda low, high: v.from_bits(
            v.shift_right(v.bits(low), 16) | v.bits(v.leading_bfloat16(high))
        )

    def two_bfloat16(v, low, high):
        halves = [T.Cast("int16x16", v.shift_right(v.bits(v.nearest_bfloat16(x)), 16)) for x in (low, high)]
        return T.reinterpret(v.ints, T.Shuffle(halves, list(range(32))))

    def bfloat16_dot(v, total, x, w):
        high = [v.leading_bfloat16(v.from_bits(lanes)) for lanes in (x, w)]
        return v.fma(*(v.from_bits(lanes << v.integer(16)) for lanes in (x, w)), v.fma(*high, total))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Module, "__init__", lambda self: start(self) or modules.append(self))
        patch.setattr(T, "call_llvm_pure_intrin", pure_intrinsic)
        patch.setattr(T, "call_llvm_intrin", intrinsic)
        patch.setattr(Vectors, "pinned", lambda v, x: let(x) if v.lanes == 16 else pinned(v, x))
        for replacement in (leading_halves, two_bfloat16, bfloat16_dot):
            patch.setattr(Vectors, replacement.__name__, replacement)
        yield
