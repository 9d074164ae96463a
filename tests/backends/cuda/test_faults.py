"""The emulator is only worth something if a broken kernel fails on it."""

import re

import numpy as np
import pytest

import ffncc
from ffncc import ir
from ffncc_backends.tvm.cuda.codegen import copies, generate, main_loop, mma
from tests.backends.cuda import stand_ins
from tests.backends.cuda.graphs import BFLOAT16, error_of, force, kernel_for, lowered
from tests.blocks import make_graph, make_inputs, run, worst_error

# Its last kernel has every barrier there is: the pipeline's, and those around both tickets.
GRAPH, TOKENS, LAST = make_graph("sandwich", 70, 601), 11, 2
BARRIER, BARRIERS = r"(?m)^ +tvm_builtin_cuda_cta_sync\(\);", 8


@pytest.fixture
def faulty(emulator, monkeypatch):
    """Unlike `emulated`, it may end with bank conflicts and written guard zones."""
    stand_ins.connect(monkeypatch, emulator)
    return emulator.gpu()


def planted(gpu, pattern=None, replacement="", occurrence=None, place=LAST):
    """The kernel, with one or all matches of `pattern` replaced in the source of one step."""

    def source(spec):
        text = generate(spec)
        if pattern is None or not spec.name.startswith(f"ffncc_{place}_"):
            return text
        found = list(re.finditer(pattern, text))
        assert found, "the fault was not planted"
        assert pattern != BARRIER or len(found) == BARRIERS
        for match in reversed(found if occurrence is None else [found[occurrence]]):
            text = text[: match.start()] + match.expand(replacement) + text[match.end() :]
        return text

    kernel = kernel_for(lowered(GRAPH), gpu, source)
    force(kernel, TOKENS, tile=1, splits=2)
    return kernel


def test_the_intact_kernel_gives_the_same_bits_in_either_order_of_blocks_and_warps(emulator, emulated):
    kernel, inputs = planted(emulated), make_inputs(GRAPH, TOKENS)
    assert error_of(kernel, GRAPH, TOKENS) < 5e-6
    forwards = run(kernel, *inputs)
    emulator.controls.set_backwards(1)
    np.testing.assert_array_equal(run(kernel, *inputs), forwards)


@pytest.mark.parametrize("occurrence", range(BARRIERS))
def test_every_barrier_is_missed(faulty, occurrence):
    with pytest.raises(ffncc.Error, match=r"race|before any write"):
        error_of(planted(faulty, BARRIER, "", occurrence), GRAPH, TOKENS)


@pytest.mark.parametrize(
    ("pattern", "replacement", "place", "message"),
    [
        pytest.param(r"wait_group 2;", "wait_group 3;", LAST, "before its copy was awaited", id="short wait"),
        pytest.param(r"wait_group 0;", "wait_group 1;", LAST, "before its copy was awaited", id="no drain"),
        pytest.param(
            r"min\((\(tokens - \w+\)), 8\)",
            r"min(\1 + 1, 8)",
            1,
            "out of bounds|before any write",
            id="token mask",
        ),
        pytest.param(r"\(2404 - ", "(2408 - ", LAST, "before any write", id="depth mask"),
        pytest.param(r"< 70\)", "< 71)", LAST, "out of bounds|written twice", id="column mask"),
        pytest.param(r"\(70 - ", "(71 - ", LAST, "out of bounds", id="row mask"),
        pytest.param(r"\(to_clear \+", "(0 +", 0, "counter was not cleared", id="counters"),
    ],
)
def test_a_planted_fault_is_named(faulty, pattern, replacement, place, message):
    with pytest.raises(ffncc.Error, match=message):
        error_of(planted(faulty, pattern, replacement, place=place), GRAPH, TOKENS)


def test_without_its_swizzle_the_kernel_is_right_but_has_bank_conflicts(emulator, faulty, monkeypatch):
    for module in (copies, main_loop):
        monkeypatch.setattr(module, "swizzle", lambda row, chunk, line_bytes: chunk * 16)
    before = emulator.controls.count_bank_conflicts()
    assert error_of(planted(faulty), GRAPH, TOKENS) < 5e-6
    assert emulator.controls.count_bank_conflicts() > before


def test_without_its_corrections_the_kernel_has_only_the_accuracy_of_tf32(emulated, monkeypatch):
    monkeypatch.setattr(mma, "_TF32_BITS", 0xFFFFFFFF)
    assert error_of(planted(emulated), GRAPH, TOKENS) > 1e-4


def test_sums_that_stay_in_the_tensor_core_drift_past_the_tolerance(emulated):
    """bfloat16 products are exact, so all of this error comes from how the emulated sums are cut."""
    w, x = np.random.default_rng(0).uniform(1, 2, (2, 8, 14336)).astype(ir.BFLOAT16).astype(np.float32)
    graph = ir.Graph(ir.MatMul(ir.Input("x", 14336), ir.Weight("w", w)))
    kernel = kernel_for(lowered(graph, BFLOAT16), emulated)
    force(kernel, 8, tile=1)
    assert 1e-5 < worst_error(kernel(x)[0], x.astype(np.float64) @ w.T) < 1e-3
