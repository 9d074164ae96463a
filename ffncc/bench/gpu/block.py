"""Checks one block on a GPU in every schedule, tunes it, and races it against PyTorch."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np
import torch
from torch import Tensor

import ffncc
from ffncc.backend import NarrowKernel, Tunable
from ffncc.bench.gpu import shape, shipped, timing
from ffncc.bench.peers.torch_module import block_module
from ffncc.bench.race import Contender, WarmContender, race_cell
from ffncc.bench.results import Verdict
from ffncc.compiler.check import Reference
from ffncc.compiler.narrow import narrow_probes
from ffncc.emit.reading import EmittedFolder
from ffncc.ir import Array, Route
from ffncc.runtime.compiled import Compiled
from ffncc.support.errors import AccuracyError
from ffncc.support.units import format_seconds
from ffncc.tuning import tune

CHECKED_COUNTS = (3, 131)  # Both leave part of a tile empty.
# All run in this process, on one CUDA context. A runner takes the block and `--compile-mode`.
CONTENDERS = (
    Contender("ffncc", f"{__name__}:GpuBlock.ours", "subject"),
    Contender("eager", f"{__name__}:GpuBlock.eager"),
    Contender("torch.compile", f"{__name__}:GpuBlock.inductor"),
)
_DISTINCT_TOKENS = 61  # A prime, so that rows which a tile mixes up are different.

Layer = Callable[..., Tensor]
Run = Callable[..., Sequence[Array]]


class GpuBlock:
    """A compiled block with its reference. Tensors and PyTorch's weights have its matmuls' `dtype`."""

    def __init__(self, folder: Path) -> None:
        self.compiled: Compiled
        if (folder / shape.FILE).exists():
            self.graph = shape.SuiteBlock.read(folder).graph()
            self.compiled = ffncc.compile(self.graph, target="cuda", backend=shipped.NAME)
        else:
            emitted = EmittedFolder(folder)
            self.compiled, self.graph = emitted.compile(), emitted.exact
        kernel, report = self.compiled.kernel, self.compiled.report
        assert isinstance(kernel, NarrowKernel) and isinstance(kernel, Tunable)
        self.name, self.tolerance = self.graph.name, report.tolerance
        self.programs: dict[str, Tunable] = {**kernel.narrow, "float32": kernel}
        self.is_refused = kernel.narrow.keys() - kernel.adopted
        rounded = ["bfloat16"] * ("bfloat16" in report.precisions.values())
        self.dtype = [*kernel.narrow, *rounded, "float32"][0]

        rng = np.random.default_rng(0)
        # PyTorch holds these exactly, so every contender has the reference's very inputs.
        rows = (rng.standard_normal((_DISTINCT_TOKENS, width)) for width in self.graph.ports.inputs.values())
        self.reference = Reference(self.graph, *(each.astype(self.dtype).astype(np.float32) for each in rows))
        self._probes = {dtype: narrow_probes(self.reference, dtype) for dtype in kernel.narrow}

    def tensors(self, tokens: int) -> list[Tensor]:
        rows = self.reference.inputs(np.arange(tokens) % _DISTINCT_TOKENS)
        return [torch.from_numpy(each).to(timing.DEVICE, getattr(torch, self.dtype)) for each in rows]

    def require_right(self, y: Tensor, how: str) -> Tensor:
        """Raises unless `y` is the right result for `tensors`."""
        if not (verdict := self._judge_tensor(y)).ok:
            raise AccuracyError(f"{self.name}: has an error of {verdict.error:.2e} with {how}")
        return y

    def check_every_candidate(self) -> str:
        """Checks each value of each knob, in each of the block's programs."""
        worst = dict.fromkeys(self.programs, 0.0)
        for dtype, program in self.programs.items():
            for tokens in CHECKED_COUNTS:
                first, choices = program.schedule(tokens), program.choices(tokens)
                for turn in range(max(map(len, choices.values()), default=1)):
                    schedule = {knob: values[turn % len(values)] for knob, values in choices.items()}
                    program.set_schedule(tokens, schedule)
                    error, is_right, _ = self._judge(dtype, program, tokens)
                    if not is_right:
                        where = f"on {tokens} tokens with {schedule}"
                        raise AccuracyError(f"{dtype} has an error of {error:.2e} {where}")
                    worst[dtype] = max(worst[dtype], error)
                program.set_schedule(tokens, first)
        if self.is_refused:
            raise AccuracyError("; ".join(self.compiled.report.notes))
        errors = ", ".join(f"{error:.1e} in {dtype}" for dtype, error in worst.items())
        return f"the worst schedule's error is {errors}, on {self.compiled.report.schedule['device']}"

    def race(self, tokens: int, tune_seconds: float, mode: str, rounds: int) -> dict[str, Any]:
        """Tunes and races at one count. Returns a line for the reader, and the cell if there is one."""
        program = self.programs.get(self.dtype, self.programs["float32"])
        judge = partial(self._judge, self.dtype, program)
        tuning = tune(program, tune_seconds, lambda n: bool(judge(n).ok), tokens=tokens, label=self.name)
        if wrong := tuning.ranges[0].wrong:
            raise AccuracyError(f"{wrong} of the tuner's candidates were wrong")
        if any(isinstance(node, Route) for node in self.graph.nodes):
            return {"detail": "tuned only: PyTorch's loop over experts cannot be captured"}
        from torch._inductor import config as inductor

        torch.compiler.reset()
        with torch.no_grad(), inductor.patch(freezing=True):
            cell = race_cell(self.name, tokens, CONTENDERS, partial(self._enter, tokens, mode), rounds)
        cell.require_accuracy()
        seconds = {name: entry.seconds() for name, entry in cell.entries.items()}
        described = cell.to_dict() | {
            "roles": cell.roles,
            "dtype": self.dtype,
            "seconds": seconds,
            "errors": {name: entry.verdict.error for name, entry in cell.entries.items()},
            "schedule": dict(program.schedule(tokens)),
            "tuning": dataclasses.asdict(tuning.ranges[0]),
        }
        times = [f"{name} {format_seconds(each)}" for name, each in seconds.items()]
        failures = [f"{name} did not run: {why}" for name, why in cell.failures.items()]
        return {"detail": ", ".join(times + failures), "cell": described}

    def ours(self, mode: str) -> Layer:
        return self.compiled

    def eager(self, mode: str) -> Layer:
        return self._module

    def inductor(self, mode: str) -> Layer:
        return torch.compile(self._module, mode=mode, dynamic=False)

    @cached_property
    def _module(self) -> torch.nn.Module:
        return block_module(self.graph, getattr(torch, self.dtype)).to(timing.DEVICE)

    def _enter(self, tokens: int, mode: str, contender: Contender) -> WarmContender:
        call = partial(resolve_name(contender.runner)(self, mode), *self.tensors(tokens))
        replay, output = timing.capture(call)
        output.fill_(math.nan)  # Only a replay can make it right.

        def turn(_held: object = call) -> list[float]:  # A CUDA graph keeps neither inputs nor weights alive.
            return [timing.seconds_from_cold(replay)]

        version = ffncc.__version__ if contender.role == "subject" else str(torch.__version__)
        return WarmContender(turn, partial(self._judge_tensor, output), {"version": version})

    def _judge_tensor(self, y: Tensor) -> Verdict:
        return self._judge(self.dtype, lambda *_: [y.float().numpy(force=True)], len(y))

    def _judge(self, dtype: str, run: Run, tokens: int) -> Verdict:
        if dtype in self._probes:
            return Verdict(*self._probes[dtype].measure(run, self.graph.ports, self.tolerance, tokens))
        found = self.reference.check_batch(run, self.tolerance, tokens)
        return Verdict(found.error, found.ok)
