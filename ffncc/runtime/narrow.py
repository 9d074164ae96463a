"""The accuracy contract for 16-bit tensors: no further from float64 than PyTorch is in their dtype."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ffncc.backend import NarrowKernel, Tunable
from ffncc.runtime.probes import relative_errors
from ffncc.support.arrays import Array, Ports, side_by_side

# A block that rounds just where PyTorch does still adds in another order, and so breaks some ties otherwise.
_TIE_FACTOR = 1.01
# One token's error is partly luck, so it may be this many times its own in PyTorch, or the median token's.
_TOKEN_FACTOR = 2


@dataclass(frozen=True)
class NarrowProbes:
    """Test tokens for one 16-bit dtype, with their right answers and PyTorch's errors on them."""

    inputs: tuple[Array, ...]  # exact in the dtype
    exact: Array
    torch_errors: Array  # for each token and output

    def measure(
        self, run: Callable[..., Sequence[Array]], ports: Ports, tolerance: float, count: int = 0
    ) -> tuple[float, bool]:
        """The worst error on `count` tokens, by default on all, and whether the contract holds on them.

        The worst token and the median one are each held to PyTorch's, or to `tolerance` if that is looser.
        """
        tokens = np.arange(count or len(self.exact)) % len(self.exact)
        y = side_by_side(run(*(rows[tokens] for rows in self.inputs)))
        ours = relative_errors(y, self.exact[tokens], ports)
        worst, median = self.torch_errors.max(axis=0), np.median(self.torch_errors, axis=0)
        limits = np.minimum(_TOKEN_FACTOR * np.maximum(self.torch_errors[tokens], median), worst)
        if len(tokens) == len(self.exact):
            ours, limits = np.vstack([ours, np.median(ours, axis=0)]), np.vstack([limits, median])
        return float(ours.max()), bool(np.all(ours <= np.maximum(limits * _TIE_FACTOR, tolerance)))

    def check(self, program: Tunable, ports: Ports, tolerance: float) -> tuple[float, bool]:
        """Like `measure`, in every range of token counts."""
        results = [self.measure(program, ports, tolerance, count) for count in (0, *batch_sizes(program))]
        return float(np.max([error for error, _ in results])), all(passed for _, passed in results)


def batch_sizes(kernel: object) -> list[int]:
    """One token count from each range in which the kernel may run other code."""
    ranges = kernel.token_ranges[:-1] if isinstance(kernel, Tunable) else ()
    return [1, *(largest + 1 for largest in ranges)]


def adopt_checked(
    kernel: NarrowKernel, probes: Mapping[str, NarrowProbes], ports: Ports, tolerance: float
) -> tuple[list[str], list[str]]:
    """Enables each 16-bit program that holds the contract. Gives their dtypes, and notes for the report."""
    adopted, notes = [], []
    for dtype, program in kernel.narrow.items():
        if not len(probes[dtype].exact):
            notes.append(f"{dtype} tensors take the slower float32 path: every probe overflows that dtype")
            continue
        error, passed = probes[dtype].check(program, ports, tolerance)
        torch_error = probes[dtype].torch_errors.max()
        figures = f"an error of {error:.2e}, where rounding as PyTorch does gives {torch_error:.2e}"
        if passed:
            kernel.adopt(dtype)
            adopted.append(dtype)
            notes.append(f"{dtype} tensors take one product, with {figures}")
        else:
            notes.append(
                f"{dtype} tensors take the slower float32 path: one product failed its check, with {figures}"
            )
    return adopted, notes
