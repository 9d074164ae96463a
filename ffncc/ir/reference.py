"""What each node means, in plain NumPy. In float64 this is the definition of the right answer."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import numpy.typing as npt

from ffncc.ir import nodes as n
from ffncc.ir.activations import activate, meaning
from ffncc.ir.graph import Graph
from ffncc.ir.precision import Array
from ffncc.ir.rotation import rotate
from ffncc.ir.scalars import SCALARS
from ffncc.ir.weights import SLAB_SIZE, Weight
from ffncc.support.arrays import side_by_side

# Takes a computed node and its value, and gives the value that its readers see.
Disturbance = Callable[[n.Node, Array], Array]


class ArrayOps:
    """The operations of activation formulas, on arrays of one dtype."""

    def __init__(self, dtype: npt.DTypeLike) -> None:
        self.dtype = dtype

    def constant(self, value: float) -> Array:
        return np.asarray(value, np.float32).astype(self.dtype)

    def fma(self, a: Array, b: Array, c: Array) -> Array:
        return np.asarray(a * b + c)

    def abs(self, x: Array) -> Array:
        return np.asarray(np.abs(x))

    def at_least(self, x: Array, floor: float) -> Array:
        return np.asarray(np.maximum(x, floor))

    def at_most(self, x: Array, ceiling: float) -> Array:
        return np.asarray(np.minimum(x, ceiling))

    def exp2(self, x: Array) -> Array:
        return np.asarray(np.exp2(x))

    def if_negative(self, x: Array, then: Array, otherwise: Array) -> Array:
        return np.where(x < 0, then, otherwise)

    def share(self, x: Array) -> Array:
        return x


def evaluate(graph: Graph, *inputs: Array, dtype: npt.DTypeLike = np.float64) -> Array:
    """The outputs, side by side, for inputs of shape (tokens, width)."""
    return side_by_side(outputs_of(graph, *inputs, dtype=dtype))


def outputs_of(
    graph: Graph,
    *inputs: Array,
    dtype: npt.DTypeLike = np.float64,
    given: Mapping[n.Node, Array] | None = None,
    disturb: Disturbance | None = None,
) -> list[Array]:
    """Returns each output, with the guard applied. Unlike `trace`, it frees values after their last use."""
    values = _values(graph, inputs, np.dtype(dtype), given or {}, disturb, keep=False)
    outputs = [values[graph.expansion[output]] for output in graph.outputs]
    if graph.guard and (redone := ~(values[graph.expansion[graph.guard.risk]][:, 0] <= 1)).any():
        outputs = [output.copy() for output in outputs]
        exact = outputs_of(graph.guard.exact, *(rows[redone] for rows in inputs), dtype=dtype)
        for output, rows in zip(outputs, exact, strict=True):
            output[redone] = rows
    return outputs


def trace(
    graph: Graph,
    *inputs: Array,
    dtype: npt.DTypeLike = np.float64,
    given: Mapping[n.Node, Array] | None = None,
) -> dict[n.Node, Array]:
    """The value of every node, fused members too. A primitive node in `given` takes that value."""
    values = _values(graph, inputs, np.dtype(dtype), given or {}, None, keep=True)
    return {node: values[plain] for node, plain in graph.expansion.items()}


def _values(
    graph: Graph,
    inputs: Sequence[Array],
    dtype: np.dtype[np.generic],
    given: Mapping[n.Node, Array],
    disturb: Disturbance | None,
    keep: bool,
) -> dict[n.Node, Array]:
    plain = graph.expansion
    values = {plain[node]: value for node, value in given.items()}
    values |= {
        node: rows.astype(dtype, copy=False)
        for node, rows in zip(graph.inputs.values(), inputs, strict=False)
    }
    order = dict.fromkeys(plain.values())
    last_reader = {source: node for node in order for source in node.inputs}
    kept = {plain[output] for output in graph.roots}
    kept |= {value for node in order if isinstance(node, n.Route) for value in (node, node.logits)}
    kept |= {node.inputs[0].inputs[0] for node in order if isinstance(node, n.Noise)}
    with np.errstate(all="ignore"):  # NaN and infinity are values here, not faults.
        for node in order:
            if node not in values:
                value = _compute(node, values, dtype)
                values[node] = disturb(node, value) if disturb else value
            for source in () if keep else set(node.inputs) - kept:
                if last_reader[source] is node:
                    del values[source]
    return values


def _compute(node: n.Node, values: Mapping[n.Node, Array], dtype: np.dtype[np.generic]) -> Array:
    if not node.inputs:
        raise ValueError(f"{node!r} has no value; is an input missing?")
    x = values[node.inputs[0]]

    def per_row(weight: Weight) -> Array:
        return weight.dense(dtype)[values[node.route]] if node.route else weight.dense(dtype)

    def operand(each: n.Node | Weight | float) -> Array:
        if isinstance(each, n.Node):
            return values[each]
        return per_row(each) if isinstance(each, Weight) else np.asarray(each, dtype)

    match node:
        case n.MatMul(w=w):
            return _expert_product(x, w, values[node.route]) if node.route else _product(x, w)
        case n.Bias(b=b):
            return np.asarray(x + per_row(b))
        case n.Scale(s=s):
            return np.asarray(x * per_row(s))
        case n.Activation(function=function, form=None, slope=slope):
            return meaning(x, function, slope).astype(dtype, copy=False)
        case n.Activation(function=function, form=form, slope=slope):
            return np.asarray(activate(ArrayOps(dtype), x, function, form, slope))
        case n.Clip(low=low, high=high):
            return np.asarray(np.clip(x, low, high))
        case n.Multiply(by=by):
            return np.asarray(x * values[by])
        case n.Residual(skip=skip):
            return np.asarray(x + values[skip])
        case n.Pointwise(function=function, operands=operands):
            return np.asarray(SCALARS[function].meaning(*map(operand, operands)), dtype)
        case n.Slice(channels=channels):
            return x[..., channels]
        case n.Concat(parts=parts):
            return np.concatenate([values[part] for part in parts], axis=-1)
        case n.Reduce(kind=kind):
            return np.asarray((np.sum if kind == "sum" else np.max)(x, axis=-1, keepdims=True))
        case n.Norm():
            return _normalize(x, node)
        case n.Rotate(size=size):
            return rotate(x, size)
        case n.Noise(n.Quantize(unrounded, format), ratio):
            steps, squares = format.steps(values[unrounded]), np.square(values[unrounded])
            return np.asarray(steps**2 / 12 + per_row(ratio) * squares.sum(-1, keepdims=True), dtype)
        case n.Quantize(format=format):
            return format.round(x)
        case n.Route(rule=rule, bias=bias):
            return rule.choose(x, bias.dense(dtype) if bias else None)
        case n.Dispatch(choice=choice):
            return np.repeat(x[:, None], choice.width, axis=1)
        case n.Combine(choice=choice):
            shares = choice.rule.weigh(values[choice.logits], values[choice]) ** (1 + node.squares)
            return np.asarray((x * shares[..., None]).sum(axis=1))
    raise AssertionError(f"{node!r} is not a primitive")


def _product(x: Array, w: Weight, *expert: int) -> Array:
    """Widens the matrix one slab at a time, so that no float64 copy of it ever exists."""
    out, depth = w.shape[-2:]
    if w.values.dtype == x.dtype:
        return np.asarray(x @ w.values[expert].T)
    y = np.empty((len(x), out), x.dtype)
    step = max(64, SLAB_SIZE // depth)
    for start in range(0, out, step):
        rows = slice(start, start + step)
        y[:, rows] = x @ w.dense(x.dtype, (*expert, rows)).T
    return y


def _expert_product(x: Array, w: Weight, chosen: Array) -> Array:
    y = np.empty((*chosen.shape, w.shape[-2]), x.dtype)
    for expert in np.unique(chosen):
        y[chosen == expert] = _product(x[chosen == expert], w, expert)
    return y


def _normalize(x: Array, norm: n.Norm) -> Array:
    # Statistics are float64 whatever the dtype: squares of float32 numbers overflow and underflow.
    wide = x.astype(np.float64, copy=False)
    if norm.kind == "layer":
        wide = wide - wide.mean(axis=-1, keepdims=True)
    y = (wide / np.sqrt(np.mean(wide**2, axis=-1, keepdims=True) + norm.eps)).astype(x.dtype, copy=False)
    if norm.scale:
        y = y * (norm.scale.dense(x.dtype) + norm.unit_offset)
    return np.asarray(y + norm.bias.dense(x.dtype) if norm.bias else y)
