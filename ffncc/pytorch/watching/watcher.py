"""Says whether a kernel still computes what the model's own code would, and in which dtypes."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ffncc.pytorch.code.block import BlockCode, Convert
from ffncc.pytorch.code.modules import FLOATS, Autocast, Dtypes
from ffncc.pytorch.watching.conditions import Condition, Conditions
from ffncc.pytorch.watching.reads import record_reads
from ffncc.pytorch.watching.state import ReachableState
from ffncc.support.errors import UnsupportedError

# These change a value by rounding at most.
_CASTS = {"to", "type", "type_as", "float", "half", "bfloat16", "contiguous", "clone", "__get__"}

_DryRun = tuple[list[Condition], list[object], Dtypes]  # on what the code read; its steps; its results


class Watcher:
    """Notices when the Python state that a traced block read has changed.

    Make it while the model is as it was traced. It raises if the code reads what cannot be watched.
    """

    def __init__(
        self,
        code: BlockCode,
        given: Iterable[Condition],
        widths: Sequence[int],
        device: torch.device,
        weights: Dtypes,
    ) -> None:
        self.code, self.widths, self.device = code, widths, device
        # The kernel is checked against the code in float32, so other dtypes must take the same steps.
        wide = (torch.float32,) * len(widths)
        conditions, self.steps, results = self._dry_run(_float32_zeros, wide, None)
        self.conditions = Conditions([*given, *conditions])
        self._results: dict[tuple[Dtypes, Autocast], Dtypes | str] = {}
        if set(weights) == {torch.float32}:
            self._results[wide, None] = results
            return
        usual = [self._learn((dtype,) * len(widths), None) for dtype in dict.fromkeys(weights)]
        if all(isinstance(verdict, str) for verdict in usual):
            raise UnsupportedError(usual[0])

    def result_dtypes(self, dtypes: Dtypes, autocast: Autocast) -> Dtypes | str:
        """Gives the results' dtypes for inputs of `dtypes`, or why the kernel cannot stand in now."""
        known = self._results.get((dtypes, autocast))
        return self.conditions.broken() or known or self._learn(dtypes, autocast)

    def _learn(self, dtypes: Dtypes, autocast: Autocast) -> Dtypes | str:
        if nn.Module.__call__.__module__.startswith("torch.fx"):  # Its patch reaches every thread.
            return "torch.fx is tracing it with new dtypes"
        verdict = self._results[dtypes, autocast] = self._verdict(dtypes, autocast)
        return verdict

    def _verdict(self, dtypes: Dtypes, autocast: Autocast) -> Dtypes | str:
        inputs = f"{' and '.join(map(str, dtypes))} input"
        if any(dtype not in FLOATS for dtype in dtypes):
            return f"kernels take no {inputs}"
        try:
            conditions, steps, results = self._dry_run(_zeros, dtypes, autocast)
        except UnsupportedError as error:
            return f"with {inputs}, {error}"
        if self.code.is_traced and steps != self.steps:
            return f"with {inputs}, its code takes other steps"
        self.conditions.extend(conditions)
        return results

    def _dry_run(self, convert: Convert, dtypes: Dtypes, autocast: Autocast) -> _DryRun:
        """Runs the code in a new thread, which none of the caller's tracers, transforms or modes reach."""
        with ThreadPoolExecutor(1) as pool:
            try:
                return pool.submit(self._run_copies, convert, dtypes, autocast).result()
            except UnsupportedError:
                raise
            except Exception as error:
                raise UnsupportedError(f"its code fails ({type(error).__name__}: {error})") from error

    def _run_copies(self, convert: Convert, dtypes: Dtypes, autocast: Autocast) -> _DryRun:
        """Runs copies of the modules on one token: once to see what they read, and once what they write."""
        ports = zip(self.widths, dtypes, strict=True)
        inputs = [torch.zeros(1, 1, width, dtype=dtype, device=self.device) for width, dtype in ports]
        reader, writer = self.code.converted(convert), self.code.converted(convert)
        with torch.no_grad(), torch.autocast(self.device.type, autocast, autocast is not None):
            reads = record_reads(lambda: reader.run(inputs))
            before = Conditions(
                filter(Condition.holds, ReachableState(reads, writer, closed=True).conditions)
            )
            with _Steps() as steps:
                outputs = writer.run(inputs)
        state = ReachableState(reads, self.code)
        if self.code.is_traced and (effect := before.broken()):
            raise UnsupportedError(f"its code has a side effect: {effect}")
        if self.code.is_traced and state.unwatchable:
            raise UnsupportedError(f"its code uses {state.unwatchable}, which cannot be watched")
        return state.conditions, steps.steps, tuple(output.dtype for output in outputs)


def _zeros(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return torch.zeros(tensor.shape, dtype=dtype or tensor.dtype, device=tensor.device)


def _float32_zeros(tensor: Tensor) -> Tensor:
    return _zeros(tensor, torch.float32 if tensor.dtype.is_floating_point else None)


class _Steps(TorchFunctionMode):
    """Lists each operation but the casts, with its plain arguments."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[object] = []

    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.__name__ not in _CASTS:
            plain = [each for each in (*args, *kwargs.values()) if isinstance(each, int | float | str)]
            self.steps.append((op.__name__, plain))
        return op(*args, **kwargs)
