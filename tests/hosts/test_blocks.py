import numpy as np

from ffncc.compiler.check import Reference
from ffncc.hosts.blocks import compile_planned
from ffncc.hosts.subgraph import Subgraph
from ffncc.ir import Format, Graph, Input, MatMul, Precision, Weight
from ffncc.passes import pipeline
from ffncc.passes.driver import run_passes
from ffncc.passes.quantize import Rounding
from ffncc.support.options import Options


def test_a_logit_near_zero_does_not_fail_a_right_kernel():
    rng = np.random.default_rng(0)
    w, x = rng.standard_normal((1, 64), np.float32), rng.standard_normal((40, 64), np.float32)
    x[7] -= 0.9999 * (x[7] @ w[0]) / (w[0] @ w[0]) * w[0]
    graph = Graph(MatMul(Input("x", 64), Weight("w", w)))
    steps = run_passes(
        graph, pipeline(roundings=[Rounding(("w",), Precision(Format("int8"), Format("int8")))])
    )
    built = compile_planned(Subgraph(graph, Options(backend="numpy")), steps, Reference(graph, x))
    np.testing.assert_allclose(built(x), x @ w.T, atol=0.5)
