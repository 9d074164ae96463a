"""Emits the thread pool. It is part of every block's code, so Python and C hosts use the same one.

The caller offers a number of seats, one for each helper that it wants, and starts on the job itself. It waits
only for the threads that took a seat. So a forked child, a busy pool or a starved core costs speed, never the
answer.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ffncc.runtime.abi import LINE, WORD, BlockField, PoolField
from ffncc.runtime.targets import Target
from ffncc_backends.tvm.cpu.codegen.tir import (
    Expr,
    Module,
    T,
    Variable,
    equal,
    let,
    loop,
    select,
    steps,
    when,
)
from ffncc_backends.tvm.cpu.program import JobField

# A pause takes 15 to 70 ns. Idle threads spin for about a millisecond, which bridges the Python between
# two layers; a thread that waits for another spins for less, and then offers its core.
_IDLE_SPINS, _WAIT_SPINS = 1 << 14, 1 << 11

_SYSTEM_CALLS = {"x86_64": {"futex": 202, "sched_yield": 24}, "aarch64": {"futex": 98, "sched_yield": 124}}
_FUTEX_WAIT, _FUTEX_WAKE = 128, 129  # both private to the process
_EVERYONE = 2**31 - 1
_DEFAULT_MXCSR = 0x1F80

Meanwhile = Callable[[Expr], None]  # emits some work for one turn of a wait, given the turn's number


class Threads:
    """Emits the pool's functions, and the code that launches a job and waits for counters."""

    def __init__(self, module: Module, target: Target) -> None:
        self.module, self.target, self.x86 = module, target, target.machine == "x86_64"

    def _system_call(self, name: str, *arguments: Expr) -> None:
        values = (_SYSTEM_CALLS[self.target.machine][name], *arguments, *[0] * (4 - len(arguments)))
        if self.x86:
            registers = "={rax},{rax},{rdi},{rsi},{rdx},{r10},~{rcx},~{r11},~{memory}"
        else:
            registers = "={x0},{x8},{x0},{x1},{x2},{x3},~{memory}"
        self.module.assembly("int64", "syscall" if self.x86 else "svc #0", registers, *values)

    def _pause(self) -> None:
        self.module.assembly("void", "pause" if self.x86 else "isb", "~{memory}")

    def wait_for(self, base: Expr, index: int, count: Expr, meanwhile: Meanwhile | None = None) -> None:
        """Spins until a counter reaches `count`."""
        spins, seen, count = Variable(0), Variable(self.module.atomic_load(base, index)), let(count)
        with T.While(seen.get() < count):
            if meanwhile:
                meanwhile(spins.get())
            self._pause()
            seen.set(self.module.atomic_load(base, index))
            spins.add(1)
            with when(spins.get() > _WAIT_SPINS):
                self._system_call("sched_yield")

    @contextmanager
    def default_floating_point(self, spare: Expr) -> Iterator[None]:
        """Sets IEEE rounding and subnormals, and restores the caller's modes and flags afterwards."""
        module = self.module
        if self.x86:
            module.assembly("void", "stmxcsr ($0)", "r,~{memory}", spare)
            saved = [module.load("int32", spare)]

            def load(values: list[Expr]) -> None:
                module.store(values[0], spare)
                module.assembly("void", "ldmxcsr ($0)", "r,~{memory}", spare)
        else:
            saved = [module.assembly("int64", f"mrs $0, {name}", "=r") for name in ("fpcr", "fpsr")]

            def load(values: list[Expr]) -> None:
                for name, value in zip(("fpcr", "fpsr"), values, strict=False):
                    module.assembly("void", f"msr {name}, $0", "r,~{memory}", value)

        load([T.int32(_DEFAULT_MXCSR) if self.x86 else 0])
        yield
        load(saved)

    def launch(self, job: Expr, threads: Expr) -> None:
        """Runs the block's `ffncc_work(job)` on up to `threads` threads, this one among them, and waits."""
        module, block = self.module, self.module.word(job, JobField.BLOCK)
        module.set_word(job, JobField.THREADS, threads)
        for counter in (JobField.JOINED, JobField.CLAIMED, JobField.FINISHED):
            module.set_word(job, counter, 0)
        work = module.word(block, BlockField.WORK)
        borrowed = select(threads > 1, module.word(block, BlockField.BORROWED), 0)
        with when(equal(borrowed, 0)):
            self._launch_on_pool(module.word(block, BlockField.POOL), work, job, threads)
        with when(borrowed > 0):
            module.call_address(borrowed, work, job, 0, 0, threads)

    @contextmanager
    def seat(self, job: Expr) -> Iterator[Expr]:
        """Gives this thread its number in a job. A borrowed team may be larger than the job has seats for."""
        seat = self.module.atomic("add", job, JobField.JOINED, 1)
        with when(seat < self.module.word(job, JobField.THREADS)):
            yield seat

    def _launch_on_pool(self, pool: Expr, work: Expr, job: Expr, threads: Expr) -> None:
        module = self.module
        seats = Variable(0)
        with when(threads > 1), when(module.compare_and_swap(pool, PoolField.BUSY, 0, 1)):
            seats.set(threads - 1)
            module.set_word(pool, PoolField.WORK, work)
            module.set_word(pool, PoolField.JOB, job)
            module.atomic("xchg", pool, PoolField.SEATS, seats.get())
            self._wake(pool, seats.get())
        module.call_address(work, job)
        with when(seats.get() > 0):
            self.wait_for(pool, PoolField.LEFT, seats.get() - module.atomic("xchg", pool, PoolField.SEATS, 0))
            module.set_word(pool, PoolField.LEFT, 0)
            module.atomic("xchg", pool, PoolField.BUSY, 0)

    def _wake(self, pool: Expr, count: Expr) -> None:
        self.module.atomic("add", pool, PoolField.GENERATION, 1)
        with when(self.module.atomic_load(pool, PoolField.SLEEPERS) > 0):
            self._system_call("futex", pool + PoolField.GENERATION * WORD, _FUTEX_WAKE, count)

    def define(self) -> None:
        module = self.module
        with module.function("ffncc_wake", 1) as [pool]:
            self._wake(pool, _EVERYONE)
        with module.function("ffncc_serve", 1) as [pool]:
            idle, stop = Variable(0), Variable(0)
            with T.While(stop.get() < 1):
                # Read before the rest: whatever changes after this also changes it, and ends the sleep.
                generation = module.atomic_load(pool, PoolField.GENERATION)
                seats = module.atomic_load(pool, PoolField.SEATS)
                stop.set(module.atomic_load(pool, PoolField.STOP))
                self._pause()
                idle.add(1)
                with when(seats > 0), when(module.compare_and_swap(pool, PoolField.SEATS, seats, seats - 1)):
                    module.call_address(module.word(pool, PoolField.WORK), module.word(pool, PoolField.JOB))
                    module.atomic("add", pool, PoolField.LEFT, 1)
                    idle.set(0)
                with when(T.And(idle.get() > _IDLE_SPINS, equal(seats + stop.get(), 0))):
                    module.atomic("add", pool, PoolField.SLEEPERS, 1)
                    self._system_call("futex", pool + PoolField.GENERATION * WORD, _FUTEX_WAIT, generation)
                    module.atomic("add", pool, PoolField.SLEEPERS, -1)
                    idle.set(0)
        with module.function("ffncc_evict", 2) as [start, size]:
            flush = "clflushopt" if self.target.has("clflushopt") else "clflush"
            with steps(start, start + size, LINE) as line:
                module.assembly("void", f"{flush} ($0)" if self.x86 else "dc civac, $0", "r,~{memory}", line)
            module.assembly("void", "mfence" if self.x86 else "dsb ish", "~{memory}")


class TaskQueue:
    """Emits one thread's walk through a job's tasks. They are numbered in one row, and claimed in turn."""

    def __init__(self, threads: Threads, job: Expr) -> None:
        self.threads, self.module, self.job = threads, threads.module, job
        self.ticket = Variable(self.module.atomic("add", job, JobField.CLAIMED, 1))
        self.start, self.earlier = Variable(0), Variable(0)

    def barrier(self) -> None:
        """Makes the tasks that follow wait for all those before."""
        self.earlier.set(self.start.get())

    @contextmanager
    def tasks(self, count: Expr, prepare: Callable[[Expr], Meanwhile] | None = None) -> Iterator[Expr]:
        """Adds `count` tasks, and gives the number of each one that this thread claims.

        `prepare` gives what to do for a task while the thread waits to start it.
        """
        with loop(1):
            stop = let(self.start.get() + count)
            with T.While(self.ticket.get() < stop):
                task = let(self.ticket.get() - self.start.get())
                with when(self.module.atomic_load(self.job, JobField.FINISHED) < self.earlier.get()):
                    meanwhile = prepare(task) if prepare else None
                    self.threads.wait_for(self.job, JobField.FINISHED, self.earlier.get(), meanwhile)
                yield task
                self.module.atomic("add", self.job, JobField.FINISHED, 1)
                self.ticket.set(self.module.atomic("add", self.job, JobField.CLAIMED, 1))
            self.start.set(stop)
