import numpy as np
import pytest

from ffncc import InputError
from ffncc.ir import Activation, Bias, Fused, Graph, MatMul, Multiply, Norm, Residual, Weight
from ffncc.ir.reference import evaluate
from ffncc.passes import SIMPLIFY, pipeline
from ffncc.passes.driver import Pass, run_passes
from ffncc.passes.fuse import anchor, fuse_epilogue, fuse_prologue
from tests.blocks import FORMS, make_graph, make_inputs, worst_error
from tests.passes.helpers import X, after, brief, weight

FUSION = (fuse_epilogue, fuse_prologue, anchor)


def test_bias_activation_residual_and_norm_join_the_matmul_before_them():
    graph = make_graph("transformer")
    lines = brief(graph).split("; ")
    assert lines[2:4] == ["%3 = activation(%2, relu)", "%4 = matmul(%3, down)"]
    assert brief(after(graph, *FUSION)) == f"{{{'; '.join(lines[:3])}}}; {{{'; '.join(lines[3:])}}}"


def test_a_gate_its_up_projection_and_their_norm_become_one_group():
    assert brief(after(make_graph("llama"), *FUSION)) == (
        "{%1 = norm(x, kind=rms, eps=1e-05, norm); %2 = matmul(%1, gate); %3 = activation(%2, silu); "
        "%4 = matmul(%1, up); %5 = multiply(%3, %4)}; {%6 = matmul(%5, down); y = residual(%6, x)}"
    )


def test_a_bias_stays_out_when_the_product_has_another_reader():
    product = MatMul(X, weight("w", 4, 4))
    output = Residual(Bias(product, weight("b", 4)), product)
    assert brief(after(output, *FUSION)) == "{%1 = matmul(x, w)}; %2 = bias(%1, b); y = residual(%2, %1)"


def test_a_norm_stays_out_when_the_residual_reads_it_too():
    normed = Norm(X, "rms", 0)
    assert brief(after(Residual(MatMul(normed, weight("w", 4, 4)), normed), *FUSION)) == (
        "%1 = norm(x, kind=rms, eps=0); {%2 = matmul(%1, w); y = residual(%2, %1)}"
    )


def test_a_norm_stays_out_when_a_router_reads_it_too():
    assert brief(after(make_graph("mixtral"), *FUSION)).startswith(
        "%1 = norm(x, kind=rms, eps=1e-05, norm); {"
    )


@pytest.mark.parametrize(
    "up",
    [
        MatMul(X, Weight("up", np.ones((4, 4), np.float16))),
        MatMul(Activation(X, "relu"), weight("up", 4, 4)),
        Norm(MatMul(X, weight("up", 4, 4)), "rms", 0),
    ],
    ids=["another storage", "another input", "a norm on the way"],
)
def test_a_gate_and_an_up_that_cannot_share_a_loop_stay_in_two_groups(up):
    graph = after(Multiply(MatMul(X, weight("gate", 4, 4)), up), *FUSION)
    assert [len(node.matmuls) for node in graph.nodes if isinstance(node, Fused)] == [1, 1]


@pytest.mark.parametrize("form", FORMS)
def test_the_passes_keep_the_meaning_anchor_every_matmul_and_then_find_nothing_more(form):
    graph = make_graph(form)
    lowered = run_passes(graph, SIMPLIFY + pipeline())[-1].graph
    inputs = make_inputs(graph, 9)
    assert worst_error(evaluate(lowered, *inputs), evaluate(graph, *inputs)) < 3e-7
    assert not any(isinstance(node, MatMul) for node in lowered.nodes)
    assert not any(step.changes for step in run_passes(lowered, SIMPLIFY + pipeline()))


def test_the_driver_refuses_any_rule_that_would_absorb_a_value_with_another_reader():
    def skip_relu(node):
        match node:
            case Bias(Activation(x), b):
                return Bias(x, b), "skipped"

    relu = Activation(X, "relu")
    biased = Bias(relu, weight("b", 4))
    assert brief(after(biased, skip_relu)) == "y = bias(x, b)"
    assert brief(after(Residual(biased, relu), skip_relu)) == brief(Graph(Residual(biased, relu)))


def test_an_error_in_a_pass_names_it_and_those_before_it():
    broken = Pass("broken", lambda node: (Bias(node, weight("b", 99)), ""))
    with pytest.raises(InputError) as caught:
        run_passes(make_graph("bare"), [Pass("anchor", anchor), broken])
    assert caught.value.__notes__ == ["in pass broken, after: anchor"]
