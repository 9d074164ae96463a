"""Whether a kernel still computes what the model's own code would, and in which dtypes."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ffncc.pytorch.code import Code, Convert
from ffncc.pytorch.facts import Facts
from ffncc.pytorch.reads import record_reads
from ffncc.pytorch.state import State
from ffncc.pytorch.weights import FLOATS, Dtypes
from ffncc.support.errors import UnsupportedError

# These change a value by rounding at most.
_CASTS = {"to", "type", "type_as", "float", "half", "bfloat16", "contiguous", "clone", "__get__"}


@dataclass(frozen=True)
class _Rehearsal:
    state: State
    steps: list[object]
    dtypes: Dtypes


class Guard:
    """Made while the model is as it was traced. Raises if the code depends on what cannot be watched."""

    def __init__(self, code: Code, widths: Sequence[int], device: torch.device, weights: Dtypes) -> None:
        self.code, self.widths, self.device = code, widths, device
        # The kernel is checked against the code in float32, so other dtypes must take the same steps.
        first = self._rehearse(_float32_zeros, (torch.float32,) * len(widths), None)
        self.steps = first.steps
        self.facts = Facts([*code.facts(), *first.state.facts])
        self._results: dict[tuple[Dtypes, torch.dtype | None], Dtypes | str] = {}
        if set(weights) == {torch.float32}:
            self._results[(torch.float32,) * len(widths), None] = first.dtypes
            return
        usual = [self._learn((dtype,) * len(widths), None) for dtype in dict.fromkeys(weights)]
        if all(isinstance(verdict, str) for verdict in usual):
            raise UnsupportedError(usual[0])

    def result_dtypes(self, dtypes: Dtypes, autocast: torch.dtype | None) -> Dtypes | str:
        """What the code gives for inputs of `dtypes`, or why the kernel cannot stand in for it now."""
        known = self._results.get((dtypes, autocast))
        return self.facts.broken() or known or self._learn(dtypes, autocast)

    def _learn(self, dtypes: Dtypes, autocast: torch.dtype | None) -> Dtypes | str:
        if nn.Module.__call__.__module__.startswith("torch.fx"):  # Its patch reaches every thread.
            return "torch.fx is tracing it with new dtypes"
        verdict = self._results[dtypes, autocast] = self._verdict(dtypes, autocast)
        return verdict

    def _verdict(self, dtypes: Dtypes, autocast: torch.dtype | None) -> Dtypes | str:
        inputs = f"{' and '.join(map(str, dtypes))} input"
        if any(dtype not in FLOATS for dtype in dtypes):
            return f"kernels take no {inputs}"
        try:
            rehearsal = self._rehearse(_zeros, dtypes, autocast)
        except UnsupportedError as error:
            return f"with {inputs}, {error}"
        if self.code.is_traced and rehearsal.steps != self.steps:
            return f"with {inputs}, its code takes other steps"
        self.facts.extend(rehearsal.state.facts)
        return rehearsal.dtypes

    def _rehearse(self, convert: Convert, dtypes: Dtypes, autocast: torch.dtype | None) -> _Rehearsal:
        """Runs copies of the modules on one token: once to see what they read, and once what they write."""

        def run() -> _Rehearsal:
            inputs = [
                torch.zeros(1, 1, width, dtype=dtype, device=self.device)
                for width, dtype in zip(self.widths, dtypes, strict=True)
            ]
            reader, writer = self.code.twin(convert), self.code.twin(convert)
            with torch.no_grad(), torch.autocast(self.device.type, autocast, autocast is not None):
                reads = record_reads(lambda: reader.run(inputs))
                facts = State(reads, writer, closed=True).facts
                before = Facts(fact for fact in facts if fact.holds())
                with _Steps() as steps:
                    outputs = writer.run(inputs)
            state = State(reads, self.code)
            if self.code.is_traced and (effect := before.broken()):
                raise UnsupportedError(f"its code has a side effect: {effect}")
            if self.code.is_traced and state.unwatchable:
                raise UnsupportedError(f"its code uses {state.unwatchable}, which cannot be watched")
            return _Rehearsal(state, steps.steps, tuple(output.dtype for output in outputs))

        return _in_new_thread(run)


def _in_new_thread(run: Callable[[], _Rehearsal]) -> _Rehearsal:
    """Tracers, transforms and PyTorch's modes all belong to a thread, so a new one has none."""
    with ThreadPoolExecutor(1) as pool:
        try:
            return pool.submit(run).result()
        except UnsupportedError:
            raise
        except Exception as error:
            raise UnsupportedError(f"its code fails ({type(error).__name__}: {error})") from error


def _zeros(tensor: Tensor) -> Tensor:
    return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)


def _float32_zeros(tensor: Tensor) -> Tensor:
    dtype = torch.float32 if tensor.dtype.is_floating_point else tensor.dtype
    return torch.zeros(tensor.shape, dtype=dtype, device=tensor.device)


class _Steps(TorchFunctionMode):
    """Each operation but the casts, with its plain arguments."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[object] = []

    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.__name__ not in _CASTS:
            plain = [each for each in (*args, *kwargs.values()) if isinstance(each, int | float | str)]
            self.steps.append((op.__name__, plain))
        return op(*args, **kwargs)
