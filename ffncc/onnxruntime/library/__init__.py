"""The library of operators for one model. It holds all the code; the model holds only the weights."""

import functools
import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from string import Template

import numpy as np

from ffncc.cache import cached_build, digest
from ffncc.compiler.c_library import link, probe_blobs, run_compiler
from ffncc.ir import Graph
from ffncc.ir.activations import EXP2_TERMS
from ffncc.ir.walk import walk
from ffncc.onnxruntime.attention import MOST_MASKS
from ffncc.onnxruntime.model import DOMAIN
from ffncc.runtime.block import Build, NativeBlock
from ffncc.runtime.c import braces, build_words, feature_mask, host_source
from ffncc.runtime.compiled import Compiled
from ffncc.runtime.memory import Bytes
from ffncc.runtime.probes import Probes
from ffncc.runtime.targets import Target
from ffncc.support.integers import round_up

LIBRARY = "libffncc_ops.so"
PAGE = 4096
_WORDS_AT_ONCE = 1 << 15  # They stay in cache.
_DIGITS = 16
SIGNATURE = rb"%s\.[0-9a-f]{%d}" % (DOMAIN.encode().replace(b".", rb"\."), _DIGITS)

_X86_MAXIMUM = {4: "__builtin_ia32_maxps(a, b)", 8: "__builtin_ia32_maxps256(a, b)"}
_MAXIMUM = "(floats)(((a > b) & (ints)a) | (~(a > b) & (ints)b))"


@dataclass(frozen=True, eq=False)
class Packed:
    """The bytes of one of a model's tensors: some arrays, each from the start of a page."""

    arrays: Sequence[Bytes]

    @functools.cached_property
    def offsets(self) -> list[int]:
        return np.cumsum([0, *(round_up(len(array), PAGE) for array in self.arrays[:-1])]).tolist()  # type: ignore[no-any-return]

    @property
    def size(self) -> int:
        return self.offsets[-1] + len(self.arrays[-1])

    @functools.cached_property
    def checksums(self) -> list[int]:
        return list(map(_checksum, self.arrays))


def _checksum(data: Bytes) -> int:
    """As `is_intact` in partition.c."""
    words, total = data[: len(data) // 8 * 8].view(np.uint64), 0
    for start in range(0, len(words), _WORDS_AT_ONCE):
        piece = words[start : start + _WORDS_AT_ONCE]
        odd = np.arange(2 * start + 1, 2 * (start + len(piece)), 2, dtype=np.uint64)
        total += int((piece ^ piece >> 32) @ odd)
    return total % 2**64


@dataclass(frozen=True, eq=False)
class Kernels:
    """One partition's builds, best first, with probes for each that could not be run here."""

    graph: Graph
    builds: Sequence[Build]
    probes: Sequence[Probes | None]

    @classmethod
    def of(cls, graph: Graph, block: Compiled) -> "Kernels":
        assert isinstance(block.kernel, NativeBlock)
        return cls(graph, [block.kernel.build], [None])

    @functools.cached_property
    def hot(self) -> Packed:
        return Packed([build.weights for build in self.builds])

    @functools.cached_property
    def cold(self) -> Packed:
        # A runtime takes a tensor of no bytes for one whose data is missing.
        return Packed([b.cold_weights if len(b.cold_weights) else np.zeros(1, np.uint8) for b in self.builds])


def write_library(partitions: Sequence[Kernels], path: Path) -> str:
    """Gives the domain of its operators, which no other library has. So several can share a session."""
    targets = tuple(build.target for build in partitions[0].builds)
    tables = _Tables()
    rows = braces(map(tables.partition, partitions))
    domain = f"{DOMAIN}.{digest(rows, _operators_source(targets))[:_DIGITS]}"
    lines = [host_source(), _text("tables.c"), *tables.lines]
    lines.append(f'const tables model = {{"{domain}", {len(partitions)}, (const partition[]){rows}}};')
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        for symbol, data in tables.blobs.items():
            (work / symbol).write_bytes(data)
        (work / "library.c").write_text("\n".join(lines))
        (work / "operators.o").write_bytes(_operators(targets, work))
        link(work, targets[0].machine, LIBRARY, "operators.o")
        path.write_bytes((work / LIBRARY).read_bytes())
    return domain


def _text(name: str) -> str:
    return files(__name__).joinpath(name).read_text()


def _operators(targets: tuple[Target, ...], work: Path) -> bytes:
    """They are the same for every model."""
    source = _operators_source(targets)

    def compiled() -> bytes:
        (work / "operators.c").write_text(source)
        run_compiler(work, targets[0].machine, "operators.o", "-c", "-ffp-contract=fast", "operators.c")
        return (work / "operators.o").read_bytes()

    label = f"{' '.join(target.name for target in targets)} operators for ONNX Runtime"
    return cached_build(digest(source, os.environ.get("CC")), label, compiled)


@functools.cache
def _operators_source(targets: tuple[Target, ...]) -> str:
    constants = {
        "TARGETS": len(targets),
        "TARGET_NAMES": f'"{", ".join(target.name for target in targets)}"',
        "MOST_MASKS": MOST_MASKS,
        "EXP2_TERMS": braces(EXP2_TERMS),
    }
    parts = [host_source(), *(f"#define {name} {value}" for name, value in constants.items())]
    parts += map(_text, ("tables.c", "runtime.c", "partition.c", "attention.c"))
    # Attention needs only wide vectors, so targets that have the same ones share it.
    parts += map(_attention_source, {target.lanes: target for target in targets}.values())
    rows = (braces([feature_mask(target), target.lanes, f"attend{target.lanes}"]) for target in targets)
    return "\n".join([*parts, f"static const target targets[TARGETS] = {braces(rows)};\n"])


def _attention_source(target: Target) -> str:
    is_x86, features = (
        target.machine == "x86_64",
        [f for f in target.features if f in ("avx2", "fma", "avx512f")],
    )
    return Template(_text("attend.c.in")).substitute(
        n=target.lanes,
        lanes=target.lanes,
        attribute=f'__attribute__((target("{",".join(features)}")))' if features else "",
        larger=_X86_MAXIMUM.get(target.lanes, _MAXIMUM) if is_x86 else _MAXIMUM,
        register="x" if is_x86 else "w",
    )


class _Tables:
    """C initialisers for the types in tables.c, and the bytes that they point at, each kept once."""

    def __init__(self) -> None:
        self.blobs: dict[str, bytes] = {}
        self.lines: list[str] = []

    def _blob(self, data: bytes, is_code: bool = False) -> str:
        if (symbol := f"blob_{digest(data.hex(), is_code)}") not in self.blobs:
            self.blobs[symbol] = data
            self.lines.append(
                f'EMBED({symbol}, "{".text" if is_code else ".rodata"}", {PAGE if is_code else 64})'
            )
        return symbol

    def _variant(self, kernels: Kernels, place: int) -> str:
        build, probes = kernels.builds[place], kernels.probes[place]
        code = [
            self._blob(np.array(build_words(build), np.int64).tobytes()),
            self._blob(build.image.code, True),
        ]
        weights = (
            braces([each.offsets[place], len(each.arrays[place]), f"{each.checksums[place]}u"])
            for each in (kernels.hot, kernels.cold)
        )
        stored = (
            [len(probes.exact), *(self._blob(bytes(b)) for b in probe_blobs(probes).values())]
            if probes
            else [0]
        )
        return braces([*code, *weights, braces(stored)])

    def partition(self, kernels: Kernels) -> str:
        graph, ports = kernels.graph, kernels.graph.ports
        needs = (set(walk(output)) for output in graph.outputs)
        reads = (int(node in needed) for needed in needs for node in graph.inputs.values())
        variants = (self._variant(kernels, place) for place in range(len(kernels.builds)))
        return braces(
            [
                *(len(ports.inputs), len(ports.outputs), kernels.hot.size, kernels.cold.size),
                f"(const size_t[]){braces([*ports.inputs.values(), *ports.outputs])}",
                f"(const char[]){braces(reads)}",
                f"(const variant[]){braces(variants)}",
            ]
        )
