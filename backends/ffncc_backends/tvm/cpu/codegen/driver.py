"""Emits the code that runs any whole model: it cuts a batch into groups of texts, and calls each step.

With many texts, each thread takes whole groups through the model, and never waits for another. With few, the
threads share each step.
"""

from ffncc.runtime.abi import CACHE_WORDS, WORD, BlockField, CacheField, ModelPort, ModelSetting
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
from ffncc_backends.tvm.cpu.model_program import DriverSetting, FlowField, GroupField, StepField
from ffncc_backends.tvm.cpu.program import JobField

# The driver's own words in its job.
_TEXTS, _LONGEST, _GROUPS, _ALL_THREADS = range(JobField.SETTINGS, JobField.SETTINGS + 4)
# Groups are even enough for a thread each if no text is longer than this part of a thread's tokens.
_EVEN_PARTS = 3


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
        _Job(module, job).launch(threads, texts, count)
    return module


class _Job:
    """Emits the parts of the driver, which share the words of one call."""

    def __init__(self, module: Module, job: Expr) -> None:
        self.module, self.job = module, job
        self.block = module.word(job, JobField.BLOCK)
        self.settings = let(self.block + BlockField.SETTINGS * WORD)
        ports = module.word(job, JobField.PORTS)
        self.ports = {port: module.word(ports, port) for port in ModelPort}

    def _setting(self, index: Expr) -> Expr:
        return self.module.word(self.settings, index)

    def _offset(self, text: Expr) -> Expr:
        return self.module.word(self.ports[ModelPort.OFFSETS], text)

    def launch(self, threads: Threads, texts: Expr, count: Expr) -> None:
        module, caches = self.module, self.ports[ModelPort.CACHES]
        longest = Variable(0)
        with loop(texts) as text:
            keys = Variable(self._offset(text + 1) - self._offset(text))
            with when(caches > 0):
                keys.add(module.word(caches, text * CACHE_WORDS + CacheField.LENGTH))
            longest.set(maximum(longest.get(), keys.get()))
        tokens = self._offset(texts)
        share = div(tokens, count)
        solo = T.And(share >= self._setting(DriverSetting.SOLO_TOKENS), share >= longest.get() * _EVEN_PARTS)
        seats = select(solo, count, 1)
        groups = seats * ceil_div(tokens, seats * self._setting(DriverSetting.GROUP_TOKENS))
        for field, value in {
            _TEXTS: texts,
            _LONGEST: longest.get(),
            _GROUPS: groups,
            _ALL_THREADS: count,
        }.items():
            module.set_word(self.job, field, value)
        threads.launch(self.job, seats)

    def take_groups(self, threads: Threads, seat: Expr) -> None:
        """A text belongs to the group whose even share of the tokens holds its middle."""
        module = self.module
        texts, groups = module.word(self.job, _TEXTS), module.word(self.job, _GROUPS)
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
        longest, row_bytes = self.module.word(self.job, _LONGEST), self._setting(DriverSetting.ROW_BYTES)
        rows = self._setting(DriverSetting.GROUP_TOKENS) + p.ROWS_MULTIPLE + longest
        own = let(self._setting(DriverSetting.HEADER_BYTES) + rows * row_bytes)
        key_bytes = self._setting(ModelSetting.TOKEN_SCRATCH) - row_bytes
        scratch = self._setting(DriverSetting.STEP_SCRATCH) + longest * key_bytes
        start, seats = self.job + p.JOB_BYTES, self.module.word(self.job, _ALL_THREADS)
        return let(start + seat * own), let(start + seats * own + seat * scratch)

    def run_group(self, seat: Expr, first: Expr, stop: Expr) -> None:
        module, ports = self.module, self.ports
        header, scratch = self._memory(seat)
        self._describe_group(header, first, stop)
        tokens = let(self._offset(stop) - self._offset(first))
        rows = let(ceil_div(tokens, p.ROWS_MULTIPLE) * p.ROWS_MULTIPLE)
        values = let(header + self._setting(DriverSetting.HEADER_BYTES))
        threads = select(module.word(self.job, JobField.THREADS) > 1, 1, module.word(self.job, _ALL_THREADS))
        flow = let(self.settings + self._setting(DriverSetting.FLOWS + ports[ModelPort.FLOW]) * WORD)
        answer = select(module.word(flow, FlowField.PER_TEXT) > 0, first, self._offset(first))
        answers = let(ports[ModelPort.ANSWERS] + answer * module.word(flow, FlowField.ANSWER_BYTES))
        cursor, step_ports = Variable(flow + len(FlowField) * WORD), let(header + len(GroupField) * WORD)
        with loop(module.word(flow, FlowField.STEPS)):
            step = {field: module.word(cursor.get(), field) for field in StepField}
            with loop(step[StepField.PORTS]) as port:
                offset = module.word(cursor.get(), len(StepField) + port)
                module.set_word(
                    step_ports, port, select(equal(offset, p.ANSWERS), answers, values + offset * rows)
                )
            count = select(step[StepField.PER_TEXT] > 0, stop - first, tokens)
            record = self._step_record(step, let(step_ports + step[StepField.PORTS] * WORD))
            code = module.word(self.block, BlockField.WORK) + step[StepField.RUN]
            module.call_address(code, record, step_ports, count, threads, scratch)
            with when((redone := module.word(record, BlockField.REDONE)) > 0):
                module.atomic("add", self.block, BlockField.REDONE, redone)
            cursor.add((len(StepField) + step[StepField.PORTS]) * WORD)

    def _describe_group(self, group: Expr, first: Expr, stop: Expr) -> None:
        ports, caches = self.ports, self.ports[ModelPort.CACHES]
        fields = {
            GroupField.IDS: ports[ModelPort.IDS],
            GroupField.TYPES: ports[ModelPort.TYPES],
            GroupField.OFFSETS: ports[ModelPort.OFFSETS] + first * WORD,
            GroupField.CACHES: caches + minimum(caches, 1) * first * (CACHE_WORDS * WORD),
            GroupField.TEXTS: stop - first,
            GroupField.LONGEST: self.module.word(self.job, _LONGEST),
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
