"""Emits the code that runs any whole model: it cuts a batch into groups of texts, and calls each step.

With many texts, each thread takes whole groups through the model, and never waits for another. With few long
ones, each takes its own rows through a whole block. With few tokens, the threads share each matmul.
"""

from enum import IntEnum
from typing import NamedTuple

from ffncc.runtime.abi import CACHE_WORDS, WORD, BlockField, CacheField, ModelPort
from ffncc.runtime.targets import Target
from ffncc_backends.tvm.cpu import model_program as p
from ffncc_backends.tvm.cpu.codegen.threads import TaskQueue, Threads
from ffncc_backends.tvm.cpu.codegen.tir import (
    Expr,
    Module,
    T,
    Variable,
    call,
    ceil_div,
    div,
    equal,
    let,
    loop,
    maximum,
    minimum,
    mod,
    select,
    when,
)
from ffncc_backends.tvm.cpu.model_program import DriverSetting, FlowField, GroupField, PortField, StepField
from ffncc_backends.tvm.cpu.program import JobField

# Groups are even enough for a thread each if no text is longer than this part of a thread's tokens.
_EVEN_PARTS = 3
_GROUPS, _ROWS = 0, 1  # what a job shares out
_ROWS_JOB = p.JOB_BYTES // 2  # where the job that shares a block's rows lies, within the call's


class _StepRun(NamedTuple):
    """One call of a step, on the texts from `first` up to `stop`, and on one of `parts` of their rows."""

    step: Expr  # the address of its words
    first: Expr
    stop: Expr
    seat: Expr  # whose values it reads and writes
    thread: Expr  # whose scratch it takes
    threads: Expr
    part: Expr
    parts: Expr


class _PlanField(IntEnum):
    """Indexes the driver's own words in its job."""

    TEXTS = JobField.SETTINGS
    LONGEST = TEXTS + 1  # the most keys of any text, with its cache
    ROUNDS = TEXTS + 2  # groups for each seat
    SEATS = TEXTS + 3  # threads that take groups
    THREADS = TEXTS + 4
    SEAT_BYTES = TEXTS + 5  # of a group's values
    STEP_BYTES = TEXTS + 6  # of one thread's header and scratch for a step


def emit_driver(target: Target) -> Module:
    module = Module()
    threads = Threads(module, target)
    threads.define()
    with module.function("step", 1 + len(_StepRun._fields)) as [job, *arguments]:
        _Job(module, job).run_step(_StepRun(*arguments))
    with module.function("group", 4) as [job, seat, first, stop]:
        _Job(module, job).run_group(threads, seat, first, stop)
    with module.function("ffncc_work", 1) as [job], threads.seat(job) as seat:
        with when(equal(module.word(job, JobField.SECTION), _GROUPS)):
            _Job(module, job).take_groups(threads, seat)
        with when(equal(module.word(job, JobField.SECTION), _ROWS)):
            run = _StepRun(*(module.word(job, JobField.SETTINGS + at) for at in range(len(_StepRun._fields))))
            with TaskQueue(threads, job).tasks(run.parts) as part:
                call("step", job - _ROWS_JOB, *run._replace(part=part, thread=seat))
    with module.function("ffncc_run", 5) as [block, ports, texts, count, job]:
        module.set_word(job, JobField.BLOCK, block)
        module.set_word(job, JobField.PORTS, ports)
        module.set_word(job, JobField.SECTION, _GROUPS)
        plan = _Call(module, block, ports).plan(texts, count)
        for field, value in plan.items():
            module.set_word(job, field, value)
        threads.launch(job, plan[_PlanField.SEATS])
    with module.function("ffncc_scratch", 5) as [block, ports, texts, count, size]:
        plan = _Call(module, block, ports).plan(texts, count)
        values = plan[_PlanField.SEATS] * plan[_PlanField.SEAT_BYTES]
        module.store(values + count * plan[_PlanField.STEP_BYTES], size)
    return module


def _room_for(rows: Expr) -> Expr:
    return let(ceil_div(rows, p.ROWS_MULTIPLE) * p.ROWS_MULTIPLE)


class _Call:
    """Reads the arguments of one call, and works out its groups and its memory."""

    def __init__(self, module: Module, block: Expr, ports: Expr) -> None:
        self.module, self.block = module, block
        self.settings = let(block + BlockField.SETTINGS * WORD)
        self.ports = {port: module.word(ports, port) for port in ModelPort}

    def _setting(self, index: Expr) -> Expr:
        return self.module.word(self.settings, index)

    def _offset(self, text: Expr) -> Expr:
        return self.module.word(self.ports[ModelPort.OFFSETS], text)

    def plan(self, texts: Expr, threads: Expr) -> dict[_PlanField, Expr]:
        caches, most_new, longest = self.ports[ModelPort.CACHES], Variable(0), Variable(0)
        with loop(texts) as text:
            keys = Variable(self._offset(text + 1) - self._offset(text))
            most_new.set(maximum(most_new.get(), keys.get()))
            with when(caches > 0):
                keys.add(self.module.word(caches, text * CACHE_WORDS + CacheField.LENGTH))
            longest.set(maximum(longest.get(), keys.get()))
        tokens, group_tokens = self._offset(texts), self._setting(DriverSetting.GROUP_TOKENS)
        share = div(tokens, threads)
        solo = T.And(share >= self._setting(DriverSetting.SOLO_TOKENS), share >= longest.get() * _EVEN_PARTS)
        seats = select(solo, threads, 1)
        rounds = ceil_div(tokens, seats * group_tokens)
        # A group's first and last text each reach past its share by at most half of their tokens.
        rows = minimum(tokens, group_tokens + most_new.get())
        values = _room_for(rows) * self._setting(DriverSetting.TOKEN_BYTES)
        values += _room_for(minimum(texts, rows)) * self._setting(DriverSetting.TEXT_BYTES)
        key_bytes = longest.get() * self._setting(DriverSetting.KEY_SCRATCH)
        header = self._setting(DriverSetting.HEADER_BYTES)
        return {
            _PlanField.TEXTS: texts,
            _PlanField.LONGEST: longest.get(),
            _PlanField.ROUNDS: select(seats > 1, 2 * rounds - 1, rounds),
            _PlanField.SEATS: seats,
            _PlanField.THREADS: threads,
            _PlanField.SEAT_BYTES: values,
            _PlanField.STEP_BYTES: header + self._setting(DriverSetting.STEP_SCRATCH) + key_bytes,
        }


class _Job(_Call):
    """Emits the work of a thread that has joined a planned call."""

    def __init__(self, module: Module, job: Expr) -> None:
        super().__init__(module, module.word(job, JobField.BLOCK), module.word(job, JobField.PORTS))
        self.job, self.planned = job, {field: module.word(job, field) for field in _PlanField}

    def take_groups(self, threads: Threads, seat: Expr) -> None:
        """A text belongs to the group whose share of the tokens holds its middle.

        With several seats, each round's groups are smaller than the last one's, so that all end together.
        """
        texts, seats, rounds = (
            self.planned[each] for each in (_PlanField.TEXTS, _PlanField.SEATS, _PlanField.ROUNDS)
        )
        tokens, text, groups = self._offset(texts), Variable(0), let(seats * rounds)

        def shares_before(group: Expr) -> Expr:
            done, rest = div(group, seats), mod(group, seats)
            shrinking = seats * div(done * (2 * rounds + 1 - done), 2) + rest * (rounds - done)
            return select(seats > 1, shrinking, group)

        def first_text(group: Expr) -> Expr:
            boundary, searching = div(2 * shares_before(group) * tokens, shares_before(groups)), Variable(1)
            with T.While(T.And(searching.get() > 0, text.get() < texts)):
                searching.set(
                    select(self._offset(text.get()) + self._offset(text.get() + 1) < boundary, 1, 0)
                )
                text.add(searching.get())
            return let(text.get())

        with (
            threads.default_floating_point(self._header(seat)),
            TaskQueue(threads, self.job).tasks(groups) as group,
        ):
            first, stop = first_text(group), first_text(group + 1)
            with when(first < stop):
                call("group", self.job, seat, first, stop)

    def _values(self, seat: Expr) -> Expr:
        return let(self.job + p.JOB_BYTES + seat * self.planned[_PlanField.SEAT_BYTES])

    def _header(self, thread: Expr) -> Expr:
        """A thread's header, which its scratch follows. Threads that share a step use all as one."""
        return let(
            self._values(self.planned[_PlanField.SEATS]) + thread * self.planned[_PlanField.STEP_BYTES]
        )

    def _flow(self) -> Expr:
        return let(self.settings + self._setting(DriverSetting.FLOWS + self.ports[ModelPort.FLOW]) * WORD)

    def _rows(self, per_text: Expr, first: Expr, stop: Expr) -> Expr:
        return select(per_text > 0, stop - first, self._offset(stop) - self._offset(first))

    def run_group(self, threads: Threads, seat: Expr, first: Expr, stop: Expr) -> None:
        module, flow = self.module, self._flow()
        count = select(self.planned[_PlanField.SEATS] > 1, 1, self.planned[_PlanField.THREADS])
        cursor = Variable(flow + len(FlowField) * WORD)
        with loop(module.word(flow, FlowField.STEPS)):
            step = {field: module.word(cursor.get(), field) for field in StepField}
            rows = self._rows(step[StepField.PER_TEXT], first, stop) * step[StepField.ROWWISE]
            by_rows = let(T.And(count > 1, rows >= count * self._setting(DriverSetting.SOLO_TOKENS)))
            run = _StepRun(cursor.get(), first, stop, seat, seat, count, 0, 1)
            with when(T.Not(by_rows)):
                call("step", self.job, *run)
            with when(by_rows):
                job = let(self.job + _ROWS_JOB)
                module.set_word(job, JobField.BLOCK, self.block)
                module.set_word(job, JobField.SECTION, _ROWS)
                for at, value in enumerate(run._replace(threads=1, parts=count)):
                    module.set_word(job, JobField.SETTINGS + at, value)
                threads.launch(job, count)
            cursor.add((len(StepField) + step[StepField.PORTS] * len(PortField)) * WORD)

    def run_step(self, run: _StepRun) -> None:
        module, header, first, stop = self.module, self._header(run.thread), run.first, run.stop
        step = {field: module.word(run.step, field) for field in StepField}
        rows = self._rows(step[StepField.PER_TEXT], first, stop)
        start, end = (div(rows * (run.part + side), run.parts) for side in (0, 1))
        values, tokens = self._values(run.seat), _room_for(self._offset(stop) - self._offset(first))
        text_values = let(values + tokens * self._setting(DriverSetting.TOKEN_BYTES))
        ports = let(header + len(GroupField) * WORD)
        self._describe_group(header, first, stop)
        with loop(step[StepField.PORTS]) as port:
            at = len(StepField) + port * len(PortField)
            offset, per_text, row_bytes = (module.word(run.step, at + field) for field in PortField)
            value = select(
                per_text > 0, text_values + offset * _room_for(stop - first), values + offset * tokens
            )
            answers = self.ports[ModelPort.ANSWERS] + self._rows(per_text, 0, first) * row_bytes
            module.set_word(ports, port, select(equal(offset, p.ANSWERS), answers, value) + start * row_bytes)
        record = self._step_record(step, let(ports + step[StepField.PORTS] * WORD))
        code = module.word(self.block, BlockField.WORK) + step[StepField.RUN]
        scratch = header + self._setting(DriverSetting.HEADER_BYTES)
        module.call_address(code, record, ports, end - start, run.threads, scratch)
        with when((redone := module.word(record, BlockField.REDONE)) > 0):
            module.atomic("add", self.block, BlockField.REDONE, redone)

    def _describe_group(self, group: Expr, first: Expr, stop: Expr) -> None:
        ports, caches = self.ports, self.ports[ModelPort.CACHES]
        fields = {
            GroupField.IDS: ports[ModelPort.IDS],
            GroupField.TYPES: ports[ModelPort.TYPES],
            GroupField.OFFSETS: ports[ModelPort.OFFSETS] + first * WORD,
            GroupField.CACHES: caches + minimum(caches, 1) * first * (CACHE_WORDS * WORD),
            GroupField.TEXTS: stop - first,
            GroupField.LONGEST: self.planned[_PlanField.LONGEST],
            GroupField.PROMPT_TOKENS: ports[ModelPort.PROMPT_TOKENS],
            GroupField.BEST: ports[ModelPort.BEST],
        }
        for field, value in fields.items():
            self.module.set_word(group, field, value)

    def _step_record(self, step: dict[StepField, Expr], record: Expr) -> Expr:
        """Makes the block record that a step's code takes: the model's own, moved to that step's parts."""
        module = self.module
        moves = {
            BlockField.WORK: step[StepField.WORK],
            BlockField.WEIGHTS: step[StepField.WEIGHTS],
            BlockField.COLD_WEIGHTS: step[StepField.COLD_WEIGHTS],
            BlockField.POOL: 0,
            BlockField.BORROWED: 0,
        }
        for field, move in moves.items():
            module.set_word(record, field, module.word(self.block, field) + move)
        module.set_word(record, BlockField.REDONE, 0)
        with loop(step[StepField.SETTING_COUNT]) as word:
            module.set_word(
                record, BlockField.SETTINGS + word, self._setting(step[StepField.SETTINGS] + word)
            )
        return record
