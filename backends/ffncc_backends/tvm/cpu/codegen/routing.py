"""Emits code that chooses each token's experts, and groups the tokens by expert."""

import math

from ffncc.ir import Route
from ffncc.ir.activations import LOG2_E, activate
from ffncc.ir.routing import NORMALIZE_EPS
from ffncc.runtime.abi import LINE, WORD
from ffncc.support.integers import round_up
from ffncc_backends.tvm.cpu.codegen.context import TaskContext
from ffncc_backends.tvm.cpu.codegen.tir import (
    Expr,
    T,
    Variable,
    even_share,
    i64,
    let,
    loop,
    minimum,
    select,
    steps,
    when,
)
from ffncc_backends.tvm.cpu.program import Knob, RowBuffer

# A merit that is NaN counts as this: below any real one, and above one that is already taken.
_WORST_MERIT = -1e30


class _Floats:
    """A float32 array in a thread's own scratch."""

    def __init__(self, context: TaskContext, address: Expr) -> None:
        self.module, self.address = context.module, let(address)

    def __getitem__(self, index: Expr) -> Expr:
        return self.module.load("float32", self.address, index * 4)

    def __setitem__(self, index: Expr, value: Expr) -> None:
        self.module.store(value, self.address, index * 4)

    def take_best(self, start: Expr, count: int) -> tuple[Expr, Expr]:
        """Returns the first largest value in a range and its index, and replaces it with −∞."""
        best, where = Variable(T.float32(-math.inf)), Variable(start)
        with steps(start, start + count, 1) as index:
            value = self[index]
            where.set(select(value > best.get(), index, where.get()))
            best.set(T.Max(value, best.get()))
        self[where.get()] = T.float32(-math.inf)
        return let(best.get()), let(where.get())


def choose_experts(context: TaskContext, route: Route, token: Expr) -> None:
    module, rule, tables = context.module, route.rule, context.section.tables[route]
    size = round_up(4 * route.experts, LINE)
    scores, merits, copy, group_merits = (_Floats(context, context.spare + i * size) for i in range(4))
    _score(context, route, token, scores)
    bias = _Floats(context, context.vector_address(route.bias)) if route.bias else None
    with loop(route.experts) as expert:
        merit = scores[expert] + bias[expert] if bias else scores[expert]
        merits[expert] = copy[expert] = let(T.Max(merit, T.float32(_WORST_MERIT)))

    if rule.groups > 1:
        _drop_losing_groups(route, merits, copy, group_merits)
    shares = _Floats(context, context.job + tables.shares + token * (4 * rule.top_k))
    total = Variable(T.float32(0))
    with loop(rule.top_k) as choice:
        _, expert = merits.take_best(i64(0), route.experts)
        module.set_word(context.job + tables.experts, token * rule.top_k + choice, expert)
        shares[choice] = scores[expert]
        total.add(scores[expert])
    divisor = total.get() + T.float32(NORMALIZE_EPS) if rule.normalize else T.float32(1)
    with loop(rule.top_k) as choice:
        shares[choice] = shares[choice] / divisor * T.float32(rule.scale)


def _drop_losing_groups(route: Route, merits: _Floats, copy: _Floats, group_merits: _Floats) -> None:
    rule, members = route.rule, route.experts // route.rule.groups
    with loop(rule.groups) as group:
        total = Variable(T.float32(0))
        with loop(rule.group_top):
            total.add(copy.take_best(let(group * members), members)[0])
        group_merits[group] = total.get()
    with loop(rule.top_groups):
        group_merits.take_best(i64(0), rule.groups)
    with loop(rule.groups) as group, when(group_merits[group] > T.float32(-math.inf)), loop(members) as i:
        merits[group * members + i] = T.float32(-math.inf)


def _score(context: TaskContext, route: Route, token: Expr, scores: _Floats) -> None:
    v, experts = context.vectors, route.experts
    buffer = context.section.buffers[route.logits]
    assert isinstance(buffer, RowBuffer)
    logits = _Floats(context, context.row_address(buffer, token))
    softmax = route.rule.score == "softmax"
    largest = Variable(logits[0])
    if softmax:
        with loop(experts) as expert:
            largest.set(T.Max(logits[expert], largest.get()))
    with steps(0, experts, v.lanes) as column:
        z = v.load_row(logits.address, column, experts, experts % v.lanes != 0)
        if softmax:
            scores[column] = v.exp2(v.at_most(z - v.splat(largest.get()), 0) * v.constant(LOG2_E))
        else:
            scores[column] = activate(v, z, "sigmoid")
    if softmax:
        total = Variable(T.float32(0))
        with loop(experts) as expert:
            total.add(scores[expert])
        with loop(experts) as expert:
            scores[expert] = scores[expert] / total.get()


def expert_block_rows(context: TaskContext, route: Route) -> Expr:
    """Returns the most rows of one expert that one task takes."""
    lead = context.section.first_operand(route)
    return even_share(context.count, context.knob(lead, Knob.BLOCK_ROWS), 1) if lead else context.count


def sort_by_expert(context: TaskContext, route: Route) -> None:
    """Emits a counting sort by expert, and cuts each expert's slots into blocks of rows."""
    module, tables = context.module, context.section.tables[route]
    chosen, slots, blocks = (
        let(context.job + table) for table in (tables.experts, tables.slots, tables.blocks)
    )
    cursors, pairs, most = (
        let(context.spare),
        let(context.count * route.width),
        expert_block_rows(context, route),
    )

    def advance(pair: Expr) -> Expr:
        expert = module.word(chosen, pair)
        cursor = module.word(cursors, expert)
        module.set_word(cursors, expert, cursor + 1)
        return cursor

    with loop(route.experts) as expert:
        module.set_word(cursors, expert, 0)
    with loop(pairs) as pair:
        advance(pair)
    first, block = Variable(0), Variable(0)
    with loop(route.experts) as expert:
        rows = module.word(cursors, expert)
        module.set_word(cursors, expert, first.get())
        with steps(0, rows, most) as row:
            for field, value in enumerate((expert, first.get() + row, minimum(most, rows - row))):
                module.set_word(blocks + WORD, block.get() * 3 + field, value)
            block.add(1)
        first.add(rows)
    module.set_word(blocks, 0, block.get())
    with loop(pairs) as pair:
        module.set_word(slots, pair, advance(pair))
