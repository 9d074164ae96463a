"""The table of NumPy's and SciPy's operators. Each handler takes NumPy's own arguments, and gives terms."""

import operator
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from ffncc.frontends.terms import ROW, NotRowwise, Tensor, shapes
from ffncc.frontends.terms import functions as f
from ffncc.frontends.terms.arguments import UNKNOWN, Handler, as_sequence, declining, elementwise
from ffncc.frontends.terms.tensors import MIXES_TOKENS, broadcast

_SAME_NAME = (
    "add subtract multiply divide power maximum minimum less less_equal equal greater greater_equal "
    "not_equal negative positive reciprocal square sqrt cbrt hypot sign floor ceil trunc floor_divide "
    "remainder fmod heaviside exp expm1 exp2 log log1p log2 log10 logaddexp sin cos tan sinh cosh tanh erf "
    "erfc ndtr logit isnan isinf isfinite logical_not logical_and logical_or logical_xor"
)
_RENAMED = {
    "absolute": "abs",
    "arcsinh": "asinh",
    "arctan": "atan",
    "arctanh": "atanh",
    "expit": "sigmoid",
    "fabs": "abs",
    "float_power": "power",
    "log_expit": "log_sigmoid",
    "rint": "round",
}
_BITWISE = {"invert": "not", "bitwise_and": "and", "bitwise_or": "or", "bitwise_xor": "xor"}


def _plain(value: Any) -> Any:
    """The Python value of an argument that is a setting, though it was given as an array."""
    return value.constant.load().tolist() if isinstance(value, Tensor) else value


def _astype(a: Tensor, dtype: Any = None, *, copy: bool = True) -> Tensor:
    if not copy and np.dtype(dtype) == np.float64 and not a.is_bool:
        return a
    return f.cast(a, np.dtype(dtype))


def _wide(a: Tensor, dtype: Any) -> Tensor:
    return a if dtype is None else _astype(a, dtype)


def _total(name: str, a: Tensor, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    return f.statistic(name, _wide(a, dtype), axis, keepdims)


def _extreme(name: str, a: Tensor, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    return f.statistic(name, a, axis, keepdims)


def _dispersion(
    name: str,
    a: Tensor,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: float = 0,
    correction: float = 0,
    keepdims: bool = False,
) -> Tensor:
    return f.statistic(name, _wide(a, dtype), axis, keepdims, ddof or correction)


def _norm(x: Tensor, ord: float | None = None, axis: Any = None, keepdims: bool = False) -> Tensor:
    return f.statistic("norm", x, axis, keepdims, 2 if ord is None else ord)


def _clip(a: Tensor, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Tensor:
    return f.clip(a, min if a_min is None else a_min, max if a_max is None else a_max)


def _round(a: Tensor, decimals: int = 0) -> Tensor:
    rounded, scale = f.ELEMENTWISE["round"], 10.0 ** abs(decimals)
    return rounded(a * scale) / scale if decimals >= 0 else rounded(a / scale) * scale


def _dot(a: Any, b: Any) -> Tensor:
    return (
        f.matmul(a, b) if isinstance(a, Tensor) and isinstance(b, Tensor) else elementwise(operator.mul)(a, b)
    )


def _tensordot(a: Tensor, b: Tensor, axes: Any = 2) -> Tensor:
    ours, theirs = (-1, 0) if axes == 1 else (np.ravel(axis).item() for axis in axes)
    a.require_row(ours)
    return f.matmul(a, b if theirs % len(b.constant.shape) == 0 else shapes.permute(b))


def _split(ary: Tensor, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    return list(shapes.split_at(ary, axis, _plain(indices_or_sections)))


def _pad(array: Tensor, pad_width: Any, mode: str = "constant", *, constant_values: float = 0) -> Tensor:
    *others, (before, after) = np.broadcast_to(_plain(pad_width), (len(array.known_axes), 2)).tolist()
    if np.any(others) or mode != "constant":
        raise NotRowwise("pads more than a token's row, or not with a constant")
    return shapes.padded(array, before, after, constant_values)


def _tile(A: Tensor, reps: Any) -> Tensor:
    *others, count = np.ravel(_plain(reps)).tolist()
    if set(others) - {1} or len(others) >= len(A.known_axes):
        raise NotRowwise(f"{MIXES_TOKENS}: it repeats them")
    return shapes.concatenate([A] * count, -1)


def _take(a: Tensor, indices: Any, axis: int | None = None) -> Tensor:
    a.require_row(axis)
    return shapes.copied(shapes.index(a, (*[slice(None)] * a.known_axes.index(ROW), indices)))


def _filled(a: Tensor, fill_value: Any, dtype: Any = None) -> Tensor:
    return _wide(broadcast(fill_value, a), dtype)


HANDLERS: dict[str, Handler] = {
    **{name: elementwise(f.ELEMENTWISE[name]) for name in _SAME_NAME.split()},
    **{name: elementwise(f.ELEMENTWISE[ours]) for name, ours in _RENAMED.items()},
    **{name: partial(f.bitwise, f"logical_{ours}") for name, ours in _BITWISE.items()},
    **{name: partial(_total, name) for name in ("sum", "mean")},
    **{name: partial(_extreme, name) for name in ("max", "min", "any", "all")},
    **{name: partial(_dispersion, name) for name in ("var", "std")},
    "add.reduce": lambda a, axis=0, *rest, **named: _total("sum", a, axis, *rest, **named),
    "amax": partial(_extreme, "max"),
    "amin": partial(_extreme, "min"),
    "around": _round,
    "array_split": _split,
    "astype": _astype,
    "clip": _clip,
    "concatenate": lambda arrays, axis=0: shapes.concatenate(arrays, axis),
    "copy": shapes.copied,
    "dot": _dot,
    "einsum": lambda equation, *operands, optimize=False: f.einsum(equation, *operands),
    "empty_like": lambda a, dtype=None: _filled(a, np.nan, dtype),
    "expand_dims": lambda a, axis: shapes.unsqueeze(a, axis),
    "flip": lambda m, axis=None: shapes.rearranged(m, axis, np.flip),
    "full_like": _filled,
    "getitem": shapes.index,
    "hsplit": lambda ary, indices_or_sections: _split(ary, indices_or_sections, 1),
    "hstack": lambda tup: shapes.concatenate(tup, 1),
    "inner": lambda a, b: f.matmul(a, shapes.permute(b) if b.rank == 2 else b),
    "matmul": f.matmul,
    "maximum.reduce": lambda a, axis=0, **named: _extreme("max", a, axis, **named),
    "ndim": lambda a: len(a.known_axes),
    "norm": _norm,
    "ones_like": lambda a, dtype=None: _filled(a, 1, dtype),
    "pad": _pad,
    "repeat": lambda a, repeats, axis=None: shapes.rearranged(a, axis, lambda c: c.repeat(_plain(repeats))),
    "reshape": lambda a, *shape: shapes.reshape(a, as_sequence(shape)),
    "roll": lambda a, shift, axis=None: shapes.rearranged(a, axis, lambda c: np.roll(c, shift)),
    "round": _round,
    "shape": shapes.shape_of,
    "split": _split,
    "squeeze": lambda a, axis=None: shapes.squeeze(a, axis),
    "stack": lambda arrays, axis=0: shapes.stack(arrays, axis),
    "swapaxes": lambda a, axis1, axis2: shapes.swap(a, axis1, axis2),
    "take": _take,
    "tensordot": _tensordot,
    "tile": _tile,
    "transpose": lambda a, *order, axes=None: shapes.permute(a, as_sequence(order) or axes),
    "vecdot": lambda a, b: f.statistic("sum", a * b, -1, False),
    "vector_norm": lambda x, axis=None, keepdims=False, ord=2: _norm(x, ord, axis, keepdims),
    "where": elementwise(f.where),
    "zeros_like": lambda a, dtype=None: _filled(a, 0, dtype),
}


def translate(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Translates the function or method `name`, with a `Tensor` for each array. Raises NotRowwise."""
    if name not in HANDLERS:
        raise NotRowwise(UNKNOWN)
    with declining():
        return HANDLERS[name](*args, **kwargs)
