"""Handlers of the operators that compute: the standard ones, and those that ONNX Runtime fuses them into."""

import operator
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce

from ffncc.frontends.onnx.call import FLOATS, Handler, OperatorCall
from ffncc.frontends.onnx.movement import transposed, with_rank
from ffncc.frontends.terms import NotRowwise, Tensor, shapes
from ffncc.frontends.terms import functions as f
from ffncc.ir.activations import QUICK_GELU_SLOPE

_NORM_EPS, _SKIP_NORM_EPS = 1e-5, 1e-12  # the operators' defaults

_UNARY = {
    **{name: name.lower() for name in ("Abs", "Asinh", "Atan", "Atanh", "Ceil", "Cos", "Cosh", "Erf", "Exp")},
    **{name: name.lower() for name in ("Floor", "HardSwish", "IsNaN", "Log", "Mish", "Reciprocal", "Relu")},
    **{name: name.lower() for name in ("Round", "Sigmoid", "Sign", "Sin", "Sinh", "Softplus", "Softsign")},
    **{name: name.lower() for name in ("Sqrt", "Tan", "Tanh")},
    "Neg": "negative",
    "Not": "logical_not",
}
_BINARY = {
    "Add": "add",
    "And": "logical_and",
    "Div": "divide",
    "Equal": "equal",
    "Greater": "greater",
    "GreaterOrEqual": "greater_equal",
    "Less": "less",
    "LessOrEqual": "less_equal",
    "Mul": "multiply",
    "Or": "logical_or",
    "Pow": "power",
    "Sub": "subtract",
    "Xor": "logical_xor",
}
_LOGICAL = ("And", "Equal", "Not", "Or", "Where", "Xor")


def _require_floats(handler: Handler) -> Handler:
    """Makes a handler decline integers, unless they are all constants: their arithmetic is different."""

    def checked(call: OperatorCall) -> Tensor | list[Tensor] | tuple[Tensor, ...]:
        takes_setting = call.operator == "Pow" or call.operator.startswith("Reduce")
        operands = [x for x in call.inputs[: 1 if takes_setting else None] if x and x.dtype is not None]
        wrong = [
            x for x in operands if x.dtype not in FLOATS and not (x.is_bool and call.operator in _LOGICAL)
        ]
        if wrong and not all(x.is_constant for x in call.inputs if x):
            raise NotRowwise(f"computes with {wrong[0].dtype}, and not with floats")
        result = handler(call)
        return result if isinstance(result, Tensor) else list(result)

    return checked


def _fixed(arity: int, function: Callable[..., Tensor], call: OperatorCall) -> Tensor:
    if len(call.inputs) != arity:
        raise ValueError(f"it takes {arity} inputs")
    return function(*call.every)


def _variadic(function: Callable[[Tensor, Tensor], Tensor], call: OperatorCall) -> Tensor:
    return reduce(function, call.every)


def _statistic(name: str, call: OperatorCall, *settings: float, squared: bool = False) -> Tensor:
    x, keep = call.x * call.x if squared else call.x, bool(call.attributes.get("keepdims", 1))
    return f.statistic(name, x, call.integers(1, "axes"), keep, *settings)


def _softmax(function: Callable[[Tensor, int], Tensor], call: OperatorCall) -> Tensor:
    if "axis" not in call.attributes and call.opset < 13:
        return function(call.x, 1)
    return function(call.x, call.attributes.get("axis", -1))


def _lp_normalization(call: OperatorCall) -> Tensor:
    length = f.statistic("norm", call.x, call.attributes.get("axis", -1), True, call.attributes.get("p", 2))
    return f.where(length > 0, call.x / length, length)


def _product(call: OperatorCall) -> Tensor:
    """Translates alpha * A @ B, for MatMul, Gemm and their fused forms."""
    x, matrix, flags = call.x, call.required(1), call.attributes
    if not matrix.is_constant or matrix.rank != 2 or flags.get("transBatchA") or flags.get("transBatchB"):
        raise NotRowwise("does not multiply tokens by one constant matrix on the right")
    x = transposed(call, x) if flags.get("transA") else x
    matrix = transposed(call, matrix) if flags.get("transB") else matrix
    is_reshaped = x.term.operator == "Reshape"
    if is_reshaped and x.term.args[0].width == matrix.constant.shape[0] and x.term.width is None:
        x = replace(x, term=x.term.args[0])  # The matrix shows that the reshape kept the last axis.
    return f.matmul(x, matrix) * float(flags.get("alpha", 1))


def _gemm(call: OperatorCall) -> Tensor:
    y, bias, beta = _product(call), call.optional(2), call.attributes.get("beta", 1)
    y = y if y.axes else with_rank(y, 2)
    return y + (bias if beta == 1 else bias * beta) if bias and beta else y


def _fused_gemm(call: OperatorCall) -> Tensor:
    """Translates a Gemm with an activation, whose attributes have a prefix."""
    activation, prefix = call.attributes["activation"], "activation_"
    if activation not in _ACTIVATIONS and activation not in _UNARY:
        raise NotRowwise(f"applies {activation!r:.80}, an activation that ffncc does not have")
    settings = {key.removeprefix(prefix): v for key, v in call.attributes.items() if key.startswith(prefix)}
    if activation in _UNARY:
        return f.ELEMENTWISE[_UNARY[activation]](_gemm(call))
    return _ACTIVATIONS[activation](_gemm(call), **settings)


def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    return f.activation({"none": "gelu", "tanh": "gelu_tanh"}[approximate], x)


def _swish(x: Tensor, alpha: float = 1) -> Tensor:
    return x * f.activation("sigmoid", x * alpha)


# Each takes the operator's attributes.
_ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "Celu": lambda x, alpha=1: f.elu(x, alpha, 1 / alpha),
    "Elu": lambda x, alpha=1: f.elu(x, alpha),
    "Gelu": _gelu,
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: f.clip(x * alpha + beta, 0, 1),
    "LeakyRelu": lambda x, alpha=0.01: f.leaky_relu(x, alpha),
    "Selu": lambda x, alpha=f.SELU_ALPHA, gamma=f.SELU_SCALE: f.elu(x, alpha) * gamma,
    "Shrink": lambda x, bias=0, lambd=0.5: f.where(x < -lambd, x + bias, f.where(x > lambd, x - bias, 0)),
    "Swish": _swish,
    "ThresholdedRelu": lambda x, alpha=1: f.where(x > alpha, x, 0),
    "com.microsoft.QuickGelu": partial(_swish, alpha=QUICK_GELU_SLOPE),
}


def _activated(function: Callable[..., Tensor], call: OperatorCall) -> Tensor:
    return function(call.x, **call.attributes)


def _biased(function: str, call: OperatorCall) -> Tensor:
    return f.activation(function, f.affine(call.x, None, call.optional(1)))


def _bias_split_gelu(call: OperatorCall) -> Tensor:
    up, gate = shapes.split_at(call.x + call.required(1), -1, 2)
    return _gelu(gate) * up


def _normalized(call: OperatorCall, x: Tensor, kind: str, default_eps: float) -> Tensor:
    return f.normalize(x, call.attributes.get("axis", -1), kind, call.attributes.get("epsilon", default_eps))


def _norm(kind: str, call: OperatorCall) -> Tensor:
    return f.affine(_normalized(call, call.x, kind, _NORM_EPS), call.optional(1), call.optional(2))


def _skip_norm(kind: str, call: OperatorCall) -> list[Tensor]:
    """Translates a sum and its norm. The outputs are the norm, two statistics, and the sum."""
    norm_bias, sum_bias = (
        (call.optional(3), call.optional(4)) if kind == "layer" else (None, call.optional(3))
    )
    total = f.affine(call.x + call.required(1), None, sum_bias)
    y = f.affine(_normalized(call, total, kind, _SKIP_NORM_EPS), call.required(2), norm_bias)
    statistic = call.opaque("gives a norm's statistics")
    return [y, statistic, statistic, total]


_HANDLERS: dict[str, Handler] = {
    **{name: partial(_fixed, 1, f.ELEMENTWISE[ours]) for name, ours in _UNARY.items()},
    **{name: partial(_fixed, 2, f.ELEMENTWISE[ours]) for name, ours in _BINARY.items()},
    **{name: partial(_activated, function) for name, function in _ACTIVATIONS.items()},
    **{
        f"Reduce{name}": partial(_statistic, name.lower())
        for name in ("LogSumExp", "Max", "Mean", "Min", "Sum")
    },
    "Clip": lambda call: f.clip(call.x, call.optional(1), call.optional(2)),
    "Einsum": lambda call: f.einsum(call.attributes["equation"], *call.every),
    "GeGLU": lambda call: _activated(_gelu, call) * call.required(1),
    "Gemm": _gemm,
    "LayerNormalization": partial(_norm, "layer"),
    "LogSoftmax": partial(_softmax, f.log_softmax),
    "LpNormalization": _lp_normalization,
    "MatMul": _product,
    "Max": partial(_variadic, f.maximum),
    "Mean": lambda call: _variadic(operator.add, call) / len(call.inputs),
    "Min": partial(_variadic, f.minimum),
    "PRelu": partial(_fixed, 2, f.leaky_relu),
    "RMSNormalization": partial(_norm, "rms"),
    "ReduceL1": lambda call: _statistic("norm", call, 1),
    "ReduceL2": partial(_statistic, "norm"),
    "ReduceSumSquare": partial(_statistic, "sum", squared=True),
    "SimplifiedLayerNormalization": partial(_norm, "rms"),  # ONNX Runtime's, though in the standard domain
    "Softmax": partial(_softmax, f.softmax),
    "Sum": partial(_variadic, operator.add),
    "SwiGLU": lambda call: _activated(_swish, call) * call.required(1),
    "Where": partial(_fixed, 3, f.where),
    "com.microsoft.BiasAdd": partial(_variadic, operator.add),
    "com.microsoft.BiasGelu": partial(_biased, "gelu"),
    "com.microsoft.BiasSplitGelu": _bias_split_gelu,
    "com.microsoft.FastGelu": partial(_biased, "gelu_tanh"),
    "com.microsoft.FusedGemm": _fused_gemm,
    "com.microsoft.FusedMatMul": _product,
    "com.microsoft.Gelu": partial(_biased, "gelu"),
    "com.microsoft.GemmFastGelu": lambda call: _gelu(
        f.affine(_product(call), None, call.optional(2)), "tanh"
    ),
    "com.microsoft.SkipLayerNormalization": partial(_skip_norm, "layer"),
    "com.microsoft.SkipSimplifiedLayerNormalization": partial(_skip_norm, "rms"),
}
HANDLERS = {name: _require_floats(handler) for name, handler in _HANDLERS.items()}
