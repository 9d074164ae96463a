"""Chooses the route of each call of a block: straight to its kernel, as an operator, or to its own code."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ffncc.pytorch.code.modules import Autocast, Dtypes
from ffncc.pytorch.running import operators
from ffncc.pytorch.running.runner import Runner
from ffncc.pytorch.weights.packed import refuse_change

_STRIDED = torch.strided
_is_dynamo_compiling = torch.compiler.is_dynamo_compiling
_is_in_functorch = torch._C._are_functorch_transforms_active
_is_jit_tracing = torch._C._is_tracing
_is_autocasting = torch._C._is_any_autocast_enabled
_is_recording = torch.is_grad_enabled
_has_dispatch_mode = torch._C._len_torch_dispatch_stack
_has_function_mode = torch._C._is_torch_function_mode_enabled


def _is_direct(x: Tensor) -> bool:
    """Says whether a kernel may read the tensor at its address, with no tracer or autograd missing that."""
    return (
        type(x) is Tensor
        and x.layout is _STRIDED
        and not (x.is_nested or x.is_neg() or x._is_zerotensor())
        and not (_is_recording() or _has_dispatch_mode() or _has_function_mode() or _is_jit_tracing())
    )


def is_transforming() -> bool:
    """Says whether `torch.func` or forward differentiation is on. No kernel supports them."""
    return _is_in_functorch() or forward_ad._current_level >= 0


@dataclass(frozen=True, eq=False)
class Dispatcher:
    """The `StandIn` that sends a block's calls to its runner, by the route that their inputs need."""

    runner: Runner

    def admits(self, inputs: Sequence[Tensor]) -> bool:
        return self._result_dtypes(inputs) is not None

    def attempt(self, inputs: Sequence[Tensor]) -> Sequence[Tensor] | None:
        # Generation makes hundreds of calls for each token, each with cold caches. So the usual one
        # touches as few objects as it can.
        if _is_dynamo_compiling():
            return _traced(operator.index(self.runner.handles[0]), inputs) or self._attempt_any(inputs)
        if len(inputs) == 1 and _is_direct(x := inputs[0]):
            dtype, results, is_unchanged = self.runner.fast_path
            is_special = _is_autocasting() or is_transforming()
            if x.dtype is dtype and not is_special and is_unchanged():
                return self.runner.launcher.launch(inputs, results)
        return self._attempt_any(inputs)

    def _attempt_any(self, inputs: Sequence[Tensor]) -> Sequence[Tensor] | None:
        if (dtypes := self._result_dtypes(inputs)) is None:
            return None
        x = inputs[0]
        if x.is_nested:
            return self._nested(inputs)
        if any(other.shape[:-1] != x.shape[:-1] for other in inputs[1:]):
            leading = torch.broadcast_shapes(*(each.shape[:-1] for each in inputs))  # type: ignore[no-untyped-call]
            inputs = [each.expand(*leading, -1) for each in inputs]
        if _is_dynamo_compiling():
            return self._as_operator(inputs, dtypes, self._handle(torch.compiler.is_exporting()))
        if not all(map(_is_direct, inputs)):
            return self._as_operator(inputs, dtypes, self._handle(may_be_saved=True))
        if len(inputs) == 1 and x.dtype is not self.runner.fast_path[0] and not _is_autocasting():
            self.runner.open_fast_path(x.dtype, dtypes)
        self.runner.resume()
        return self.runner.launcher.launch(inputs, dtypes)

    def decline(self, cause: str) -> None:
        pause: Any = self.runner.pause
        (torch.compiler.disable(pause) if _is_dynamo_compiling() else pause)(cause)  # type: ignore[no-untyped-call]

    def _result_dtypes(self, inputs: Sequence[Tensor]) -> Dtypes | None:
        """Gives the results' dtypes, or None if the kernel cannot take this call."""
        for x in inputs:
            if not isinstance(x, Tensor) or not x.ndim or not (x.layout is _STRIDED or x.is_nested):
                self.decline("an input is not a dense tensor of tokens")
                return None
        if len(inputs) > 1 and not self._line_up(inputs):
            self.decline("its inputs have shapes that do not line up")
            return None
        if is_transforming():
            self.decline("it is inside torch.func or forward differentiation")
            return None
        dtypes = tuple([x.dtype for x in inputs])
        if _is_dynamo_compiling():
            return _admit_once(self._handle(), dtypes, self._autocast())  # type: ignore[no-any-return]
        return self.runner.admit(dtypes, self._autocast())

    def _line_up(self, inputs: Sequence[Tensor]) -> bool:
        if not any(x.is_nested for x in inputs):
            return [x.shape[-1] for x in inputs] == self.runner.launcher.input_widths
        is_jagged = all(x.layout is torch.jagged for x in inputs)
        return is_jagged and all(x.shape[:-1] == inputs[0].shape[:-1] for x in inputs)

    def _handle(self, may_be_saved: bool = False) -> int:
        return operator.index(self.runner.handles[may_be_saved])  # a constant for torch.compile

    def _autocast(self) -> Autocast:
        is_on = torch.is_autocast_enabled(self.runner.device_type)
        return torch.get_autocast_dtype(self.runner.device_type) if is_on else None

    def _as_operator(self, inputs: Sequence[Tensor], dtypes: Dtypes, handle: int) -> list[Tensor]:
        if not _is_dynamo_compiling() and torch.jit._trace._trace_module_map is not None:
            refuse_change("TorchScript cannot hold a packed weight")  # A traced module has every parameter.
        trainable = self.runner.trainable if torch.is_grad_enabled() and _trains(self._handle()) else None
        return operators.call(inputs, trainable, handle, dtypes, self._autocast())

    def _nested(self, inputs: Sequence[Any]) -> list[Tensor] | None:
        x = inputs[0]
        if x.layout is torch.jagged:  # Only a result with the same offsets can be added to the input.
            outputs = self.attempt([each.values() for each in inputs])
            shape = x.offsets(), x.lengths(), x._ragged_idx, x._maybe_min_seqlen, x._maybe_max_seqlen
            return outputs and [torch.nested.nested_tensor_from_jagged(y, *shape) for y in outputs]  # type: ignore[return-value]
        pieces = x.unbind()  # nn.TransformerEncoder drops padding by nesting its input.
        outputs, sizes = self.attempt([torch.cat(pieces)]), [len(piece) for piece in pieces]
        return outputs and [torch.nested.as_nested_tensor(list(y.split_with_sizes(sizes))) for y in outputs]  # type: ignore[return-value]


def _traced(handle: int, inputs: Sequence[Tensor]) -> list[Tensor] | None:
    """Traces the usual call, and reads little: torch.compile checks on every run all that its trace read."""
    x = inputs[0]
    if len(inputs) > 1 or type(x) is not Tensor or x.layout is not _STRIDED or x.is_nested or not x.ndim:
        return None
    if _is_recording() or torch.compiler.is_exporting() or torch.is_autocast_enabled(x.device.type):
        return None
    if is_transforming():
        return None
    dtypes = _admit_once(handle, (x.dtype,), None)
    return dtypes and operators.call(inputs, None, handle, dtypes, None)


# torch.compile calls these while it traces, and keeps their answers. The operator checks each call anew.
@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _admit_once(handle: int, dtypes: Dtypes, autocast: Autocast) -> Dtypes | None:
    return Runner.find(handle).admit(dtypes, autocast)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _trains(handle: int) -> bool:
    return any(weight.requires_grad for weight in Runner.find(handle).weights)
