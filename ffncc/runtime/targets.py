"""The instruction sets, as data, and which of them this CPU runs."""

import ctypes
import functools
import platform
import sys
from dataclasses import dataclass

from ffncc.runtime.memory import address_of, executable, libc
from ffncc.support.errors import InputError, UnsupportedError


@dataclass(frozen=True)
class Target:
    """An instruction set that code is generated for.

    Its register tile is `tile_rows` tokens by `tile_vectors` vectors of `lanes` float32 sums.
    """

    name: str
    machine: str
    features: tuple[str, ...]  # LLVM's names
    lanes: int
    tile_rows: int
    tile_vectors: int

    def has(self, feature: str) -> bool:
        return feature in self.features

    @property
    def runs_here(self) -> bool:
        return self.machine == platform.machine() and set(self.features) <= host_features()


_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512dq", "avx512bw", "avx512vl", "clflushopt")
_AVX512_BF16 = (*_AVX512, "avx512vnni", "avx512bf16")

# Best first. The sums, one row of weights and one input fill the 32 or 16 vector registers.
TARGETS = {
    target.name: target
    for target in (
        Target("amx", "x86_64", (*_AVX512_BF16, "amx-tile", "amx-bf16", "amx-int8"), 16, 6, 4),
        Target("avx512-bf16", "x86_64", _AVX512_BF16, 16, 6, 4),
        Target("avx512-vnni", "x86_64", (*_AVX512, "avx512vnni"), 16, 6, 4),
        Target("avx512", "x86_64", _AVX512, 16, 6, 4),
        Target("avx2-vnni", "x86_64", (*_AVX2, "avxvnni"), 8, 6, 2),
        Target("avx2", "x86_64", _AVX2, 8, 6, 2),
        Target("generic", "x86_64", (), 4, 5, 2),
        Target("aarch64-dot", "aarch64", ("neon", "dotprod"), 4, 5, 4),
        Target("aarch64", "aarch64", ("neon",), 4, 5, 4),
    )
}


@dataclass(frozen=True)
class CpuidBit:
    """Where CPUID reports a feature (Intel SDM vol. 2A), and the XCR0 bits that the system must set."""

    leaf: int
    subleaf: int
    register: int  # eax, ebx, ecx, edx
    bit: int
    state: int = 0


_YMM, _ZMM, TILE_STATE = 0x6, 0xE6, 0x60000
CPUID_BITS = {
    "fma": CpuidBit(1, 0, 2, 12, _YMM),
    "f16c": CpuidBit(1, 0, 2, 29, _YMM),
    "avx2": CpuidBit(7, 0, 1, 5, _YMM),
    "clflushopt": CpuidBit(7, 0, 1, 23),
    "avxvnni": CpuidBit(7, 1, 0, 4, _YMM),
    "avx512f": CpuidBit(7, 0, 1, 16, _ZMM),
    "avx512dq": CpuidBit(7, 0, 1, 17, _ZMM),
    "avx512bw": CpuidBit(7, 0, 1, 30, _ZMM),
    "avx512vl": CpuidBit(7, 0, 1, 31, _ZMM),
    "avx512vnni": CpuidBit(7, 0, 2, 11, _ZMM),
    "avx512bf16": CpuidBit(7, 1, 0, 5, _ZMM),
    "amx-bf16": CpuidBit(7, 0, 3, 22, TILE_STATE),
    "amx-tile": CpuidBit(7, 0, 3, 24, TILE_STATE),
    "amx-int8": CpuidBit(7, 0, 3, 25, TILE_STATE),
}
HWCAP_BITS = {"neon": 1, "dotprod": 20}  # Linux, arch/arm64/include/uapi/asm/hwcap.h

# The CPU itself is asked, because /proc/cpuinfo describes the host under an emulator.
_CPUID = bytes.fromhex(
    "53 89f8 89f1 4989d0 0fa2"  # push rbx; eax = leaf; ecx = subleaf; r8 = out; cpuid
    "418900 41895804 41894808 4189500c 5b c3"  # out[0..3] = eax, ebx, ecx, edx; pop rbx; ret
)
_XGETBV = bytes.fromhex("31c9 0f01d0 c3")  # ecx = 0; xgetbv; ret
_OSXSAVE_BIT = 27
_AT_HWCAP = 16
REQUEST_TILES = (158, 0x1023, 18)  # arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)


def _x86_features() -> frozenset[str]:
    code = executable(_CPUID + _XGETBV)
    query = ctypes.CFUNCTYPE(None, ctypes.c_uint32, ctypes.c_uint32, ctypes.c_void_p)(address_of(code))

    def cpuid(leaf: int, subleaf: int) -> list[int]:
        registers = (ctypes.c_uint32 * 4)()
        query(leaf, subleaf, registers)
        return list(registers)

    if cpuid(0, 0)[0] < 7 or not cpuid(1, 0)[2] >> _OSXSAVE_BIT & 1:
        return frozenset()
    state = ctypes.CFUNCTYPE(ctypes.c_uint32)(address_of(code) + len(_CPUID))()
    if state & TILE_STATE and libc().syscall(*map(ctypes.c_long, REQUEST_TILES)):
        state &= ~TILE_STATE
    return frozenset(
        name
        for name, where in CPUID_BITS.items()
        if cpuid(where.leaf, where.subleaf)[where.register] >> where.bit & 1
        and state & where.state == where.state
    )


@functools.cache
def host_features() -> frozenset[str]:
    if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"):
        raise UnsupportedError(
            f"the CPU kernels run on Linux on x86-64 and Arm, not on {sys.platform} on {platform.machine()}; "
            "use backend='onnx' or backend='numpy'"
        )
    if platform.machine() == "x86_64":
        return _x86_features()
    hwcap = libc().getauxval(ctypes.c_ulong(_AT_HWCAP))
    return frozenset(name for name, bit in HWCAP_BITS.items() if hwcap >> bit & 1)


def find_target(name: str) -> Target:
    if name == "native":
        host_features()
        return next(target for target in TARGETS.values() if target.runs_here)
    if name not in TARGETS:
        raise InputError(f"target is {name!r}; set it to one of: native, cuda, {', '.join(TARGETS)}")
    return TARGETS[name]
