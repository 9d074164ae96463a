"""The C that hosts a build where there is no Python: in an exported library, or behind TVM's RPC."""

import dataclasses
from collections.abc import Iterable
from importlib.resources import files

import numpy as np
import numpy.typing as npt

from ffncc.runtime import abi, targets
from ffncc.runtime.block import WAKING_SECONDS, Build, CopyTable
from ffncc.support.options import MAX_THREADS

_SYMBOLS = ("run", "work", "serve", "wake", "evict")


def braces(values: Iterable[object]) -> str:
    return "{" + ", ".join(map(str, values)) + "}"


def host_source(*more: str) -> str:
    """The text of system.c and the named files, after the constants that they share with Python."""
    constants = {
        **{f"BLOCK_{field.name}": field.value for field in abi.BlockField},
        **{f"MODEL_{field.name}": field.value for field in (*abi.ModelPort, *abi.ModelSetting)},
        "MODEL_PORTS": len(abi.ModelPort),
        "POOL_BYTES": abi.POOL_BYTES,
        "POOL_STOP": abi.PoolField.STOP.value,
        "MAX_THREADS": MAX_THREADS,
        "CPUID_BITS": braces(braces(dataclasses.astuple(bit)) for bit in targets.CPUID_BITS.values()),
        "HWCAP_BITS": braces(targets.HWCAP_BITS.values()),
        "TILE_STATE": f"{targets.TILE_STATE}u",
        "REQUEST_TILES": ", ".join(f"{value}L" for value in targets.REQUEST_TILES),
        "WAKING_NANOSECONDS": round(WAKING_SECONDS * 1e9),
    }
    lines = [
        "#undef _GNU_SOURCE",
        "#define _GNU_SOURCE 1",
        *(f"#define {n} {v}" for n, v in constants.items()),
    ]
    return "\n".join([*lines, *(files(__name__).joinpath(name).read_text() for name in ("system.c", *more))])


def feature_mask(target: targets.Target) -> int:
    """The bits of `host_features` that a target needs."""
    table = list(targets.CPUID_BITS if target.machine == "x86_64" else targets.HWCAP_BITS)
    return sum(1 << table.index(feature) for feature in target.features)


def build_words(build: Build, copies: CopyTable | None = None) -> npt.NDArray[np.int64]:
    """A `host_build`, field by field, and the settings and any copies that follow it."""
    symbols, table = build.image.symbols, np.zeros(0, np.int64) if copies is None else copies
    fields = [
        feature_mask(build.target),
        *(len(build.image.code), build.shared_scratch, build.thread_scratch),
        *(len(build.weights), len(build.cold_weights)),
        *(symbols[f"ffncc_{name}"] for name in _SYMBOLS),
        symbols.get("ffncc_repack", 0),
        *(len(build.settings), len(table)),
    ]
    return np.concatenate([fields, build.settings, table.ravel()], dtype=np.int64)
