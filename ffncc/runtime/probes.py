"""The test inputs and right answers that are shipped with a block, so that it can check itself at load."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ffncc.runtime.container import Header, Reader
from ffncc.support.arrays import Array, Ports, side_by_side


@dataclass(frozen=True)
class Probes:
    """Test tokens with their right answers."""

    inputs: tuple[Array, ...]  # float32
    exact: Array  # the outputs in float64, side by side
    allowed: Array  # how far each token's outputs may be from those

    def measure(self, run: Callable[..., Sequence[Array]], ports: Ports) -> tuple[float, bool]:
        """The worst token's error, and whether every token passes."""
        y = side_by_side(run(*self.inputs))
        passed = np.all(_norms(y - self.exact, ports) <= self.allowed)
        return float(relative_errors(y, self.exact, ports).max(initial=0)), bool(passed)


def relative_errors(y: Array, exact: Array, ports: Ports) -> Array:
    """The relative error of each token and output. Where the right answer is zero, the distance from it."""
    distances, sizes = _norms(y - exact, ports), _norms(exact, ports)
    return np.asarray(np.divide(distances, sizes, out=distances.copy(), where=sizes > 0))


def _norms(outputs: Array, ports: Ports) -> Array:
    return np.stack([np.linalg.norm(part, axis=-1) for part in ports.split(outputs)], axis=-1)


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
