"""Emits the code that runs any whole model: it cuts a batch into groups of texts, and calls each step.

With many texts, each thread takes whole groups through the model, and never waits for another. With few, the
threads share each step.
"""

from enum import IntEnum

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
    select,
    when,
)
from ffncc_backends.tvm.cpu.model_program import DriverSetting, FlowField, GroupField, PortField, StepField
from ffncc_backends.tvm.cpu.program import JobField

# Groups are even enough for a thread each if no text is longer than this part of a thread's tokens.
_EVEN_PARTS = 3


class _PlanField(IntEnum):
    """Indexes the driver's own words in its job."""

    TEXTS = JobField.SETTINGS
    LONGEST = TEXTS + 1  # the most keys of any text, with its cache
    GROUPS = TEXTS + 2
    SEATS = TEXTS + 3  # threads that take groups
    THREADS = TEXTS + 4
    SEAT_BYTES = TEXTS + 5  # of a header and a group's values
    STEP_BYTES = TEXTS + 6  # of one thread's scratch for a step


def emit_driver(target: Target) -> Module:
    module = Module()
    threads = Threads(module, target)
    threads.define()
    with module.function("group", 4) as [job, seat, first, stop]:
        _Job(module, job).run_group(seat, first, stop)
    with module.function("ffncc_work", 1) as [job], threads.seat(job) as seat:
        _Job(module, job).take_groups(threads, seat)
    with module.function("ffncc_run", 5) as [block, ports, texts, count, job]:
        module.set_word(job, JobField.BLOCK, block)
        module.set_word(job, JobField.PORTS, ports)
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
        # A group's first and last text each reach past its share by at most half of their tokens.
        rows = minimum(tokens, group_tokens + most_new.get())
        values = _room_for(rows) * self._setting(DriverSetting.TOKEN_BYTES)
        values += _room_for(minimum(texts, rows)) * self._setting(DriverSetting.TEXT_BYTES)
        key_bytes = longest.get() * self._setting(DriverSetting.KEY_SCRATCH)
        return {
            _PlanField.TEXTS: texts,
            _PlanField.LONGEST: longest.get(),
            _PlanField.GROUPS: seats * ceil_div(tokens, seats * group_tokens),
            _PlanField.SEATS: seats,
            _PlanField.THREADS: threads,
            _PlanField.SEAT_BYTES: self._setting(DriverSetting.HEADER_BYTES) + values,
            _PlanField.STEP_BYTES: self._setting(DriverSetting.STEP_SCRATCH) + key_bytes,
        }


class _Job(_Call):
    """Emits the work of a thread that has joined a planned call."""

    def __init__(self, module: Module, job: Expr) -> None:
        super().__init__(module, module.word(job, JobField.BLOCK), module.word(job, JobField.PORTS))
        self.job, self.planned = job, {field: module.word(job, field) for field in _PlanField}

    def take_groups(self, threads: Threads, seat: Expr) -> None:
        """A text belongs to the group whose even share of the tokens holds its middle."""
        texts, groups = self.planned[_PlanField.TEXTS], self.planned[_PlanField.GROUPS]
        tokens, text = self._offset(texts), Variable(0)

        def first_text(group: Expr) -> Expr:
            boundary, searching = div(2 * group * tokens, groups), Variable(1)
            with T.While(T.And(searching.get() > 0, text.get() < texts)):
                searching.set(
                    select(self._offset(text.get()) + self._offset(text.get() + 1) < boundary, 1, 0)
                )
                text.add(searching.get())
            return let(text.get())

        with (
            threads.default_floating_point(self._memory(seat)[0]),
            TaskQueue(threads, self.job).tasks(groups) as group,
        ):
            first, stop = first_text(group), first_text(group + 1)
            with when(first < stop):
                call("group", self.job, seat, first, stop)

    def _memory(self, seat: Expr) -> tuple[Expr, Expr]:
        """The addresses of a seat's header, which its values follow, and of its steps' scratch.

        The second kind lie together after all of the first, so threads that share a step can use them as one.
        """
        start, own = self.job + p.JOB_BYTES, self.planned[_PlanField.SEAT_BYTES]
        scratch = start + self.planned[_PlanField.SEATS] * own
        return let(start + seat * own), let(scratch + seat * self.planned[_PlanField.STEP_BYTES])

    def run_group(self, seat: Expr, first: Expr, stop: Expr) -> None:
        module, ports = self.module, self.ports
        header, scratch = self._memory(seat)
        self._describe_group(header, first, stop)
        tokens = let(self._offset(stop) - self._offset(first))
        rows, text_rows = _room_for(tokens), _room_for(stop - first)
        values = let(header + self._setting(DriverSetting.HEADER_BYTES))
        text_values = let(values + rows * self._setting(DriverSetting.TOKEN_BYTES))
        threads = select(self.planned[_PlanField.SEATS] > 1, 1, self.planned[_PlanField.THREADS])
        flow = let(self.settings + self._setting(DriverSetting.FLOWS + ports[ModelPort.FLOW]) * WORD)
        answer = select(module.word(flow, FlowField.PER_TEXT) > 0, first, self._offset(first))
        answers = let(ports[ModelPort.ANSWERS] + answer * module.word(flow, FlowField.ANSWER_BYTES))
        cursor, step_ports = Variable(flow + len(FlowField) * WORD), let(header + len(GroupField) * WORD)
        with loop(module.word(flow, FlowField.STEPS)):
            step = {field: module.word(cursor.get(), field) for field in StepField}
            with loop(step[StepField.PORTS]) as port:
                at = len(StepField) + port * len(PortField)
                offset, per_text = (module.word(cursor.get(), at + field) for field in PortField)
                value = select(per_text > 0, text_values + offset * text_rows, values + offset * rows)
                module.set_word(step_ports, port, select(equal(offset, p.ANSWERS), answers, value))
            count = select(step[StepField.PER_TEXT] > 0, stop - first, tokens)
            record = self._step_record(step, let(step_ports + step[StepField.PORTS] * WORD))
            code = module.word(self.block, BlockField.WORK) + step[StepField.RUN]
            module.call_address(code, record, step_ports, count, threads, scratch)
            with when((redone := module.word(record, BlockField.REDONE)) > 0):
                module.atomic("add", self.block, BlockField.REDONE, redone)
            cursor.add((len(StepField) + step[StepField.PORTS] * len(PortField)) * WORD)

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
