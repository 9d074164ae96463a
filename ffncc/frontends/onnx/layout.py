"""Operators that only move or convert numbers, and the arithmetic on shapes that goes with them."""

import itertools
import math
from dataclasses import replace

import numpy as np
from onnx import TensorProto, helper

from ffncc.frontends.onnx.call import Call, Handler
from ffncc.frontends.onnx.reader import Constant
from ffncc.frontends.onnx.tensors import NotRowwise, Tensor
from ffncc.frontends.onnx.terms import Opaque
from ffncc.ir import Array
from ffncc.ir.weights import FLOAT_DTYPES

_NARROW = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
_WIDE = (TensorProto.FLOAT, TensorProto.DOUBLE)
_MOVES_COLUMNS = "changes the last axis, or is not known to keep it"
_SWAPPED = Opaque("Transpose", "puts the tokens in columns; transpose it so that they are rows")


def _constant(call: Call) -> Tensor:
    [(kind, value)] = call.attributes.items()
    if kind.startswith("value_float") or kind.startswith("value_int"):
        return call.t.literal(np.array(value, np.float32 if "float" in kind else np.int64), call.name)
    if not isinstance(value, Constant):
        raise NotRowwise("holds a kind of constant that ffncc does not read")
    return call.t.stored(value)


def _filled(call: Call) -> Tensor:
    shape = call.integers(0, "shape")
    call.t.reserve(abs(math.prod(shape)))
    fill = call.attributes["value"].load() if "value" in call.attributes else np.zeros(1, np.float32)
    return call.t.literal(np.full(shape, fill.reshape(())), call.name)


def _dropout(call: Call) -> Tensor:
    if (training := call.optional(2)) and call.t.array(training).any():
        raise NotRowwise("is in training mode; export the model after eval()")
    return call.x


def _cast(call: Call) -> Tensor:
    """A model's own float type stands for real numbers. Only a cast down and straight back is a rounding."""
    x, to = call.x, call.attributes["to"]
    if x.term.is_constant:
        constant, dtype = x.constant, helper.tensor_dtype_to_np_dtype(to)
        if dtype.kind in "Oc":
            raise NotRowwise("makes text or complex numbers")
        if to not in (*_NARROW, *_WIDE):
            return call.t.literal(call.t.array(x).astype(dtype), constant.name)

        def convert(values: Array) -> Array:
            stays_narrow = values.ndim == 2 and values.dtype in FLOAT_DTYPES and to in _WIDE
            return values if stays_narrow else values.astype(dtype)

        return call.t.stored(constant.then(convert, constant.shape))
    if to in _NARROW and x.narrowed in (None, to):
        return replace(x, narrowed=to)
    if to in _WIDE and x.narrowed == TensorProto.BFLOAT16:
        return call.t.derived("Bfloat16", x, x.term.width)
    if (to in _WIDE and x.narrowed is None) or (to == TensorProto.INT64 and x.last):
        return x
    raise NotRowwise(f"rounds to {TensorProto.DataType.Name(x.narrowed or to).lower()}")


def transposed(call: Call, x: Tensor, order: list[int] | None = None) -> Tensor:
    if x.term.is_constant:
        return call.t.stored(x.constant.view(lambda values: values.transpose(order)))
    if order == sorted(order or []):
        return x
    if x.rank != 2:
        raise NotRowwise(_MOVES_COLUMNS)
    if x.term.op == "Opaque" and x.term.detail is _SWAPPED:
        return Tensor(x.term.args[0], 2)
    return call.t.derived("Opaque", x, None, _SWAPPED)


def _reshape(call: Call) -> Tensor:
    x, shape = call.x, call.required(1)
    last, rank = shape.last, shape.term.width
    if shape.term.is_constant:
        sizes = call.integers(1, "shape")
        copies = [size == 0 and not call.attributes.get("allowzero") for size in sizes]
        if x.term.is_constant:
            sizes = [x.constant.shape[i] if copies[i] else size for i, size in enumerate(sizes)]
            return call.t.literal(call.t.array(x).reshape(sizes), x.constant.name)
        last = x.term.width if sizes and copies[-1] and rank == x.rank else sizes[-1] if sizes else None
    width = last if last and last > 0 else call.declared_width
    if width and width == x.term.width and not x.term.is_constant:
        return replace(x, rank=rank)
    return Tensor(call.t.derived("Opaque", x, width, Opaque("Reshape", _MOVES_COLUMNS)).term, rank)


def _flatten(call: Call) -> Tensor:
    call.x.require_last_axis([call.attributes.get("axis", 1)])
    if call.x.term.is_constant:
        raise NotRowwise("works on a constant; fold the model's constants first")
    return replace(call.x, rank=2)


def _squeeze_or_unsqueeze(call: Call) -> Tensor:
    x, axes, adds = call.x, call.integers(1, "axes"), call.operator == "Unsqueeze"
    if x.term.is_constant:
        values = call.t.array(x)
        values = np.expand_dims(values, axes) if adds else values.squeeze(tuple(axes) or None)
        return call.t.literal(values, x.constant.name)
    result = replace(x, rank=None if x.rank is None else x.rank + (len(axes) if adds else -len(axes)))
    longer = result if adds else x
    if not axes or any(longer.is_last_axis(axis) or (axis > 0 and x.rank is None) for axis in axes):
        raise NotRowwise(_MOVES_COLUMNS)
    return result


def _shape(call: Call) -> Tensor:
    x, start, end = call.x, call.attributes.get("start", 0), call.attributes.get("end")
    if x.term.is_constant:
        return call.t.literal(np.array(x.constant.shape[start:end], np.int64))
    reaches_last = end is None or (x.rank is not None and end >= x.rank)
    if reaches_last and x.is_last_axis(start) and x.term.width:
        return call.t.literal(np.array([x.term.width], np.int64))
    length = None if x.rank is None else len(range(x.rank)[start:end])
    return Tensor(
        call.t.make("Shape", detail=object(), width=length), 1, x.term.width if reaches_last else None
    )


def _concat(call: Call) -> Tensor:
    parts = [call.required(place) for place in range(len(call.inputs))]
    if all(part.term.is_constant for part in parts):
        joined = np.concatenate([call.t.array(part) for part in parts], call.attributes["axis"])
        return call.t.literal(joined, call.name)
    end = parts[-1]
    if (
        end.term.is_constant
        and end.rank == 1
        and (values := call.t.array(end)).dtype == np.int64
        and values.size
    ):
        end = replace(end, last=int(values[-1]))
    lengths = [part.term.width or 0 for part in parts]
    length = sum(lengths) if end.last and all(lengths) else None
    return replace(call.opaque("joins tensors", length), last=end.last)


def _is_last_entry(shape: Tensor, index: int) -> bool:
    return (shape.last or 0) > 0 and (index == -1 or index + 1 == shape.term.width)


def _gather(call: Call) -> Tensor:
    x, indices = call.x, call.t.array(call.required(1))
    if indices.size == 1 and _is_last_entry(x, indices.item()):
        return call.t.literal(np.full(indices.shape, x.last, np.int64))
    call.t.reserve(x.constant.size * indices.size)
    return call.t.literal(np.take(call.t.array(x), indices, call.attributes.get("axis", 0)), x.constant.name)


def columns(call: Call, x: Tensor, axis: int, cut: slice) -> Tensor:
    if x.term.is_constant:
        index = (slice(None),) * range(len(x.constant.shape))[axis] + (cut,)
        return call.t.stored(x.constant.view(lambda values: values[index]))
    x.require_last_axis([axis])
    if x.term.width is None or (cut.step or 1) < 1:
        raise NotRowwise("cuts rows of unknown length, or reverses them")
    kept = range(x.term.width)[cut]
    return x if kept == range(x.term.width) else call.t.derived("Columns", x, len(kept), kept)


def _slice(call: Call) -> Tensor:
    x, starts, ends = call.x, call.integers(1, "starts"), call.integers(2, "ends")
    axes, steps = (
        call.integers(3, "axes") or range(len(starts)),
        call.integers(4, "steps") or [1] * len(starts),
    )
    if steps == [1] and _is_last_entry(x, starts[0]) and ends[0] >= (x.term.width or 1 << 30):
        return call.t.literal(np.array([x.last], np.int64))
    for axis, *cut in zip(axes, starts, ends, steps, strict=True):
        x = columns(call, x, axis, slice(*cut))
    return x


def _split(call: Call) -> list[Tensor]:
    x, axis, sizes = call.x, call.attributes.get("axis", 0), call.integers(1, "split")
    if not sizes:
        length = x.constant.shape[axis] if x.term.is_constant else x.term.width
        sizes = [-(-(length or 0) // call.outputs)] * call.outputs
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [columns(call, x, axis, slice(*cut)) for cut in itertools.islice(bounds, call.outputs)]


HANDLERS: dict[str, Handler] = {
    "Cast": _cast,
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
