"""Builds one model's library of custom operators. It holds all the code; the model holds only weights."""

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import numpy as np

from ffncc.cache import cached_build, digest
from ffncc.compiler.built import Built
from ffncc.compiler.bundle import bundle
from ffncc.compiler.c_library import probe_blobs
from ffncc.compiler.c_library.toolchain import link, run_compiler
from ffncc.compiler.variants import Shippable, Variant, Variants
from ffncc.hosts.attention import AttentionKernel
from ffncc.ir import Graph
from ffncc.ir.walk import walk
from ffncc.onnxruntime.attention import MOST_MASKS
from ffncc.onnxruntime.model import DOMAIN
from ffncc.runtime.c import braces, build_words, feature_mask, host_source
from ffncc.runtime.compiled import Compiled
from ffncc.runtime.memory import Bytes
from ffncc.runtime.probes import Probes
from ffncc.runtime.targets import TARGETS, Target
from ffncc.support.staging import temporary_folder

LIBRARY = "libffncc_ops.so"
PAGE = 4096
_WORDS_AT_ONCE = 1 << 15  # They stay in cache.
_DIGITS = 16
SIGNATURE = rb"%s\.[0-9a-f]{%d}" % (DOMAIN.encode().replace(b".", rb"\."), _DIGITS)


@dataclass(frozen=True, eq=False)
class PackedWeights:
    """The bytes of one of the model's tensors of packed weights."""

    data: Bytes

    @functools.cached_property
    def checksum(self) -> int:
        """The sum that `is_intact` in partition.c computes."""
        words, total = self.data[: len(self.data) // 8 * 8].view(np.uint64), 0
        for start in range(0, len(words), _WORDS_AT_ONCE):
            piece = words[start : start + _WORDS_AT_ONCE]
            odd = np.arange(2 * start + 1, 2 * (start + len(piece)), 2, dtype=np.uint64)
            total += int((piece ^ piece >> 32) @ odd)
        return total % 2**64


@dataclass(frozen=True, eq=False)
class PartitionCode:
    """One partition's variants, with probes for each that could not be run here."""

    graph: Graph
    variants: Variants
    probes: Sequence[Probes | None]

    @classmethod
    def for_this_cpu(cls, graph: Graph, block: Compiled) -> "PartitionCode":
        kernel = block.kernel
        assert isinstance(kernel, Shippable)
        return cls(graph, Variants(kernel.build, [Variant(kernel.build, kernel.places, None)]), [None])

    @classmethod
    def for_shipping(cls, graph: Graph, block: Compiled, also: Sequence[str]) -> "PartitionCode":
        assert isinstance(block, Built)
        contents = bundle(block, block.record, also)
        return cls(
            graph, contents.variants, [contents.probes if e is None else None for e in contents.errors]
        )

    @functools.cached_property
    def hot(self) -> PackedWeights:
        return PackedWeights(self.variants.stored.weights)

    @functools.cached_property
    def cold(self) -> PackedWeights:
        # A runtime takes a tensor of no bytes for one whose data is missing.
        cold = self.variants.stored.cold_weights
        return PackedWeights(cold if len(cold) else np.zeros(1, np.uint8))


def write_library(
    partitions: Sequence[PartitionCode], attention: Sequence[AttentionKernel], path: Path
) -> str:
    """Writes the library, and gives its operators' domain, which is unique so that sessions can mix them."""
    used = {variant.build.target for code in partitions for variant in code.variants.each}
    targets = tuple(target for target in TARGETS.values() if target in used)
    tables = _Tables()
    names = ", ".join(target.name for target in targets)
    fields = [f'"{names}"', len(partitions), len(attention)]
    fields.append(f"(const partition[]){braces(map(tables.partition, partitions))}")
    rows = [tables.attention(kernel, targets) for kernel in attention]
    fields.append(f"(const attention[]){braces(rows)}" if rows else "NULL")
    domain = f"{DOMAIN}.{digest(fields, _operators_source())[:_DIGITS]}"
    lines = [host_source(), _text("tables.c"), *tables.lines]
    quoted = f'"{domain}"'
    lines.append(f"const tables model = {braces([quoted, *fields])};")
    with temporary_folder() as work:
        for symbol, data in tables.blobs.items():
            (work / symbol).write_bytes(data)
        (work / "library.c").write_text("\n".join(lines))
        (work / "operators.o").write_bytes(_operators(targets[0].machine, work))
        link(work, targets[0].machine, LIBRARY, "operators.o")
        path.write_bytes((work / LIBRARY).read_bytes())
    return domain


def _text(name: str) -> str:
    return files(__name__).joinpath(name).read_text()


def _operators(machine: str, work: Path) -> bytes:
    """The object file of the operators, which is the same for every model."""
    source = _operators_source()

    def compiled() -> bytes:
        (work / "operators.c").write_text(source)
        run_compiler(work, machine, "operators.o", "-c", "operators.c")
        return (work / "operators.o").read_bytes()

    label = f"{machine} operators for ONNX Runtime"
    return cached_build(digest(source, machine, os.environ.get("CC")), label, compiled)


@functools.cache
def _operators_source() -> str:
    parts = map(_text, ("tables.c", "runtime.c", "partition.c", "attention.c"))
    return "\n".join([host_source(), f"#define MOST_MASKS {MOST_MASKS}", *parts])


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

    def _probes(self, probes: Probes | None) -> str:
        if not probes:
            return "{0}"
        return braces([len(probes.exact), *(self._blob(bytes(b)) for b in probe_blobs(probes).values())])

    def _variant(self, variant: Variant, probes: Probes | None) -> str:
        words = self._blob(build_words(variant.build, variant.copies).tobytes())
        return braces([words, self._blob(variant.build.image.code, is_code=True), self._probes(probes)])

    def attention(self, kernel: AttentionKernel, targets: Sequence[Target]) -> str:
        variants, probes = [], kernel.probes()
        for target in targets:
            image = kernel.image(target)
            entries = (image.symbols[f"ffncc_{name}"] for name in ("run", "work", "scratch"))
            variants.append(braces([self._blob(image.code, is_code=True), feature_mask(target), *entries]))
        return braces(
            [
                *(kernel.depth or 0, kernel.width or 0, len(variants)),
                f"(const attention_variant[]){braces(variants)}",
                self._probes(probes),
                braces(rows.shape[1] for rows in (*probes.inputs, probes.exact)),
            ]
        )

    def partition(self, code: PartitionCode) -> str:
        graph, ports = code.graph, code.graph.ports
        needs = (set(walk(output)) for output in graph.outputs)
        reads = (int(node in needed) for needed in needs for node in graph.inputs.values())
        variants = list(map(self._variant, code.variants.each, code.probes))
        return braces(
            [
                *(len(ports.inputs), len(ports.outputs), len(variants)),
                *(braces([len(each.data), f"{each.checksum}u"]) for each in (code.hot, code.cold)),
                f"(const size_t[]){braces([*ports.inputs.values(), *ports.outputs])}",
                f"(const char[]){braces(reads)}",
                f"(const variant[]){braces(variants)}",
            ]
        )
