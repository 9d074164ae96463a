"""Inputs and right answers that travel with a block, so that it can check itself where it lands."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ffncc.runtime.container import Header, Reader
from ffncc.support.arrays import Array, Ports, side_by_side


@dataclass(frozen=True)
class Probes:
    """`inputs` are float32. `exact` has the outputs side by side, and `allowed` their distances from it."""

    inputs: tuple[Array, ...]
    exact: Array
    allowed: Array

    def measure(self, run: Callable[..., Sequence[Array]], ports: Ports) -> tuple[float, bool]:
        """The worst token's error, and whether every token passes."""
        distances, sizes = (
            np.stack([np.linalg.norm(part, axis=-1) for part in ports.split(values)], axis=-1)
            for values in (side_by_side(run(*self.inputs)) - self.exact, self.exact)
        )
        errors = np.divide(distances, sizes, out=distances.copy(), where=sizes > 0)
        return float(errors.max(initial=0)), bool(np.all(distances <= self.allowed))


def stored_probes(file: Reader, sections: Header, ports: Ports) -> Probes:
    def rows(where: list[int], dtype: type[np.generic], width: int) -> Array:
        return file.section(where).view(dtype).reshape(-1, width)

    exact = rows(sections["exact"], np.float64, sum(ports.outputs))
    allowed = rows(sections["allowed"], np.float64, len(ports.outputs))
    inputs = tuple(
        rows(where, np.float32, width).reshape(len(exact), width)
        for where, width in zip(sections["inputs"], ports.inputs.values(), strict=True)
    )
    return Probes(inputs, exact, allowed)
