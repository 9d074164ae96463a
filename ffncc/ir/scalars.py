"""The scalar functions of pointwise nodes, and what each means."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ffncc.support.arrays import Array


@dataclass(frozen=True)
class Scalar:
    """A function of one to three numbers, and its meaning on arrays.

    With `jumps`, operands that differ in their last bit can give results that are far apart.
    """

    operands: int
    meaning: Callable[..., Array]
    jumps: bool = False


def _from_math(function: Callable[[float], float]) -> Callable[[Array], Array]:
    return lambda x: np.fromiter(map(function, x.ravel().tolist()), np.float64, x.size).reshape(x.shape)


def _in_float64(function: Callable[..., Array]) -> Callable[..., Array]:
    """Widens float32 operands, since NumPy's routines for them can miss a whole result by one bit."""
    return lambda *operands: function(
        *(x.astype(np.float64) if x.dtype == np.float32 else x for x in operands)
    )


def _where(condition: Array, then: Array, otherwise: Array) -> Array:
    return np.where(condition != 0, then, otherwise)


erf, erfc = _from_math(math.erf), _from_math(math.erfc)

# All follow NumPy at NaN and the infinities. A comparison gives 1 or 0, and `round` ties to even.
# A result that float32 can hold, such as log10(1000), is exact in every backend: a floor or a comparison
# may follow. tanh and the sigmoid are activations.
SCALARS = {
    "add": Scalar(2, np.add),
    "subtract": Scalar(2, np.subtract),
    "multiply": Scalar(2, np.multiply),
    "divide": Scalar(2, np.divide),
    "power": Scalar(2, _in_float64(np.power)),
    "fmod": Scalar(2, np.fmod, jumps=True),
    "hypot": Scalar(2, np.hypot),
    "maximum": Scalar(2, np.maximum),
    "minimum": Scalar(2, np.minimum),
    "less": Scalar(2, np.less, jumps=True),
    "less_equal": Scalar(2, np.less_equal, jumps=True),
    "equal": Scalar(2, np.equal, jumps=True),
    "isnan": Scalar(1, np.isnan),
    "where": Scalar(3, _where),
    "abs": Scalar(1, np.abs),
    "sqrt": Scalar(1, np.sqrt),
    "cbrt": Scalar(1, _in_float64(np.cbrt)),
    "exp": Scalar(1, np.exp),
    "expm1": Scalar(1, np.expm1),
    "log": Scalar(1, np.log),
    "log1p": Scalar(1, np.log1p),
    "log2": Scalar(1, _in_float64(np.log2)),
    "log10": Scalar(1, _in_float64(np.log10)),
    "erf": Scalar(1, erf),
    "erfc": Scalar(1, erfc),
    "sin": Scalar(1, np.sin),
    "cos": Scalar(1, np.cos),
    "atan": Scalar(1, np.arctan),
    "floor": Scalar(1, np.floor, jumps=True),
    "round": Scalar(1, np.rint, jumps=True),
}
