"""Emits a whole block's code: its tasks, the queue that orders them, and the entry point."""

from contextlib import AbstractContextManager

from ffncc.ir.record import Record, from_record, placeholder_weights
from ffncc.runtime.abi import WORD, BlockField
from ffncc.runtime.targets import Target
from ffncc_backends.tvm.cpu import program as p
from ffncc_backends.tvm.cpu.codegen import amx_tile
from ffncc_backends.tvm.cpu.codegen.context import TaskContext
from ffncc_backends.tvm.cpu.codegen.matmul import MatMulLoops
from ffncc_backends.tvm.cpu.codegen.routing import sort_by_expert
from ffncc_backends.tvm.cpu.codegen.threads import TaskQueue, Threads
from ffncc_backends.tvm.cpu.codegen.tir import (
    Expr,
    Module,
    T,
    Variable,
    call,
    ceil_div,
    equal,
    even_share,
    let,
    loop,
    minimum,
    select,
    steps,
    when,
)
from ffncc_backends.tvm.cpu.codegen.writes import run_row_stage
from ffncc_backends.tvm.cpu.forms import AMX_HALF
from ffncc_backends.tvm.cpu.lower import lower
from ffncc_backends.tvm.cpu.program import JobField, Knob, Program, RangeSetting, Section

_MOST_ROWS_IN_A_TASK = 16
_EVENED_TILES = 4  # So few tiles are made equally high: 8 tokens go as 4 + 4 and not 6 + 2.


def emit_record(target: Target, record: Record) -> Module:
    program = lower(from_record(record, placeholder_weights(record)), target)
    module = Module()
    threads = Threads(module, program.target)
    threads.define()
    for number, section in enumerate(program.sections):
        _define_section(module, program, section, threads, f"section{number}")
    _define_work(module, program, threads)
    _define_launch(module, program, threads)
    _define_run(module, program)
    return module


def _rows(context: TaskContext, tasks: p.RowTasks) -> tuple[Expr, Expr]:
    """Returns the number of rows in all, and in one task."""
    rows = context.count * tasks.route.width if tasks.route else context.count
    return rows, minimum(ceil_div(rows, context.setting(RangeSetting.THREADS)), _MOST_ROWS_IN_A_TASK)


def _claimed_tasks(queue: TaskQueue, context: TaskContext, tasks: p.Tasks) -> AbstractContextManager[Expr]:
    if isinstance(tasks, p.MatMulTasks):
        loops = MatMulLoops(context, tasks)
        # Which expert a task has is not known until the wait is over.
        return queue.tasks(loops.count, None if loops.route else loops.prefetcher)
    return queue.tasks(1 if isinstance(tasks, p.SortTask) else ceil_div(*_rows(context, tasks)))


def _run_task(context: TaskContext, tasks: p.Tasks, task: Expr) -> None:
    if isinstance(tasks, p.MatMulTasks):
        MatMulLoops(context, tasks).run(task)
    elif isinstance(tasks, p.SortTask):
        sort_by_expert(context, tasks.route)
    else:
        rows, each = _rows(context, tasks)
        with steps(task * each, minimum((task + 1) * each, rows), 1) as index:
            row = context.row(tasks.route, index)
            for stage in tasks.stages:
                with loop(1):  # A scope, which keeps TIR's nesting shallow.
                    run_row_stage(context, stage, row)


def _define_section(module: Module, program: Program, section: Section, threads: Threads, name: str) -> None:
    """Defines one queue of all phases' and chunks' tasks. A task waits only for those of earlier phases."""
    numbered = [
        [(f"{name}_{i}_{j}", tasks) for j, tasks in enumerate(each)] for i, each in enumerate(section.phases)
    ]
    for function, tasks in (pair for phase in numbered for pair in phase):
        with module.function(function, 5) as [job, own, first, count, task]:
            _run_task(TaskContext(module, program, section, job, own, first, count), tasks, task)
    with module.function(name, 2) as [job, own]:
        tokens = module.word(job, JobField.TOKENS)
        chunk = even_share(tokens, module.word(job, JobField.SETTINGS + RangeSetting.CHUNK_TOKENS), 1)
        queue = TaskQueue(threads, job)
        with steps(0, tokens, chunk) as first:
            context = TaskContext(module, program, section, job, own, first, minimum(chunk, tokens - first))
            for phase in numbered:
                queue.barrier()
                for function, tasks in phase:
                    with loop(1), _claimed_tasks(queue, context, tasks) as task:
                        call(function, job, own, first, context.count, task)


def _define_work(module: Module, program: Program, threads: Threads) -> None:
    amx = any(operand.form.amx for operand in program.operands)
    with module.function("ffncc_work", 1) as [job], threads.seat(job) as seat:
        own = let(job + program.shared_scratch + seat * program.thread_scratch)
        spare = let(own + (p.SUMS_BYTES + p.STAGING_BYTES))
        with threads.default_floating_point(spare):
            if amx:
                amx_tile.configure(module, spare, module.word(job, JobField.TOKENS))
            for number in range(len(program.sections)):
                with when(equal(module.word(job, JobField.SECTION), number)):
                    call(f"section{number}", job, own)
            if amx:
                amx_tile.release()


def _define_launch(module: Module, program: Program, threads: Threads) -> None:
    with module.function("launch", 4) as [job, section, tokens, most_threads]:
        block, words = module.word(job, JobField.BLOCK), p.settings_words(len(program.operands))
        which = sum(select(tokens > most, 1, 0) for most in p.TOKEN_RANGES[:-1])
        settings = let(job + JobField.SETTINGS * WORD)
        with loop(words) as word:
            module.set_word(settings, word, module.word(block, which * words + word + BlockField.SETTINGS))
        count = minimum(module.word(settings, RangeSetting.THREADS), most_threads)
        module.set_word(settings, RangeSetting.THREADS, count)
        for operand in program.operands:
            at = p.settings_words(operand.number) + Knob.TILE_ROWS
            rows = module.word(settings, at)
            with when(tokens < (AMX_HALF if operand.form.amx else rows * _EVENED_TILES)):
                module.set_word(settings, at, even_share(tokens, rows, 1))
        module.set_word(job, JobField.SECTION, section)
        module.set_word(job, JobField.TOKENS, tokens)
        threads.launch(job, count)


def _define_run(module: Module, program: Program) -> None:
    guarded = len(program.sections) > 1
    with module.function("ffncc_run", 5) as [block, ports, tokens, threads, job]:
        module.set_word(job, JobField.BLOCK, block)
        module.set_word(job, JobField.PORTS, ports)
        batch = p.GUARDED_TOKENS if guarded else tokens
        with steps(0, tokens, batch) as first:
            count = minimum(batch, tokens - first)
            module.set_word(job, JobField.FIRST, first)
            call("launch", job, 0, count, threads)
            if guarded:
                risky = Variable(0)
                with loop(count) as token:
                    module.set_word(job + program.list_offset, risky.get(), token)
                    risk = module.load("float32", job + program.risks_offset, token * 4)
                    risky.add(select(risk <= T.float32(1), 0, 1))
                with when(risky.get() > 0):
                    module.atomic("add", block, BlockField.REDONE, risky.get())
                    call("launch", job, 1, risky.get(), threads)
