"""Makes synthetic tokens to check a graph on."""

import numpy as np

from ffncc.support.arrays import Array, Ports

# Small tokens show a wrong eps, and large ones an activation's tails. The count is odd, to leave edge tiles.
_SCALES = (1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 0.5, 0.2, 0.03, 1e-3, 0, 3, 10)


def probes(ports: Ports) -> tuple[Array, ...]:
    """For each input, seeded tokens of several sizes: one with an outlier channel, and one off centre."""
    rng = np.random.default_rng(0)

    def tokens(width: int) -> Array:
        values = rng.standard_normal((len(_SCALES), width)) * np.array(_SCALES)[:, None]
        values[8, rng.integers(width)] *= 30
        values[9] += 1
        return np.asarray(values, np.float32)

    return tuple(map(tokens, ports.inputs.values()))
