"""Emits the step that makes one row of each text's rows."""

import math

from ffncc.runtime.targets import Target
from ffncc_backends.tvm.cpu.codegen.texts import TextRows, Texts
from ffncc_backends.tvm.cpu.codegen.tir import (
    Expr,
    Module,
    T,
    Variable,
    equal,
    intrinsic,
    let,
    loop,
    select,
    steps,
)
from ffncc_backends.tvm.cpu.codegen.vectors import Vectors
from ffncc_backends.tvm.cpu.model_program import GroupField, PoolCode


def emit_pool(target: Target, code: PoolCode) -> Module:
    module = Module()
    v, stride = Vectors(module, target), 4 * code.width
    with module.function("ffncc_run", 5) as [_, ports, _, _, totals]:
        texts = Texts(module, ports)
        with texts.each() as text:
            rows = let(module.word(ports, 0) + text.first * stride)
            start, stop = _pooled_tokens(code, texts, text)
            if code.kind in ("first", "last"):
                source = let(
                    rows + select(start < stop, start if code.kind == "first" else stop - 1, 0) * stride
                )
                kept = select(start < stop, 1, code.kind == "first" or code.padding_id is not None)
                factor = v.splat(T.Cast("float32", kept))
            else:
                source, factor = totals, _combine(v, code, rows, start, stop, totals)
            to = let(module.word(ports, 1) + text.number * stride)
            with steps(0, code.width, v.lanes) as column:
                v.store_row(let(module.load(v.floats, source, column * 4) * factor), to, column, code.width)
    return module


def _pooled_tokens(code: PoolCode, texts: Texts, text: TextRows) -> tuple[Expr, Expr]:
    start = texts.fields[GroupField.PROMPT_TOKENS] if code.skips_prompt else T.int64(0)
    if code.padding_id is None:
        return start, text.count
    stop = Variable(0)
    with loop(text.count) as token:
        is_padding = equal(texts.token(GroupField.IDS, text.first + token), code.padding_id)
        stop.set(select(is_padding, stop.get(), token + 1))
    return start, stop.get()


def _combine(v: Vectors, code: PoolCode, rows: Expr, start: Expr, stop: Expr, totals: Expr) -> Expr:
    """Writes the rows' weighted sum or their maximum to `totals`, and gives the factor that finishes it."""
    module, weights = v.module, Variable(T.float32(0))
    with steps(0, code.width, v.lanes) as column:
        module.store(v.constant(-math.inf if code.kind == "max" else 0), totals, column * 4)
    with steps(start, stop, 1) as token:
        row = let(rows + token * (4 * code.width))
        weight = let(T.Cast("float32", token + 1)) if code.kind == "weighted" else T.float32(1)
        weights.add(weight)
        with steps(0, code.width, v.lanes) as column:
            x, total = (module.load(v.floats, each, column * 4) for each in (row, totals))
            module.store(
                v.maximum(total, x) if code.kind == "max" else v.fma(x, v.splat(weight), total),
                totals,
                column * 4,
            )
    if code.kind == "max":
        return v.constant(1)
    divisor = let(T.Max(weights.get(), T.float32(1)))
    return v.splat(
        let(T.float32(1) / (intrinsic("float32", "sqrt", divisor) if code.kind == "root" else divisor))
    )
