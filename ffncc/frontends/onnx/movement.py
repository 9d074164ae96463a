"""Handlers of the operators that only move or convert numbers, and of the arithmetic on their shapes."""

import itertools
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir

from ffncc.frontends.onnx.call import FLOATS, Handler, OperatorCall
from ffncc.frontends.terms import ROW, Constant, NotRowwise, Opaque, Tensor, shapes
from ffncc.frontends.terms import functions as f

MAX_RANK = 64
_INT64 = np.dtype(np.int64)
_MOVES_COLUMNS = "changes the last axis, or is not known to keep it"
_SWAPPED = Opaque("Transpose", "puts the tokens in columns; transpose it so that they are rows")


@dataclass(frozen=True, eq=False)
class _Sizes(Opaque):
    """A shape, of which at most the last entry is known."""

    last: int | None


def _sizes(call: OperatorCall, length: int | None, last: int | None) -> Tensor:
    detail = _Sizes(call.operator, "makes the result depend on the number of tokens", last)
    return Tensor(call.terms, call.terms.make("opaque", detail=detail, width=length), (ROW,), _INT64)


def _last(shape: Tensor) -> int | None:
    return shape.term.detail.last if isinstance(shape.term.detail, _Sizes) else None


def with_rank(x: Tensor, rank: int | None) -> Tensor:
    return replace(x, axes=(*[None] * (rank - 1), ROW) if rank else None)


def _constant(call: OperatorCall) -> Tensor:
    [(kind, value)] = call.attributes.items()
    if kind.startswith("value_float") or kind.startswith("value_int"):
        return call.literal(np.array(value, np.float32 if "float" in kind else np.int64))
    if not isinstance(value, Constant):
        raise NotRowwise("holds a kind of constant that ffncc does not read")
    return Tensor.stored(call.terms, value)


def _filled(call: OperatorCall) -> Tensor:
    shape = call.integers(0, "shape")
    call.terms.reserve(abs(math.prod(shape)))
    fill = call.attributes["value"].load() if "value" in call.attributes else np.zeros(1, np.float32)
    return call.literal(np.full(shape, fill.reshape(())))


def _dropout(call: OperatorCall) -> Tensor:
    if (training := call.optional(2)) and call.terms.array(training).any():
        raise NotRowwise("is in training mode; export the model after eval()")
    return call.x


def _cast(call: OperatorCall, to: np.dtype[Any]) -> Tensor:
    """Translates a cast. Between float types, only a cast down and straight back counts as a rounding."""
    x = call.x
    if to.kind in "Oc":
        raise NotRowwise("makes text or complex numbers")
    if x.dtype is not None and x.dtype == to:
        return x
    if x.is_constant and to not in FLOATS:
        return call.literal(call.terms.array(x).astype(to), x.constant.name)
    if x.is_constant:
        stays_narrow = x.rank == 2 and x.constant.dtype in FLOATS and x.constant.dtype.itemsize < to.itemsize
        if stays_narrow:
            return replace(x, dtype=to)
        return Tensor.stored(
            call.terms, x.constant.then(lambda values: values.astype(to), x.constant.shape, to)
        )
    if to.kind == "b":
        return f.truth(x)
    if to not in FLOATS or not (x.dtype is None or x.dtype in FLOATS or x.is_bool):
        raise NotRowwise(f"rounds to {to.name}" if to not in FLOATS else f"converts from {x.dtype}")
    if x.narrowed and x.dtype is not None:
        x = f.cast(x, x.dtype)
    return replace(x, dtype=to, narrowed=to.itemsize == 2 and not x.is_bool)


def _cast_like(call: OperatorCall) -> Tensor:
    if (dtype := call.required(1).dtype) is None:
        raise NotRowwise("casts to a type that the file does not state; run ONNX's shape inference on it")
    return _cast(call, dtype)


def transposed(call: OperatorCall, x: Tensor, order: list[int] | None = None) -> Tensor:
    if x.is_constant:
        return replace(shapes.permute(x, order), dtype=x.dtype)
    if order == sorted(order or []):
        return x
    if x.rank != 2 or not x.is_rows:
        raise NotRowwise(_MOVES_COLUMNS)
    if x.term.detail is _SWAPPED:
        return with_rank(x.holding(x.term.args[0]), 2)
    return with_rank(x.derived("opaque", None, _SWAPPED), 2)


def _reshape(call: OperatorCall) -> Tensor:
    x, shape = call.x, call.required(1)
    last, rank = _last(shape), shape.term.width
    if shape.is_constant:
        sizes = call.integers(1, "shape")
        copies = [size == 0 and not call.attributes.get("allowzero") for size in sizes]
        if x.is_constant:
            sizes = [x.constant.shape[i] if copies[i] else size for i, size in enumerate(sizes)]
            return call.literal(call.terms.array(x).reshape(sizes), x.constant.name)
        last = x.term.width if sizes and copies[-1] and rank == x.rank else sizes[-1] if sizes else None
    width = last if last and last > 0 else call.declared_width
    if not width or width != x.term.width or x.is_constant:
        x = x.derived("opaque", width, Opaque("Reshape", _MOVES_COLUMNS))
    return with_rank(x, rank if rank and rank <= MAX_RANK else None)


def _flatten(call: OperatorCall) -> Tensor:
    call.x.require_row(call.attributes.get("axis", 1))
    return with_rank(call.x, 2)


def _squeeze_or_unsqueeze(call: OperatorCall) -> Tensor:
    x, axes = call.x, call.integers(1, "axes")
    if x.axes is None and axes and all(axis == 0 or axis < -1 for axis in axes):
        return x
    result = shapes.unsqueeze(x, axes) if call.operator == "Unsqueeze" else shapes.squeeze(x, axes or None)
    if not result.is_constant and not result.is_rows and ROW in result.known_axes:
        raise NotRowwise(_MOVES_COLUMNS)
    return result


def _shape(call: OperatorCall) -> Tensor:
    x, start, end = call.x, call.attributes.get("start", 0), call.attributes.get("end")
    if x.is_constant:
        return call.literal(np.array(x.constant.shape[start:end], np.int64))
    reaches_last = x.is_rows and (end is None or (x.rank is not None and end >= x.rank))
    if reaches_last and (start == -1 or start + 1 == x.rank) and x.term.width:
        return call.literal(np.array([x.term.width], np.int64))
    length = None if x.rank is None else len(range(x.rank)[start:end])
    return _sizes(call, length, x.term.width if reaches_last else None)


def _concat(call: OperatorCall) -> Tensor:
    parts, axis = call.every, call.attributes["axis"]
    if all(part.is_constant for part in parts):
        return call.literal(np.concatenate([call.terms.array(part) for part in parts], axis))
    end, last = parts[-1], _last(parts[-1])
    if end.is_constant and end.rank == 1 and end.constant.dtype == _INT64 and end.constant.size:
        last = int(call.terms.array(end)[-1])
    if last is None:
        if not any(part.dtype is not None and part.dtype in FLOATS for part in parts):
            raise NotRowwise("joins tensors that are not known to hold floats")
        return shapes.concatenate(parts, axis)
    lengths = [part.term.width or 0 for part in parts]
    return _sizes(call, sum(lengths) if all(lengths) else None, last)


def _is_last_entry(shape: Tensor, index: int) -> bool:
    return (_last(shape) or 0) > 0 and (index == -1 or index + 1 == shape.term.width)


def _gather(call: OperatorCall) -> Tensor:
    x, indices, axis = call.x, call.terms.array(call.required(1)), call.attributes.get("axis", 0)
    if indices.size == 1 and _is_last_entry(x, indices.item()):
        return call.literal(np.full(indices.shape, _last(x), np.int64))
    if x.is_constant:
        call.terms.reserve(x.constant.size * indices.size)
        return call.literal(np.take(call.terms.array(x), indices, axis), x.constant.name)
    call.terms.reserve(x.width)
    return shapes.rearranged(x, axis, lambda channels: channels[indices])


def _slice(call: OperatorCall) -> Tensor:
    x, starts, ends = call.x, call.integers(1, "starts"), call.integers(2, "ends")
    axes, steps = (
        call.integers(3, "axes") or range(len(starts)),
        call.integers(4, "steps") or [1] * len(starts),
    )
    if steps == [1] and _is_last_entry(x, starts[0]) and ends[0] >= (x.term.width or 1 << 30):
        return call.literal(np.array([_last(x)], np.int64))
    for axis, *cut in zip(axes, starts, ends, steps, strict=True):
        x = shapes.columns(x, axis, slice(*cut))
    return x


def _split(call: OperatorCall) -> list[Tensor]:
    x, axis, sizes = call.x, call.attributes.get("axis", 0), call.integers(1, "split")
    sizes = sizes or [-(-shapes.length(x, axis) // call.outputs)] * call.outputs
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [shapes.columns(x, axis, slice(*cut)) for cut in itertools.islice(bounds, call.outputs)]


HANDLERS: dict[str, Handler] = {
    "Cast": lambda call: _cast(call, onnx_ir.DataType(call.attributes["to"]).numpy()),
    "CastLike": _cast_like,
    "Concat": _concat,
    "Constant": _constant,
    "ConstantOfShape": _filled,
    "Dropout": _dropout,
    "Flatten": _flatten,
    "Gather": _gather,
    "Identity": lambda call: call.x,
    "Reshape": _reshape,
    "Shape": _shape,
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze_or_unsqueeze,
    "Transpose": lambda call: transposed(call, call.x, call.attributes.get("perm")),
    "Unsqueeze": _squeeze_or_unsqueeze,
}
