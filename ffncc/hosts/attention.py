"""The generated attention that a host calls on its own tensors: its code, its planning and its saving."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from ffncc.backend import Abilities
from ffncc.compiler.budget.attention import USUAL_KEYS, attention_alternatives
from ffncc.compiler.budget.decisions import Choices, Decision
from ffncc.compiler.variants import cpu_backend
from ffncc.runtime.container import Header, Reader, Writer
from ffncc.runtime.image import Image
from ffncc.runtime.probes import Probes
from ffncc.runtime.targets import TARGETS, Target

_PROBE_TOKENS, _PROBE_SIZE = 19, 20  # Neither fills its last vector or tile.
_PROBE_TOLERANCES = {"float32": 1e-5, "bfloat16": 0.03, "int8": 0.08}


@dataclass(frozen=True)
class AttentionKernel:
    """Attention for heads whose keys have `depth` channels and whose values have `width`; None is any."""

    depth: int | None
    width: int | None
    precision: str
    images: dict[str, Image] = field(default_factory=dict, compare=False)  # those at hand, by target

    def image(self, target: Target) -> Image:
        if target.name not in self.images:
            built = cpu_backend().attention_image(target, self.depth, self.width, self.precision)
            self.images[target.name] = built
        return self.images[target.name]

    def probes(self) -> Probes:
        """One head's q, k, v and added mask, with the result for a scale of 1."""
        rng, depth = np.random.default_rng(0), self.depth or _PROBE_SIZE
        sizes = depth, depth, self.width or _PROBE_SIZE, _PROBE_TOKENS
        q, k, v, mask = (rng.standard_normal((_PROBE_TOKENS, size), np.float32) for size in sizes)
        q *= depth**-0.5
        weights = np.exp(q.astype(np.float64) @ k.T + mask)
        weights /= weights.sum(axis=-1, keepdims=True)
        allowed = _PROBE_TOLERANCES[self.precision] * np.linalg.norm(weights @ abs(v), axis=-1, keepdims=True)
        return Probes((q, k, v, mask), weights @ v, allowed)


class AttentionDecisions:
    """The planner's decisions on a host's attention. `choose` changes `kernels`, which are by name, in place.

    `results` has how many numbers each gives on the sample, and `layers` how many subgraphs come before it.
    """

    def __init__(
        self,
        kernels: dict[str, AttentionKernel],
        results: Mapping[str, int],
        layers: Mapping[str, int],
        abilities: Abilities,
    ) -> None:
        self._kernels, self._shared = kernels, functools.cache(AttentionKernel)
        times = {name: 2 * USUAL_KEYS * count for name, count in results.items() if count}
        self.exact_time = sum(times.values())
        self.by_name = {
            name: Decision("attention", layers[name], alternatives)
            for name, time in times.items()
            if (alternatives := attention_alternatives(abilities, time))
        }

    def choose(self, choices: Choices) -> None:
        for name, decision in self.by_name.items():
            kernel, precision = (
                self._kernels[name],
                choices[decision].form if decision in choices else "float32",
            )
            self._kernels[name] = self._shared(kernel.depth, kernel.width, precision)


def add_attention(
    writer: Writer, kernels: dict[str, AttentionKernel], targets: Iterable[str]
) -> list[Header]:
    """Adds each distinct kernel's code for `targets`, and gives the entries that `read_attention` takes."""
    entries, wanted = [], [TARGETS[name] for name in sorted(set(targets))]
    for kernel in dict.fromkeys(kernels.values()):
        codes = {target.name: kernel.image(target).to_bytes() for target in wanted}
        sections = {code: writer.add(code) for code in dict.fromkeys(codes.values())}
        names = [name for name, each in kernels.items() if each == kernel]
        images = {target: sections[code] for target, code in codes.items()}
        entries.append(vars(kernel) | {"names": names, "images": images})
    return entries


def read_attention(file: Reader, entries: list[Header]) -> dict[str, AttentionKernel]:
    kernels: dict[str, AttentionKernel] = {}
    for entry in entries:
        images = {name: Image.from_bytes(file.section(at).tobytes()) for name, at in entry["images"].items()}
        kernel = AttentionKernel(entry["depth"], entry["width"], entry["precision"], images)
        kernels |= dict.fromkeys(entry["names"], kernel)
    return kernels
