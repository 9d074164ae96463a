"""bfloat16 and float16 tensors with weights of their dtype: one product, and no worse than PyTorch."""

import numpy as np
import pytest
import torch

import ffncc
from ffncc import ir
from ffncc.bench.peers.torch_module import block_module
from ffncc.compiler.check import Reference
from ffncc.compiler.narrow import narrow_probes
from ffncc.ir.reference import evaluate
from ffncc.runtime.probes import relative_errors
from ffncc_backends.tvm.cuda.plan import plans_for
from tests.backends.cuda import stand_ins
from tests.backends.cuda.graphs import force, lowered
from tests.backends.cuda.test_graphs import between_attention_calls
from tests.blocks import Parts, make_graph, worst_error


def model(form, dtype, d_model=64, d_ff=96):
    """All of its weights are of that dtype, as a 16-bit model's are."""

    def narrowed(weight):
        return ir.Weight(weight.name, weight.values.astype(dtype))

    return make_graph(form, d_model, d_ff).mapped(lambda _, node: node.rebuilt(lambda same: same, narrowed))


def errors(y, graph, x):
    return relative_errors(y.double().numpy(), evaluate(graph, x.double().numpy()), graph.ports)


@pytest.mark.parametrize(("form", "dtype"), [("bert", "bfloat16"), ("llama", "float16")])
def test_tensors_are_read_as_they_lie_and_come_out_no_worse_than_pytorchs(
    emulator, installed, monkeypatch, form, dtype
):
    seen, graph = stand_ins.adopt_cpu_tensors(monkeypatch, emulator, installed), model(form, dtype)
    f = ffncc.compile(graph, target="cuda")
    assert f.report.schedule[f"{dtype} arithmetic"] == f"{dtype} products, float32 sums"
    assert any(note.startswith(f"{dtype} tensors take one product") for note in f.report.notes)
    x = torch.randn(24, 64, generator=torch.Generator().manual_seed(0)).to(getattr(torch, dtype))
    theirs = errors(block_module(graph, x.dtype)(x).detach(), graph, x)
    for tile in (None, 3):
        if tile:
            force(f.kernel.narrow[dtype], 24, tile, splits=2)
        seen.clear()
        y = f(x)
        assert y.dtype == x.dtype and seen[0] is x and any(tensor is y for tensor in seen)
        ours = errors(y, graph, x)
        assert ours.max() <= theirs.max() and np.median(ours) <= np.median(theirs)
        assert not torch.equal(y, f(x.float()).to(x.dtype))  # The hidden values were rounded.
    assert errors(f(x.float()), graph, x).max() < 1e-5


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("form", ["bare", "linear", "bert", "gpt2", "llama", "sandwich"])
def test_the_model_of_pytorchs_rounding_is_close_to_pytorch_and_no_looser(form, dtype):
    graph = model(form, dtype, 256, 512)
    probes = narrow_probes(Reference(graph), dtype)
    x = torch.from_numpy(probes.inputs[0]).to(getattr(torch, dtype))
    real = errors(block_module(graph, x.dtype)(x).detach(), graph, x)
    assert 0.6 < np.median(probes.torch_errors) / np.median(real) < 1.05


def test_a_program_that_is_worse_than_pytorch_is_dropped_and_the_report_says_so(
    emulator, installed, monkeypatch
):
    from ffncc_backends.tvm.cuda.kernel import CudaProgram

    def slightly_off(program, *inputs, call=CudaProgram.__call__):
        return [y * (1 if program.plan.dtype == "float32" else 1.004) for y in call(program, *inputs)]

    monkeypatch.setattr(CudaProgram, "__call__", slightly_off)
    stand_ins.adopt_cpu_tensors(monkeypatch, emulator, installed)
    f, x = ffncc.compile(model("bert", "bfloat16"), target="cuda"), torch.ones(1, 64).bfloat16()
    assert any("bfloat16 tensors take the slower float32 path" in note for note in f.report.notes)
    assert torch.equal(f(x), f(x.float()).bfloat16())


def test_tuning_searches_both_programs(installed):
    f = ffncc.compile(model("bert", "bfloat16"), target="cuda", tune=0.01, tokens=2)
    assert [entry.get("dtype") for entry in f.report.tuning] == [None, "bfloat16"]
    assert f.kernel.tuning_key != f.kernel.narrow["bfloat16"].tuning_key


def operands(graph):
    return {
        plan.dtype: [step.operand.dtype for step in plan.matmuls.values()]
        for plan in plans_for(lowered(graph))
    }


def test_only_matrices_of_the_dtype_are_narrowed_and_never_on_the_way_to_a_router():
    assert list(operands(make_graph("bert"))) == ["float32"]
    assert operands(make_graph("mixtral", dtype=np.float16))["float16"] == ["float32", "float16", "float16"]
    up, down = Parts(0, np.float16).dense("up", 8, 8), Parts().dense("down", 8, 8)
    mixed = ir.block.Block(8, ir.block.FeedForward(up, down, "relu")).graph()
    assert operands(mixed)["float16"] == ["float16", "float32"]


@pytest.mark.parametrize("make", [between_attention_calls, lambda p: make_graph("gpt_oss", dtype=p.dtype)])
def test_several_outputs_and_experts_hold_the_contract(build, make):
    graph = make(Parts(0, ir.BFLOAT16))
    program, probes = build(graph).narrow["bfloat16"], narrow_probes(Reference(graph), "bfloat16")
    assert probes.measure(program, graph.ports, 1e-5)[1]
    assert worst_error(np.hstack(program(*probes.inputs))[:8], probes.exact[:8]) > 1e-4
