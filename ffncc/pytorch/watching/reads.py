"""Records which names a piece of Python uses, from the bytecode of the lines that run.

Python has no hook for the read of a global, a closure's variable or a plain object's attribute. Without the
names, each call would have to test all that a module can reach.
"""

import dis
import gc
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from types import CodeType, FrameType
from typing import Any

import torch

_MODULE_MACHINERY = ("_wrapped_call_impl", "_call_impl", "__getattr__", "__setattr__")
_LOOKUPS = {"getattr", "hasattr", "setattr", "vars", "__dict__"}


@dataclass
class Reads:
    """The functions, attributes and globals that some code used.

    `lookups` are the strings on lines such as `hasattr(self, "gate")`: names, or parts of names. The empty
    string stands for a name that came from elsewhere, perhaps from one of the other `strings`.
    """

    functions: set[CodeType] = field(default_factory=set)
    attributes: set[str] = field(default_factory=set)
    lookups: set[str] = field(default_factory=set)
    strings: set[str] = field(default_factory=set)
    globals: list[tuple[dict[str, Any], str]] = field(default_factory=list)
    unwatchable: str | None = None

    def add_line(self, instructions: list[dis.Instruction], scope: dict[str, Any]) -> None:
        names = [(each.opname, each.argval) for each in instructions if each.opcode in dis.hasname]
        constants = (each.argval for each in instructions if each.opcode in dis.hasconst)
        strings = {each for each in constants if isinstance(each, str) and each.isidentifier()}
        for operation, name in names:
            if "IMPORT" in operation:
                self.unwatchable = f"an import of {name}"
            elif "GLOBAL" in operation:
                self.globals.append((scope, name))
            else:
                self.attributes.add(name)
            if name in _LOOKUPS:
                self.lookups |= strings or {""}
        self.strings |= strings


def is_tensor_operation(function: object) -> bool:
    """Says whether tensors may override a function, which then depends on nothing but its arguments."""
    return function in torch.overrides.get_testing_overrides()


@cache
def _tensor_operations() -> set[object]:
    return {getattr(function, "__code__", None) for function in torch.overrides.get_testing_overrides()}


@cache
def _lines(code: CodeType) -> dict[int | None, list[dis.Instruction]]:
    lines = defaultdict(list)
    for instruction in dis.get_instructions(code):
        lines[instruction.positions and instruction.positions.lineno].append(instruction)
    return lines


def record_reads(run: Callable[[], object]) -> Reads:
    """Runs the code under the thread's trace function, so call it in a thread that no debugger is in."""
    reads, followed = Reads(), {sys._getframe()}
    lines: dict[tuple[CodeType, int | None], dict[str, Any]] = {}

    def on_line(frame: FrameType, event: str, _: object) -> Any:
        lines[frame.f_code, frame.f_lineno] = frame.f_globals
        return on_line

    def on_call(frame: FrameType, event: str, _: object) -> Any:
        code, home = frame.f_code, str(frame.f_globals.get("__name__"))
        if frame.f_back not in followed or code in _tensor_operations():
            return None
        if home.partition(".")[0] == "torch" and not home.startswith("torch.nn.modules."):
            reads.unwatchable = f"{home}.{code.co_name}"
            return None
        followed.add(frame)
        if home.startswith("ffncc.") or (
            home == "torch.nn.modules.module" and code.co_name in _MODULE_MACHINERY
        ):
            return None
        reads.functions.add(code)
        reads.attributes.add(code.co_name)
        return on_line

    is_collecting = gc.isenabled()
    gc.disable()  # A collection would run unrelated Python from inside the code's frames.
    sys.settrace(on_call)
    try:
        run()
    finally:
        sys.settrace(None)
        followed.clear()
        if is_collecting:
            gc.enable()
    for (code, line), scope in lines.items():
        reads.add_line(_lines(code)[line], scope)
    return reads
