"""Bounds how much an elementwise node can magnify a small error in each of its operands."""

import functools
from collections.abc import Callable, Iterator

import numpy as np

from ffncc import ir
from ffncc.ir import Node, Weight
from ffncc.ir.activations import activate, meaning
from ffncc.ir.reference import ArrayOps

Slope = Node | Weight | float


def apply(function: str, *operands: Slope) -> Node:
    return ir.Pointwise(function, operands)


def product(a: Node | None, b: Node) -> Node:
    return apply("multiply", a, b) if a else b


# x · sigmoid(x) and the gates like it have slopes from −0.13 to 1.13. Each is bounded by a ramp from 0.12
# to 1.1, which has this value and this rise at 0.
GATES = {
    "gelu": (0.55, 0.64),
    "gelu_tanh": (0.55, 0.64),
    "quick_gelu": (0.55, 0.4),
    "silu": (0.55, 0.4),
    "mish": (0.65, 0.45),
}


def _ramp(x: Node, at_zero: float, rise: float) -> tuple[Slope, ...]:
    return ir.Clip(apply("add", x, at_zero / rise), 0.12 / rise, 1.1 / rise), rise


# Cheap bounds as factors, from the operand and the function's own slope. Those that are not here have 1.
_ACTIVATIONS: dict[str, Callable[[Node, float], tuple[Slope, ...]]] = {
    "relu2": lambda x, _: (apply("abs", x), 2.0),
    "sigmoid": lambda x, _: (0.25,),
    "leaky_relu": lambda x, slope: (max(1, slope),),
    "elu": lambda x, slope: (max(1, slope),),
}

# From the result and the operands, the slope in one operand. Those that are not here have at most 1.
_SCALARS: dict[tuple[str, int], Callable[..., Slope]] = {
    ("multiply", 0): lambda y, a, b: b,
    ("multiply", 1): lambda y, a, b: a,
    ("divide", 0): lambda y, a, b: apply("divide", apply("where", y, 1.0, 1.0), b),
    ("divide", 1): lambda y, a, b: apply("divide", y, b),
    ("power", 0): lambda y, a, b: apply("multiply", apply("power", a, _less_one(y, b)), b),
    ("power", 1): lambda y, a, b: apply("multiply", y, apply("log", apply("where", y, a, 1.0))),
    ("sqrt", 0): lambda y, x: apply("divide", 0.5, y),
    ("exp", 0): lambda y, x: y,
    ("expm1", 0): lambda y, x: apply("add", y, 1.0),
    ("log", 0): lambda y, x: apply("divide", 1.0, x),
    ("log1p", 0): lambda y, x: apply("divide", 1.0, apply("add", x, 1.0)),
    ("log2", 0): lambda y, x: apply("divide", 1.45, x),
    ("log10", 0): lambda y, x: apply("divide", 0.44, x),
    ("cbrt", 0): lambda y, x: apply("divide", 0.34, apply("multiply", y, y)),
    ("erf", 0): lambda y, x: 1.13,
    ("erfc", 0): lambda y, x: 1.13,
    ("isnan", 0): lambda *_: 0.0,
    ("where", 0): lambda *_: 0.0,
}


def _less_one(y: Node, value: Slope) -> Slope:
    if isinstance(value, Node | Weight):
        return apply("subtract", apply("where", y, value, value), 1.0)
    return value - 1


def slopes(node: Node) -> Iterator[tuple[int, tuple[Slope, ...]]]:
    """Yields the index of each operand that is a node, and the factors of a bound on the slope in it."""
    match node:
        case ir.Activation(x, function, slope=slope) if function in GATES:
            yield 0, _ramp(x, GATES[function][0], GATES[function][1] * (slope or 1))
        case ir.Activation(x, function, slope=slope) if function in _ACTIVATIONS:
            yield 0, _ACTIVATIONS[function](x, slope or 1)
        case ir.Multiply(x, by):
            yield from enumerate([(by,), (x,)])
        case ir.Pointwise(function, operands):
            for place in (place for place, operand in enumerate(operands) if isinstance(operand, Node)):
                bound = _SCALARS.get((function, place))
                yield place, (bound(node, *operands) if bound else 1.0,)
        case _:
            yield from enumerate([()] * len(node.inputs))


def absolute_error(exact: Node, lossy: Node) -> float:
    """The most by which an activation's cheaper form is off."""
    if isinstance(exact, ir.Activation) and isinstance(lossy, ir.Activation) and lossy.form != exact.form:
        return _form_error(lossy.function, lossy.form)
    return 0


@functools.cache
def _form_error(function: str, form: str | None) -> float:
    x = np.linspace(-16, 16, 4097)
    return float(np.abs(activate(ArrayOps(np.float64), x, function, form) - meaning(x, function)).max())
