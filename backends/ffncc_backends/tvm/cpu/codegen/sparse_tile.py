"""Emits the tile for one token whose inputs are mostly zeros, as a trained ReLU layer's are.

A zero term leaves a sum as it was, so skipping it, and its weights' cache lines, changes no bit.
"""

from ffncc_backends.tvm.cpu.codegen.tile import Tile, add_sums, branch_on_resume, prefetch, widened_weights
from ffncc_backends.tvm.cpu.codegen.tir import Expr, T, Variable, div, let, loop, minimum, mod, select, steps
from ffncc_backends.tvm.cpu.codegen.vectors import Vectors
from ffncc_backends.tvm.cpu.forms import MatMulForm

# Scattered lines come from memory at about a third of the rate of streamed ones.
_SPARSE_ENOUGH = 3
_TERMS_AHEAD = 12


def _input(v: Vectors, form: MatMulForm, tile: Tile, term: Expr) -> Expr:
    at = div(term, form.chunk) * tile.line_stride + mod(term, form.chunk) * 4
    return v.module.load("float32", tile.inputs, at)


def list_terms(v: Vectors, form: MatMulForm, tile: Tile, terms: Expr) -> Expr:
    """Writes the numbers of the terms that are not 0, and gives their count; -1 if they are too many."""
    count, total = Variable(0), let(tile.chunks * form.chunk)
    with loop(total) as term:
        v.module.set_word(terms, count.get(), term)
        count.add(select(T.EQ(_input(v, form, tile, term), T.float32(0)), 0, 1))
    v.module.set_word(terms, count.get(), total)
    return select(count.get() * _SPARSE_ENOUGH < total, count.get(), -1)


def multiply_listed(v: Vectors, form: MatMulForm, strips: int, tile: Tile, terms: Expr, count: Expr) -> None:
    module, term_bytes = v.module, v.lanes * form.stored.word_bytes
    sources = [let(tile.weights + tile.strip_bytes * strip) for strip in range(strips)]
    place, term = Variable(0), Variable(module.word(terms, 0))
    total = let(tile.chunks * form.chunk)
    with steps(0, total, form.group) as first:
        sums, stop = [Variable(v.constant(0)) for _ in sources], minimum(first + form.group, total)
        with T.While(term.get() < stop):
            later = module.word(terms, minimum(place.get() + _TERMS_AHEAD, count))
            x = v.splat(_input(v, form, tile, term.get()))
            for running, source in zip(sums, sources, strict=True):
                prefetch(source, later * term_bytes)
                weights = widened_weights(v, form.stored, source, term.get() * term_bytes, 0)
                running.set(v.fma(x, weights, running.get()))
            place.add(1)
            term.set(module.word(terms, place.get()))
        for keep in branch_on_resume(tile.resume + first):
            add_sums(v, tile, [[running.get() for running in sums]], keep)
