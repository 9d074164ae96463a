"""Builds a kernel's code for several CPU targets, all over one stored copy of its weights."""

import dataclasses
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from ffncc.backend import Unpackable, find_backend
from ffncc.compiler.repacking import Layout, copy_table
from ffncc.ir import Graph
from ffncc.ir.model import Model
from ffncc.ir.packing import MatrixPlace, Places, pack_weights
from ffncc.runtime.block import Build, CopyTable, repacked
from ffncc.runtime.image import Image
from ffncc.runtime.memory import allocate
from ffncc.runtime.targets import TARGETS, Target, find_target
from ffncc.support.machine import allowed_threads
from ffncc.support.options import Options


@runtime_checkable
class Shippable(Unpackable, Protocol):
    """A kernel that is native code for a CPU."""

    @property
    def build(self) -> Build: ...

    @property
    def places(self) -> Places: ...


@runtime_checkable
class CpuBackend(Protocol):
    """A backend that can build a kernel's code for other CPUs."""

    def distinct_targets(self, sources: Sequence[Graph | Model], machine: str) -> list[Target]:
        """The fewest targets that give every usual CPU of an architecture its best instructions."""

    def without_weights(self, source: Graph | Model, options: Options) -> Shippable:
        """A kernel whose memory for weights has the right size, and is left empty."""

    def repack_image(self, machine: str) -> Image:
        """The code of `ffncc_repack` for an architecture."""

    def attention_image(self, target: Target, depth: int | None, width: int | None, precision: str) -> Image:
        """The code of a host's attention. A size of None is given at each call."""


def cpu_backend() -> CpuBackend:
    backend = find_backend("tvm")
    assert isinstance(backend, CpuBackend)
    return backend


@dataclass(frozen=True)
class Variant:
    """A kernel's build for one target.

    With `copies`, the build's weights give only their sizes, and `Variants.loaded` makes the real ones.
    """

    build: Build
    places: Places
    copies: CopyTable | None


@dataclass(frozen=True)
class Variants:
    """A kernel's variants, best first. `stored` is the build whose weights are shipped."""

    stored: Build
    each: list[Variant]

    def loaded(self, variant: Variant) -> Build:
        """The variant's build with its weights, made as a loader makes them."""
        if variant.copies is None:
            return variant.build
        return repacked(variant.build, variant.copies, self.stored.weights, self.stored.cold_weights)


def shipping_targets(
    own: Target, sources: Sequence[Graph | Model], options: Options, also: Sequence[str]
) -> list[Target]:
    """The targets to ship, best first: `own`, those in `also`, and by default all the usual ones."""
    wanted = [own, *(find_target(name.lower()) for name in ([also] if isinstance(also, str) else also))]
    if options.target == "native":
        wanted += cpu_backend().distinct_targets(sources, own.machine)
    return [target for target in TARGETS.values() if target in wanted]


def build_variants(
    own: Shippable, targets: Sequence[Target], without_weights: Callable[[Target], Shippable]
) -> Variants:
    """The variants of `own` for `targets`. Their places must number the weights as those of `own` do."""
    with ThreadPoolExecutor(allowed_threads()) as pool:
        kernels = list(pool.map(lambda t: own if t == own.build.target else without_weights(t), targets))
    # Repacking can widen numbers but not round them, so the layout that keeps the most narrow is stored.
    source = min([own, *kernels], key=_widened_matrices)
    stored = source.build
    if source is not own:
        hot, cold = allocate(len(stored.weights)), allocate(len(stored.cold_weights))
        pack_weights(own.unpack(), source.places, hot, cold)
        stored = dataclasses.replace(stored, weights=hot, cold_weights=cold)

    def variant(kernel: Shippable) -> Variant:
        build = kernel.build
        if _layout(kernel) == _layout(source):
            build = dataclasses.replace(build, weights=stored.weights, cold_weights=stored.cold_weights)
            return Variant(build, kernel.places, None)
        image = build.image.joined(cpu_backend().repack_image(build.target.machine))
        copies = copy_table(_layout(source), _layout(kernel))
        return Variant(dataclasses.replace(build, image=image), kernel.places, copies)

    return Variants(stored, list(map(variant, kernels)))


def _widened_matrices(kernel: Shippable) -> int:
    return sum(isinstance(place, MatrixPlace) and place.stored == "float32" for _, place in kernel.places)


def _layout(kernel: Shippable) -> Layout:
    return Layout(list(kernel.places), (len(kernel.build.weights), len(kernel.build.cold_weights)))
