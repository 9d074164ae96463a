"""Every traced operator against the library that it comes from, on the values where operators go wrong.

Each library's operators share one graph, which is built once for each backend.
"""

import itertools

import numpy as np
import onnxruntime
import pytest
import scipy.special
import torch
from torch.nn import functional as F

import ffncc
from ffncc.frontends.tracing.function import read_function
from tests.frontends.onnx.models import make_model, save

INF, NAN = np.inf, np.nan
BACKENDS = ["numpy", "onnx", "tvm"]
WIDTH = 4
ROUNDING = 6e-6  # A tail such as ndtr(−11) multiplies the rounding of its argument by 100.
FLUSHED = 1e-36  # An activation may give 0 for a result at the end of float32's normal range.

SIZES = [0, 1e-45, 1e-40, 1e-30, 1e-8, 1e-3, 0.1, 0.3, 0.5, 1, 1.5, 2, 2.5, 3, 4, 10, 41, 89, 1000, 8192]
SIZES += [2**23 + 1, 1e10, 1e30, 3e38, INF]
EDGES = [*SIZES, *(-float(size) for size in SIZES), NAN]
POWERS = [*2.0 ** np.arange(-149, 128), *10.0 ** np.arange(-10, 11), *np.arange(60) ** 2, *np.arange(60) ** 3]
STEPS = [*np.arange(-30, 30) / 2, *np.arange(-30, 30) * 0.1, *np.arange(-30, 30) * 7]
PAIRS = [
    *itertools.product(EDGES, EDGES),
    *((x, 3) for x in POWERS + STEPS),
    *itertools.product([2, 3, 5, 10, -3], range(11)),
    *((a * k, b * k) for a, b in [(3, 4), (5, 12), (20, 21)] for k in [1, 7, 1001, 2.0**100, 2.0**-100]),
]
# Whole rows too: masked, partly masked, equal, and with infinities of both signs.
ROWS = [[-INF] * 4, [-INF, 0, -INF, 0], [INF] * 4, [INF, -INF, 1, 2], [0] * 4, [3] * 4, [1, NAN, 2, 3]]
X, Y = np.float32(PAIRS + [(1, 1)] * (-len(PAIRS) % WIDTH)).T.reshape(2, -1, WIDTH)
X, Y = (np.concatenate([rows, np.float32(ROWS)]) for rows in (X, Y))


def of_x(library, names):
    return {name: lambda x, y, name=name: getattr(library, name)(x) for name in names.split()}


def of_both(library, names):
    return {name: getattr(library, name) for name in names.split()}


def along_rows(library, names):
    return {
        name: lambda x, y, name=name: getattr(library, name)(x, axis=-1, keepdims=True)
        for name in names.split()
    }


def operators(lib):
    """What NumPy and PyTorch spell alike: the operators whose results are exact, and the others."""
    exact = {
        **of_x(
            lib, "abs negative positive reciprocal square sign floor ceil trunc round isnan isinf isfinite"
        ),
        **of_x(lib, "logical_not"),
        **of_both(lib, "add subtract multiply divide floor_divide remainder fmod heaviside maximum minimum"),
        **of_both(lib, "less less_equal greater greater_equal not_equal logical_and logical_or logical_xor"),
        **along_rows(lib, "amax amin any all"),
        "x == y": lambda x, y: x == y,
        "x % 0.1": lambda x, y: x % 0.1,
        "x % -7": lambda x, y: x % -7,
        "10 % x": lambda x, y: 10 % x,
        "x // 0.1": lambda x, y: x // 0.1,
        "1 // x": lambda x, y: 1 // x,
        "x / 7": lambda x, y: x / 7,
        "x / 0.1": lambda x, y: x / 0.1,
        "41 / x": lambda x, y: 41 / x,
        "x > 0.1": lambda x, y: x > 0.1,
        "clip": lambda x, y: lib.clip(x, -1, 2),
        "clip with crossed limits": lambda x, y: lib.clip(x, 2, -1),
        "where": lambda x, y: lib.where(x < 1, x, y),
        "where with a number past float32": lambda x, y: lib.where(x < 1, x * 1e300, y) > 0,
        "where hides a logarithm": lambda x, y: lib.where(x > 0, lib.log(x), 0.0) > 1,
        "where hides NaN from relu": lambda x, y: lib.where(x > 0, x, 0.0),
        "where hides NaN from relu2": lambda x, y: lib.where(x > 0, x, 0.0) ** 2,
        "relu capped at the largest float": lambda x, y: lib.clip(x, 0, float(np.finfo(np.float32).max)),
    }
    rounded = {
        **of_x(lib, "sqrt exp expm1 exp2 log log1p log2 log10 sin cos tan atan sinh cosh tanh asinh atanh"),
        **of_both(lib, "pow hypot logaddexp"),
        **along_rows(lib, "sum mean"),
        **{f"x ** {n}": lambda x, y, n=n: x**n for n in (0, 0.5, 2, 3, 4, 5, -0.5, -1, -2)},
        "10 ** x": lambda x, y: 10**x,
        "where hides NaN from tanh": lambda x, y: lib.where(lib.isnan(x), 5.0, lib.tanh(x)),
        "where hides infinity from tanh": lambda x, y: lib.where(lib.isinf(x), 5.0, lib.tanh(x)),
    }
    return exact, rounded


NUMPY_EXACT, NUMPY_ROUNDED = operators(np)
NUMPY_EXACT |= {f"round to {n}": lambda x, y, n=n: np.round(x, n) for n in (1, -1)}
NUMPY_ROUNDED |= of_x(np, "cbrt") | of_x(scipy.special, "erf erfc expit log_expit logit ndtr")

TORCH_EXACT, TORCH_ROUNDED = operators(torch)
TORCH_EXACT |= {
    **of_x(F, "relu relu6 hardtanh hardshrink softshrink"),
    "div floor": lambda x, y: torch.div(x, y, rounding_mode="floor"),
    "div trunc": lambda x, y: torch.div(x, y, rounding_mode="trunc"),
    "threshold": lambda x, y: F.threshold(x, 0.5, 7.0),
    "masked_fill": lambda x, y: x.masked_fill(y > 0, -INF),
    "lerp to the end": lambda x, y: torch.lerp(x, y, 1.0),
    "addcdiv": lambda x, y: torch.addcdiv(torch.zeros_like(x), x, y, value=3),
}
TORCH_ROUNDED |= {
    **of_x(torch, "rsqrt erf erfc logit sigmoid"),
    **of_x(F, "leaky_relu silu mish gelu softplus softsign logsigmoid elu celu selu hardswish hardsigmoid"),
    **along_rows(torch, "logsumexp"),
    "softmax": lambda x, y: x.softmax(-1),
    "log_softmax": lambda x, y: x.log_softmax(-1),
    **{f"norm {p}": lambda x, y, p=p: x.norm(p, -1, True) for p in (1, 2, 3, INF)},
    "normalize": lambda x, y: F.normalize(x, dim=-1),
}


def calls(operators, arguments):
    """ONNX expressions that ONNX Runtime judges."""
    return {f"{operator}({arguments})": None for operator in operators.split()}


ONNX_EXACT = {
    **calls("Abs Neg Sign Floor Ceil Round Reciprocal Relu Shrink ThresholdedRelu", "x"),
    **calls("Add Sub Mul Div Max Min", "x, z"),
    "ThresholdedRelu(x, alpha=0.0)": None,
    "Clip(x, -1.0, 2.0)": None,
    "Where(Less(x, 1.0), x, z)": None,
    "Where(Greater(x, 0.0), x, 0.0)": None,
    "Where(IsNaN(x), 0.0, Relu(x))": None,
}
ONNX_ROUNDED = {
    **calls("Sqrt Log Sin Cos Tan Atan Sinh Cosh Asinh Atanh Softsign", "x"),
    "Pow(x, z)": None,
    **{f"Pow(x, {n})": None for n in (2.0, 3.0, -0.5, -1.0, -2.0)},
    # ONNX Runtime only approximates these, or has no rule for their NaN. PyTorch is the judge.
    "Exp(x)": torch.exp,
    "Erf(x)": torch.erf,
    "Tanh(x)": torch.tanh,
    "Sigmoid(x)": torch.sigmoid,
    "Softplus(x)": F.softplus,
    "LeakyRelu(x)": F.leaky_relu,
    "Elu(x)": F.elu,
    "Celu(x)": F.celu,
    "Selu(x)": F.selu,
    "HardSwish(x)": F.hardswish,
    "Softmax(x)": lambda x: x.softmax(-1),
    "LogSoftmax(x)": lambda x: x.log_softmax(-1),
    "ReduceLogSumExp(x, [-1])": lambda x: x.logsumexp(-1, True),
    "ReduceMax(x, [-1])": lambda x: x.amax(-1, True),
    "ReduceMin(x, [-1])": lambda x: x.amin(-1, True),
}
# Libraries do not agree on the sign of a zero that a choice between two zeros, or a sum of them, gives.
SIGNED_ZEROS = {"floor", "ceil", "trunc", "round", "sign", "floor_divide", "remainder", "fmod", "where"}
SIGNED_ZEROS |= {"negative", "abs", "sqrt", "cbrt", "expm1", "log1p", "sin", "tan", "atan", "sinh", "asinh"}


def numpy_answers(function, dtype):
    with np.errstate(all="ignore"):
        return function(X.astype(dtype), Y.astype(dtype)).astype(np.float32)


def torch_answers(function, dtype):
    return function(*(torch.from_numpy(rows.astype(dtype)) for rows in (X, Y))).float().numpy()


def onnx_model(expressions):
    names = [f"y{place}" for place in range(len(expressions))]
    lines = (f"{name} = {expression}" for name, expression in zip(names, expressions, strict=True))
    return make_model(*lines, f"y = Concat({', '.join(names)}, axis=-1)", shape=("tokens", WIDTH))


def onnx_answers(expression):
    session = onnxruntime.InferenceSession(onnx_model([expression]).SerializeToString())
    return session.run(None, {port.name: X if port.name == "x" else Y for port in session.get_inputs()})[0]


def traced(*tables):
    """One graph, without `trace`'s check: that needs a token for which no output is NaN."""
    functions = [function for table in tables for function in table.values()]
    return read_function(lambda x, y: [each(x, y) for each in functions], {"x": WIDTH, "y": WIDTH}).graph()


def faults(name, got, narrow, wide=None):
    """Where `got` is wrong. `narrow` was computed in float32; a rounded operator has `wide` from float64."""
    right = np.isclose(got, narrow, 0, 0, equal_nan=True)
    if wide is not None:
        for expected in (narrow, wide):
            right |= np.isclose(got, expected, ROUNDING, FLUSHED, equal_nan=True)
        # A whole number must be exact, or a floor or a comparison makes a large error of it.
        is_whole = (narrow == wide) & (wide == np.round(wide)) & (wide != 0) & (np.abs(wide) < 2**16)
        right &= ~is_whole | (got == wide)
    if name in SIGNED_ZEROS:
        right &= (narrow != 0) | (got != 0) | (np.signbit(got) == np.signbit(narrow))
    x, y = (rows[:, : got.shape[1]] for rows in (X, Y))
    wrong = zip(*(values[~right] for values in (x, y, got, narrow)), strict=True)
    return list({a: f"{name}({a:.9g}, {b:.9g}) = {c:.9g}, not {d:.9g}" for a, b, c, d in wrong}.values())[:5]


@pytest.mark.parametrize("backend", BACKENDS)
def test_numpy_operators_give_what_numpy_gives(backend):
    results = iter(ffncc.compile(traced(NUMPY_EXACT, NUMPY_ROUNDED), backend=backend)(X, y=Y))
    found = []
    for name, function in (NUMPY_EXACT | NUMPY_ROUNDED).items():
        wide = numpy_answers(function, np.float64) if name in NUMPY_ROUNDED else None
        found += faults(name, next(results), numpy_answers(function, np.float32), wide)
    assert not found, "\n".join(found)


@pytest.mark.parametrize("backend", BACKENDS)
def test_torch_operators_give_what_torch_gives(backend):
    results = iter(ffncc.compile(traced(TORCH_EXACT, TORCH_ROUNDED), backend=backend)(X, y=Y))
    found = []
    for name, function in (TORCH_EXACT | TORCH_ROUNDED).items():
        narrow = torch_answers(function, np.float32)
        wide = torch_answers(function, np.float64) if name in TORCH_ROUNDED else None
        if "%" in name or name in ("remainder", "fmod"):
            # PyTorch's vector code gives up with NaN once the quotient overflows. NumPy has the answer.
            narrow = np.where(np.isnan(narrow), numpy_answers(NUMPY_EXACT[name], np.float32), narrow)
            narrow = np.where(narrow == 0, np.copysign(0, X), narrow) if name == "remainder" else narrow
        if name == "gelu":  # PyTorch's 1 + erf(x) cancels in the tail, even in float64.
            wide = numpy_answers(lambda x, y: x * scipy.special.ndtr(x), np.float64)
        if name in ("silu", "mish", "gelu"):
            wide[X == -INF] = 0  # The limit, where PyTorch multiplies −inf by 0.
        found += faults(name, next(results), narrow, wide)
    assert not found, "\n".join(found)


@pytest.mark.parametrize("backend", BACKENDS)
def test_onnx_operators_give_what_onnx_runtime_gives(backend, tmp_path):
    matmul = "MatMul(Slice(x, [0], [2], [-1]), widen)"  # A file without one holds no block.
    graph = ffncc.load(save(onnx_model([*ONNX_EXACT, *ONNX_ROUNDED, matmul]), tmp_path))
    results, found = ffncc.compile(graph, backend=backend)(X, residual=Y), []
    for name, judge in (ONNX_EXACT | ONNX_ROUNDED).items():
        narrow, wide = (
            torch_answers(lambda x, y, judge=judge: judge(x), dtype) if judge else onnx_answers(name)
            for dtype in (np.float32, np.float64)
        )
        got, results = np.hsplit(results, [narrow.shape[1]])
        found += faults(name, got, narrow, wide if name in ONNX_ROUNDED else None)
    assert not found, "\n".join(found)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_floor_after_an_exact_result_loses_nothing(backend):
    def steps(x):
        size = x.abs()
        return size.log2().floor(), size.log10().ceil(), x % 0.1, x // 0.1, size.sqrt().floor()

    x = torch.tensor([[8192.0, 32768, 1000, 1e10], [0.5, 10, 2.0**-20, 49]])
    torch.testing.assert_close(
        ffncc.compile(ffncc.trace(steps, x=4), backend=backend)(x), steps(x), rtol=0, atol=0
    )


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_norm_without_eps_takes_tokens_of_any_size(backend):
    def norms(x):
        return F.rms_norm(x, [4], eps=0), F.layer_norm(x, [4], eps=0)

    x = torch.tensor([1.0, -2, 3, 5]) * torch.tensor([[1e-30], [1], [1e30]])
    expected = tuple(y.float() for y in norms(x.double()))
    torch.testing.assert_close(ffncc.compile(ffncc.trace(norms, x=4), backend=backend)(x), expected)
