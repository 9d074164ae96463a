"""Operators that compute: the standard ones, and those that ONNX Runtime fuses them into."""

from dataclasses import replace
from functools import partial, reduce

from ffncc.frontends.onnx.call import Call, Handler
from ffncc.frontends.onnx.layout import columns, transposed
from ffncc.frontends.onnx.norms import make_norm
from ffncc.frontends.onnx.tensors import NotRowwise, Tensor
from ffncc.frontends.onnx.terms import ARITY, ELEMENTWISE
from ffncc.frontends.schema import MAX_WIDTH
from ffncc.ir.activations import QUICK_GELU_SLOPE

_NORM_EPS, _SKIP_NORM_EPS = 1e-5, 1e-12  # the operators' defaults


def _elementwise(call: Call) -> Tensor:
    arity = ARITY.get(call.operator, 1)
    if len(call.inputs) != arity:
        raise ValueError(f"it takes {arity} inputs")
    return call.t.apply(call.operator, *map(call.required, range(arity)))


def _variadic(op: str, call: Call) -> Tensor:
    return reduce(partial(call.t.apply, op), map(call.required, range(1, len(call.inputs))), call.x)


def _clip(call: Call) -> Tensor:
    x = call.x
    for op, limit in (("Max", call.optional(1)), ("Min", call.optional(2))):
        x = call.t.apply(op, x, limit) if limit else x
    return x


def _reduce(op: str, call: Call) -> Tensor:
    call.x.require_last_axis(call.integers(1, "axes"))
    if not call.attributes.get("keepdims", 1):
        raise NotRowwise("drops the axis that it reduces; set keepdims")
    return call.t.derived(op, call.x, 1)


def _product(call: Call) -> Tensor:
    """alpha * A @ B, for MatMul, Gemm and their fused forms."""
    x, matrix, flags = call.x, call.required(1), call.attributes
    if (
        not matrix.term.is_constant
        or matrix.rank != 2
        or flags.get("transBatchA")
        or flags.get("transBatchB")
    ):
        raise NotRowwise("does not multiply tokens by one constant matrix on the right")
    x = transposed(call, x) if flags.get("transA") else x
    weight = (matrix if flags.get("transB") else transposed(call, matrix)).constant
    out, depth = weight.shape
    if max(out, depth) > MAX_WIDTH:
        raise NotRowwise(f"has a matrix with a side over {MAX_WIDTH:,}")
    if x.term.op == "Opaque" and x.term.detail.operator == "Reshape" and x.term.args[0].width == depth:
        x = replace(x, term=x.term.args[0])  # The matrix shows that the reshape kept the last axis.
    return call.t.scaled(call.t.derived("MatMul", x, out, weight), flags.get("alpha", 1))


def _gemm(call: Call) -> Tensor:
    y, bias, beta = replace(_product(call), rank=2), call.optional(2), call.attributes.get("beta", 1)
    return call.t.apply("Add", y, call.t.scaled(bias, beta)) if bias and beta else y


def _fused_gemm(call: Call) -> Tensor:
    activation = call.attributes["activation"]
    if activation not in (b"Relu", b"Sigmoid", b"Tanh"):
        raise NotRowwise(f"applies {activation!r}, an activation that ffncc does not have")
    return call.t.apply(activation.decode(), _gemm(call))


def _gelu(call: Call) -> Tensor:
    return call.t.apply(
        {b"none": "gelu", b"tanh": "gelu_tanh"}[call.attributes.get("approximate", b"none")], call.x
    )


def _biased(function: str, call: Call) -> Tensor:
    return call.t.apply(function, call.t.affine(call.x, None, call.optional(1)))


def _swish(default_slope: float, call: Call) -> Tensor:
    argument = call.t.scaled(call.x, call.attributes.get("alpha", default_slope))
    return call.t.apply("Mul", call.x, call.t.apply("Sigmoid", argument))


def _bias_split_gelu(call: Call) -> Tensor:
    both = call.t.apply("Add", call.x, call.required(1))
    half = (both.term.width or 0) // 2
    up, gate = (columns(call, both, -1, cut) for cut in (slice(half), slice(half, None)))
    return call.t.apply("Mul", call.t.apply("gelu", gate), up)


def _normalized(call: Call, x: Tensor, kind: str, default_eps: float) -> Tensor:
    x.require_last_axis([call.attributes.get("axis", -1)])
    if x.term.is_constant:
        raise NotRowwise("works on a constant; fold the model's constants first")
    return Tensor(make_norm(call.t, x.term, kind, float(call.attributes.get("epsilon", default_eps))), x.rank)


def _norm(kind: str, call: Call) -> Tensor:
    return call.t.affine(_normalized(call, call.x, kind, _NORM_EPS), call.optional(1), call.optional(2))


def _skip_norm(kind: str, call: Call) -> list[Tensor]:
    """The outputs are the norm, two statistics, and the sum that was normalised."""
    norm_bias, sum_bias = (
        (call.optional(3), call.optional(4)) if kind == "layer" else (None, call.optional(3))
    )
    total = call.t.affine(call.t.apply("Add", call.x, call.required(1)), None, sum_bias)
    y = call.t.affine(_normalized(call, total, kind, _SKIP_NORM_EPS), call.required(2), norm_bias)
    statistic = call.opaque("gives a norm's statistics")
    return [y, statistic, statistic, total]


HANDLERS: dict[str, Handler] = {name: _elementwise for name in ELEMENTWISE if name.istitle()} | {
    "Clip": _clip,
    "GeGLU": lambda call: call.t.apply("Mul", _gelu(call), call.required(1)),
    "Gelu": _gelu,
    "Gemm": _gemm,
    "LayerNormalization": partial(_norm, "layer"),
    "MatMul": _product,
    "Max": partial(_variadic, "Max"),
    "Min": partial(_variadic, "Min"),
    "RMSNormalization": partial(_norm, "rms"),
    "ReduceMax": partial(_reduce, "Peak"),
    "ReduceMean": partial(_reduce, "Mean"),
    "ReduceSum": partial(_reduce, "Sum"),
    "SimplifiedLayerNormalization": partial(_norm, "rms"),  # ONNX Runtime's, though in the standard domain
    "Sum": partial(_variadic, "Add"),
    "SwiGLU": lambda call: call.t.apply("Mul", _swish(1, call), call.required(1)),
    "Swish": partial(_swish, 1),
    "com.microsoft.BiasAdd": partial(_variadic, "Add"),
    "com.microsoft.BiasGelu": partial(_biased, "gelu"),
    "com.microsoft.BiasSplitGelu": _bias_split_gelu,
    "com.microsoft.FastGelu": partial(_biased, "gelu_tanh"),
    "com.microsoft.FusedGemm": _fused_gemm,
    "com.microsoft.FusedMatMul": _product,
    "com.microsoft.Gelu": partial(_biased, "gelu"),
    "com.microsoft.GemmFastGelu": lambda call: call.t.apply(
        "gelu_tanh", call.t.affine(_product(call), None, call.optional(2))
    ),
    "com.microsoft.QuickGelu": partial(_swish, QUICK_GELU_SLOPE),
    "com.microsoft.SkipLayerNormalization": partial(_skip_norm, "layer"),
    "com.microsoft.SkipSimplifiedLayerNormalization": partial(_skip_norm, "rms"),
}
