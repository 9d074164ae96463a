"""Traces NumPy code, through the protocols by which NumPy hands its functions to other kinds of array."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from ffncc.frontends.terms import NotRowwise, shapes
from ffncc.frontends.terms.arguments import UNKNOWN, Handler
from ffncc.frontends.tracing.numpy.operators import translate
from ffncc.frontends.tracing.proxy import Proxy
from ffncc.frontends.tracing.term_tracer import Code, TermTracer
from ffncc.ir import Array
from ffncc.support.errors import InputError

_ATTRIBUTES: dict[str, Handler] = {
    "T": shapes.permute,
    "dtype": lambda x: np.dtype(bool if x.is_bool else np.float64),
    "ndim": lambda x: x.rank,
    "shape": shapes.shape_of,
}


class _ArrayProxy(Proxy, NDArrayOperatorsMixin):
    """Stands in for an `ndarray`. Its tracer gets each operation by NumPy's name."""

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        arrays = (np.asarray(arg) if isinstance(arg, list | tuple) else arg for arg in args)
        if kwargs.get("dtype") in (np.float32, np.float64):
            del kwargs["dtype"]
        return self.tracer.call(name, list(arrays), kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self.tracer.call(function.__name__, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"a NumPy array has no attribute {name!r}")
        if not callable(getattr(np.ndarray, name)):
            return self.tracer.call(getattr, (self, name), {})
        return lambda *args, **kwargs: self.tracer.call(name, (self, *args), kwargs)


class NumpyTracer(TermTracer):
    """Translates NumPy and SciPy code."""

    proxy = _ArrayProxy
    ranks = (2, 3)

    def translate(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if op is getattr:
            x, name = self.unwrap(args)
            if name not in _ATTRIBUTES:
                raise NotRowwise("depends on the number of tokens" if name == "size" else UNKNOWN)
            return self.wrap(_ATTRIBUTES[name](x))
        named = dict(kwargs)
        out = named.pop("out", None)
        return self.store(
            translate(op, *self.unwrap((args, named))), out[0] if isinstance(out, tuple) else out
        )

    def run(self, code: Code, inputs: list[Array]) -> list[Array]:
        outputs = code(*inputs)
        if not all(isinstance(output, np.ndarray) for output in outputs):
            raise InputError("the function returns something other than NumPy arrays")
        return [output.astype(np.float64) for output in outputs]

    @cached_property
    def _names(self) -> dict[int, str]:
        """Names by the address where an array starts, or else by the array that owns its memory."""
        arrays = [pair for pair in self.reachable.arrays[::-1] if isinstance(pair[1], np.ndarray)]
        bases = {id(array if array.base is None else array.base): name for name, array in arrays}
        return bases | {array.ctypes.data: name for name, array in arrays}

    def lifted(self, value: object) -> object:
        if isinstance(value, np.generic):
            return value.item()
        if not isinstance(value, np.ndarray):
            return value
        name = self._names.get(value.ctypes.data) or self._names.get(id(value.base))
        return self.constant(name or ("matrix" if value.ndim == 2 else "vector"), np.asarray(value), value)
