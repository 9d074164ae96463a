"""The table of PyTorch's operators. Each handler takes PyTorch's own arguments, and gives terms."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

from ffncc.frontends.terms import NotRowwise, Tensor, shapes
from ffncc.frontends.terms import functions as f
from ffncc.frontends.terms.arguments import UNKNOWN, Handler, as_sequence, elementwise
from ffncc.frontends.terms.tensors import MIXES_TOKENS, apply, broadcast

# PyTorch's default for rms_norm, in float32 and in the types that it widens to that.
RMS_NORM_EPS = float(np.finfo(np.float32).eps)

_SAME_NAME = (
    "maximum minimum less less_equal greater greater_equal not_equal negative positive reciprocal square "
    "sqrt rsqrt hypot floor ceil trunc round floor_divide fmod abs exp expm1 exp2 log "
    "log1p log2 log10 logaddexp sin cos tan atan sinh cosh tanh asinh atanh erf erfc ndtr logit isnan "
    "isinf isfinite logical_not logical_and logical_or logical_xor multiply relu silu mish sigmoid "
    "softsign hardswish log_sigmoid"
)
_RENAMED = {
    "absolute": "abs",
    "arctan": "atan",
    "eq": "equal",
    "expit": "sigmoid",
    "floordiv": "floor_divide",
    "ge": "greater_equal",
    "gt": "greater",
    "le": "less_equal",
    "lt": "less",
    "mul": "multiply",
    "ne": "not_equal",
    "neg": "negative",
    "pos": "positive",
    "true_divide": "divide",
}
_BITWISE = {"invert": "not", "and": "and", "or": "or", "xor": "xor"}
CASTS = {
    "bfloat16": torch.bfloat16,
    "bool": torch.bool,
    "double": torch.float64,
    "float": torch.float32,
    "half": torch.float16,
    "int": torch.int32,
    "long": torch.int64,
}


class PendingCast(NamedTuple):
    """A cast that `translate` must finish, since its meaning depends on the model's own types."""

    x: Tensor
    dtype: object


class _Extreme(NamedTuple):
    """What `max` and `min` return along an axis."""

    values: Tensor
    indices: None = None  # Nothing computes with None, so code that uses them is declined.


def _to(x: Tensor, *args: Any, dtype: Any = None, copy: bool = False, **_: Any) -> PendingCast:
    dtype = next((arg for arg in args if isinstance(arg, torch.dtype)), dtype)
    if any(isinstance(arg, Tensor) for arg in args):
        dtype = torch.bool if args[0].is_bool else None
    elif dtype is None and x.is_bool:
        dtype = torch.bool
    return PendingCast(shapes.copied(x) if copy else x, dtype)


def _type(x: Tensor, dtype: torch.dtype) -> PendingCast:
    if not isinstance(dtype, torch.dtype):
        raise NotRowwise("takes a type that is no torch.dtype")
    return PendingCast(x, dtype)


def _scaled(op: Callable[[Any, Any], Tensor], x: Any, other: Any, *, alpha: float = 1) -> Any:
    return elementwise(op)(x, other if alpha == 1 else other * alpha)


def _divide(x: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "floor":
        return elementwise(f.ELEMENTWISE["floor_divide"])(x, other)
    quotient = elementwise(operator.truediv)(x, other)
    return f.ELEMENTWISE[rounding_mode](quotient) if rounding_mode else quotient


def _slash(x: Any, other: Any) -> Any:
    """Translates `x / other`. PyTorch computes a number over a tensor as that number times a reciprocal."""
    return _divide(x, other) if isinstance(x, Tensor) else elementwise(operator.mul)(1 / other, x)


def _pow(x: Any, exponent: Any) -> Any:
    """Translates a power. PyTorch has formulas of its own for two exponents, which differ at the edges."""
    if not isinstance(exponent, Tensor) and exponent in (-0.5, -2):
        return 1 / (x * x if exponent == -2 else f.sqrt(x))
    return elementwise(f.ELEMENTWISE["power"])(x, exponent)


def _lerp(x: Tensor, end: Tensor, weight: Tensor | float) -> Tensor:
    """Steps from the nearer end, as PyTorch does, so that a weight of 1 gives `end` exactly."""
    forward, backward = x + (end - x) * weight, end - (end - x) * (1 - weight)
    if isinstance(weight, Tensor):
        return f.where(f.absolute(weight) < 0.5, forward, backward)
    return forward if abs(weight) < 0.5 else backward


def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    return f.where(x * beta > threshold, x, f.activation("softplus", x * beta) / beta)


def _glu(x: Tensor, dim: int = -1) -> Tensor:
    up, gate = shapes.split_at(x, dim, 2)
    return f.activation("sigmoid", gate) * up


def _prelu(x: Tensor, weight: Tensor) -> Tensor:
    if weight.constant.size > 1:
        x.require_row(1)
    return f.leaky_relu(x, weight)


def _dropout(x: Tensor, p: float = 0.5, training: bool = True, *, train: bool = True) -> Tensor:
    if p and training and train:
        raise NotRowwise("is in training mode; call eval() on the module first")
    return x


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return f.affine(f.matmul(x, shapes.permute(weight)), None, bias)


def _addmm(bias: Tensor, mat1: Tensor, mat2: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return f.matmul(mat1, mat2) * alpha + (bias if beta == 1 else bias * beta if beta else 0)


def _conv1d(x: Tensor, weight: Tensor, bias: Any = None, *settings: Any, **named: Any) -> Tensor:
    """Translates a convolution of size 1, which is a matmul of tokens in columns."""
    given = dict(zip(("stride", "padding", "dilation", "groups"), settings, strict=False)) | named
    plain = [np.ravel(given.get(key, usual)).tolist() == [usual] for key, usual in _PLAIN_CONVOLUTION.items()]
    if weight.constant.shape[-1] != 1 or not all(plain):
        raise NotRowwise(f"{MIXES_TOKENS}, or has groups")
    return f.affine(f.matmul(shapes.squeeze(weight, -1), x), None, bias and shapes.unsqueeze(bias, -1))


_PLAIN_CONVOLUTION = {"stride": 1, "padding": 0, "groups": 1}


def _norm_axes(x: Tensor, shape: Sequence[int]) -> Sequence[int]:
    if len(shape) == 1 and x.term.width not in (None, shape[0]):
        raise NotRowwise(f"is for rows of width {shape[0]}, and gets rows of width {x.term.width}")
    return range(-len(shape), 0)


def _layer_norm(
    x: Tensor, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: bool
) -> Tensor:
    return f.affine(f.normalize(x, _norm_axes(x, normalized_shape), "layer", eps), weight, bias)


def _rms_norm(x: Tensor, normalized_shape: Any, weight: Any = None, eps: float | None = None) -> Tensor:
    eps = RMS_NORM_EPS if eps is None else eps
    return f.affine(f.normalize(x, _norm_axes(x, normalized_shape), "rms", eps), weight, None)


def _batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if training or running_mean is None or running_var is None:
        raise NotRowwise(f"{MIXES_TOKENS}, unless it has running statistics and the module is in eval()")
    x.require_row(1)
    scale = f.affine(1 / f.sqrt(running_var + eps), weight, None)
    rows = f.affine(shapes.swap(x, 1, -1), scale, f.affine(-running_mean, scale, bias))
    return shapes.swap(rows, 1, -1)


def _wide(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    if dtype not in (None, torch.float32, torch.float64):
        raise NotRowwise(f"rounds to {dtype}")
    return x


def _total(name: str, x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    return f.statistic(name, _wide(x, dtype), dim, keepdim)


def _extreme(name: str, x: Tensor, dim: Any = None, keepdim: bool = False, *, other: Any = None) -> Any:
    if isinstance(other := other or dim, Tensor):
        return f.ELEMENTWISE[f"{name}imum"](x, other)
    return _Extreme(f.statistic(name, x, dim, keepdim))


def _dispersion(
    name: str,
    x: Tensor,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: Any = None,
) -> Tensor:
    along = None if isinstance(dim, bool) else dim  # var(x, False) sets `unbiased`.
    return f.statistic(name, x, along, keepdim, int(unbiased) if correction is None else correction)


def _norm(
    x: Tensor, p: Any = None, dim: Any = None, keepdim: bool = False, *, ord: Any = None, dtype: Any = None
) -> Tensor:
    order = p if ord is None else ord
    return f.statistic("norm", _wide(x, dtype), dim, keepdim, 2 if order in (None, "fro") else order)


def _normalize(x: Tensor, p: float = 2, dim: int = 1, eps: float = 1e-12) -> Tensor:
    return x / f.maximum(_norm(x, p, dim, True), eps)


def _softmax(function: Handler, x: Tensor, dim: Any = None, dtype: Any = None, _stacklevel: int = 0) -> Any:
    return function(_wide(x, dtype if isinstance(dtype, torch.dtype) else None), dim)


def _flatten(x: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    sizes: list[Any] = list(shapes.shape_of(x))
    first, last = (range(len(sizes))[dim] for dim in (start_dim, end_dim))
    return shapes.reshape(x, [*sizes[:first], math.prod(sizes[first : last + 1]), *sizes[last + 1 :]])


def _chunk(x: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    return shapes.split(x, dim, -(-shapes.length(x, dim) // chunks))


def _split(x: Tensor, split_size: Any = None, dim: int = 0, *, split_size_or_sections: Any = None) -> Any:
    return shapes.split(x, dim, split_size or split_size_or_sections)


def _narrow(x: Tensor, dim: int, start: int, length: int) -> Tensor:
    start = range(shapes.length(x, dim))[start]
    return shapes.columns(x, dim, slice(start, start + length))


def _pad(x: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    if any(pad[2:]) or mode != "constant":
        raise NotRowwise("pads more than a token's row, or not with a constant")
    return shapes.padded(x, pad[0], pad[1], value or 0)


def _filled(x: Tensor, fill_value: Any, dtype: Any = None, device: Any = None) -> PendingCast:
    return PendingCast(broadcast(fill_value, x), dtype)


def _getitem(x: Any, key: Any) -> Any:
    return shapes.index(x, key) if isinstance(x, Tensor) else x[key]


def _getattr(x: Any, name: str) -> Any:
    if isinstance(x, _Extreme):
        return getattr(x, name)
    if name not in PROPERTIES:
        raise NotRowwise(UNKNOWN)
    return PROPERTIES[name](x)


PROPERTIES: dict[str, Handler] = {
    "T": shapes.permute,
    "data": lambda x: x,
    "mT": lambda x: shapes.swap(x, -1, -2),
    "ndim": lambda x: len(x.known_axes),
    "shape": shapes.shape_of,
}

# Each name stands for what every one of the namespaces has under it, and for its operators and in-place form.
BY_NAME: dict[str, Handler] = {
    **{name: elementwise(f.ELEMENTWISE[name]) for name in _SAME_NAME.split()},
    **{name: elementwise(f.ELEMENTWISE[ours]) for name, ours in _RENAMED.items()},
    **{name: partial(f.bitwise, f"logical_{ours}") for name, ours in _BITWISE.items()},
    **{name: partial(PendingCast, dtype=dtype) for name, dtype in CASTS.items()},
    **{name: partial(_total, name) for name in ("sum", "mean", "logsumexp", "any", "all")},
    **{f"a{name}": partial(_total, name) for name in ("max", "min")},
    **{name: partial(_extreme, name) for name in ("max", "min")},
    **{name: partial(_dispersion, name) for name in ("var", "std")},
    **dict.fromkeys(
        ("cat", "concat", "concatenate"), lambda tensors, dim=0: shapes.concatenate(tensors, dim)
    ),
    **dict.fromkeys(("clamp", "clip"), lambda x, min=None, max=None: f.clip(x, min, max)),
    **dict.fromkeys(("cpu", "detach"), lambda x: x),
    **dict.fromkeys(("div", "divide"), _divide),
    **dict.fromkeys(("dropout", "dropout1d"), _dropout),
    **dict.fromkeys(("matmul", "mm", "mv"), f.matmul),
    **dict.fromkeys(("mod", "remainder"), elementwise(f.remainder)),
    **dict.fromkeys(("norm", "vector_norm"), _norm),
    **dict.fromkeys(("reshape", "view"), lambda x, *shape: shapes.reshape(x, as_sequence(shape))),
    **dict.fromkeys(("reshape_as", "view_as"), lambda x, other: shapes.reshape(x, shapes.shape_of(other))),
    **dict.fromkeys(("sub", "subtract"), partial(_scaled, operator.sub)),
    **dict.fromkeys(("to", "type_as"), _to),
    **dict.fromkeys(("transpose", "swapaxes"), lambda x, dim0, dim1: shapes.swap(x, dim0, dim1)),
    "add": partial(_scaled, operator.add),
    "addcdiv": lambda x, tensor1, tensor2, value=1: x + tensor1 * value / tensor2,
    "addcmul": lambda x, tensor1, tensor2, value=1: x + tensor1 * value * tensor2,
    "addmm": _addmm,
    "celu": lambda x, alpha=1: f.elu(x, alpha, 1 / alpha),
    "chunk": _chunk,
    "clamp_max": lambda x, max: f.minimum(x, max),
    "clamp_min": lambda x, min: f.maximum(x, min),
    "clone": shapes.copied,
    "contiguous": lambda x: x if x.memory and len(x.memory[1]) == x.memory[0].width else shapes.copied(x),
    "conv1d": _conv1d,
    "copy": lambda x, src: broadcast(src, x),
    "dim": PROPERTIES["ndim"],
    "einsum": lambda equation, *operands: f.einsum(equation, *as_sequence(operands)),
    "elu": lambda x, alpha=1: f.elu(x, alpha),
    "empty_like": partial(_filled, fill_value=math.nan),
    "expand_as": lambda x, other: broadcast(x, other),
    "fill": lambda x, value: broadcast(value, x),
    "flatten": _flatten,
    "flip": lambda x, dims: shapes.rearranged(x, dims, np.flip),
    "full_like": _filled,
    "gelu": lambda x, approximate="none": f.activation({"none": "gelu", "tanh": "gelu_tanh"}[approximate], x),
    "getitem": _getitem,
    "glu": _glu,
    "hardshrink": lambda x, lambd=0.5: f.where(apply("less_equal", f.absolute(x), lambd), 0, x),
    "hardsigmoid": lambda x: f.clip(x / 6 + 0.5, 0, 1),
    "hardtanh": lambda x, min_val=-1, max_val=1: f.clip(x, min_val, max_val),
    "heaviside": lambda x, values: f.where(f.negation(x), values, x > 0),
    "index_select": lambda x, dim, index: shapes.rearranged(x, dim, lambda c: c[index.constant.load()]),
    "layer_norm": _layer_norm,
    "leaky_relu": lambda x, negative_slope=0.01: f.leaky_relu(x, negative_slope),
    "lerp": _lerp,
    "linear": _linear,
    "log_softmax": partial(_softmax, f.log_softmax),
    "masked_fill": lambda x, mask, value: f.where(mask, value, x),
    "narrow": _narrow,
    "normalize": _normalize,
    "ones_like": partial(_filled, fill_value=1),
    "pad": _pad,
    "permute": lambda x, *order, dims=None: shapes.permute(x, dims or as_sequence(order)),
    "pow": _pow,
    "prelu": _prelu,
    "relu6": lambda x: f.clip(x, 0, 6),
    "rms_norm": _rms_norm,
    "roll": lambda x, shifts, dims=None: shapes.rearranged(x, dims, lambda c: np.roll(c, shifts)),
    "selu": lambda x: f.elu(x, f.SELU_ALPHA) * f.SELU_SCALE,
    "sign": lambda x: (x > 0) - (x < 0),
    "size": lambda x, dim=None: shapes.shape_of(x) if dim is None else shapes.size_of(x, dim),
    "softmax": partial(_softmax, f.softmax),
    "softplus": _softplus,
    "softshrink": lambda x, lambd=0.5: x - f.clip(x, -lambd, lambd),
    "split": _split,
    "squeeze": lambda x, dim=None: shapes.squeeze(x, dim),
    "stack": lambda tensors, dim=0: shapes.stack(tensors, dim),
    "t": shapes.permute,
    "tanhshrink": lambda x: x - f.activation("tanh", x),
    "tensor_split": lambda x, places, dim=0: shapes.split_at(x, dim, places),
    "threshold": lambda x, threshold, value: f.where(apply("less_equal", x, threshold), value, x),
    "truediv": _slash,
    "type": _type,
    "unsqueeze": lambda x, dim: shapes.unsqueeze(x, dim),
    "where": lambda condition, input, other: elementwise(f.where)(condition, input, other),
    "zero": lambda x: broadcast(0, x),
    "zeros_like": partial(_filled, fill_value=0),
}

# These mean something other than their namesakes.
BY_FUNCTION: dict[object, Handler] = {
    getattr: _getattr,
    functional.batch_norm: _batch_norm,
    torch.Tensor.__rtruediv__: lambda x, other: _slash(other, x),
    torch.Tensor.where: lambda x, condition, other: f.where(condition, x, other),
}
