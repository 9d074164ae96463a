"""The Python state that a block's code depends on: all that its names reach from its modules and globals."""

import builtins
import operator
from collections import deque
from collections.abc import Collection, Mapping
from enum import Enum
from functools import partial
from types import (
    BuiltinFunctionType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    NoneType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
import torch
from torch import nn

from ffncc.pytorch.code.block import BlockCode
from ffncc.pytorch.code.modules import HOOKS, is_overridden
from ffncc.pytorch.watching.conditions import LONGEST, Condition, no_global_hooks, no_hooks, not_overridden
from ffncc.pytorch.watching.reads import Reads, is_tensor_operation

_CONSTANTS = (NoneType, int, float, complex, str, bytes, range, slice, Enum, np.number, np.bool_)
_TORCH_CONSTANTS = (torch.dtype, torch.device, torch.finfo, torch.layout, torch.memory_format)
_PURE_LIBRARIES = ("builtins", "math", "_operator")
_IMPURE_BUILTINS = ("print", "input", "open", "exec", "eval", "globals", "breakpoint", "__import__")
_IMMUTABLE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE, which only classes written in C have
# Where PyTorch keeps a module's attributes.
_TABLES = ("_parameters", "_buffers", "_modules")
# Dense blocks have about 100 conditions. With many more, testing them would cost more than fusion gains.
_MOST_CONDITIONS = 2000


class ReachableState:
    """Walks what a block's code can reach by the names that it read, and lists `conditions` on each part.

    `unwatchable` names a part that no condition can describe, such as an array. The model calls the code's
    roots itself, so hooks and wrappers on those need no watching. With `closed`, no object may gain an
    attribute, whether or not the code reads it.
    """

    def __init__(self, reads: Reads, code: BlockCode, closed: bool = False) -> None:
        self.reads, self.code, self.closed = reads, code, closed
        # The absence of one of these counts too.
        self.optional = (reads.strings if "" in reads.lookups else reads.lookups) - {""}
        self.conditions: list[Condition] = []
        self.unwatchable = reads.unwatchable
        self._pending = deque[tuple[Any, str, bool]]((root, path, True) for root, path in code.paths.items())
        for scope, name in reads.globals:
            if name in scope:
                self._watch(dict.get, scope, name, name, False)
            else:
                self._pending.append((vars(builtins).get(name), name, False))
        seen = set()
        while self._pending and len(self.conditions) <= _MOST_CONDITIONS:
            value, path, is_copied = self._pending.popleft()
            if not isinstance(value, _CONSTANTS + _TORCH_CONSTANTS) and (id(value), is_copied) not in seen:
                seen.add((id(value), is_copied))
                self._visit(value, path, is_copied)
        if self._pending:
            self.unwatchable = "more state than is quick to check"

    def _names(self, *tables: Mapping[str, object]) -> set[str]:
        """Gives the names that the code may have asked of an object with its attributes in `tables`."""
        keys = (key for table in tables for key in table)
        # The private names on a module are PyTorch's, and these two are `accelerate`'s.
        public = (key for key in keys if not key.startswith("_") and key not in ("train", "ffncc_report"))
        computed = {key for key in public if any(part in key for part in self.reads.lookups)}
        return self.reads.attributes | self.optional | computed

    def _pin(
        self, probe: Any, owner: Any, key: Any, path: str, is_copied: bool, in_vars: bool = False
    ) -> Any:
        """Adds the condition that a value stays the same object, and gives that value."""
        value = probe(vars(owner) if in_vars else owner, key)
        self.conditions.append(Condition(probe, owner, key, value, f"{path} changed", in_vars, is_copied))
        return value

    def _watch(
        self, probe: Any, owner: Any, key: Any, path: str, is_copied: bool, in_vars: bool = False
    ) -> None:
        """Pins a value, and goes on to what it holds."""
        self._pending.append((self._pin(probe, owner, key, path, is_copied, in_vars), path, is_copied))

    def _visit(self, value: Any, path: str, is_copied: bool) -> None:
        match value:
            case tuple() | frozenset():
                self._pending += ((item, path, is_copied) for item in value)
            case list() | dict() if len(value) <= LONGEST:
                self._items(value, path.removesuffix("._modules"), is_copied)
            case set():
                self._pin(operator.eq, value, frozenset(value), path, is_copied)
            case FunctionType():
                self._function(value, path)
            case MethodType():
                self._pending += [(value.__func__, path, False), (value.__self__, path, is_copied)]
            case partial():
                self._pending.append(((value.func, value.args, value.keywords), path, is_copied))
            case property():
                self._pending.append(((value.fget, value.fset), path, False))
            case staticmethod() | classmethod():
                self._pending.append((value.__func__, path, False))
            case ModuleType():
                for name in self._names() & vars(value).keys():
                    self._watch(dict.get, value, name, f"{value.__name__}.{name}", False, True)
            case type():
                is_library = value.__module__.partition(".")[0] in ("builtins", "torch")
                if not is_library or issubclass(value, nn.Module):
                    for name in self._names(vars(value)):
                        self._inherited(value, name)
            case BuiltinFunctionType() if _is_pure(value):
                pass
            case _ if _is_plain_object(value):
                self._instance(value, path, is_copied)
            case _:  # Its state is inside C, as with a tensor, a counter or a random generator.
                self.unwatchable = self.unwatchable or path

    def _items(self, container: list[Any] | dict[Any, Any], path: str, is_copied: bool) -> None:
        self._pin(operator.length_hint, container, 0, path, is_copied)
        is_dict = isinstance(container, dict)
        for key in list(container) if is_dict else range(len(container)):
            self._watch(dict.get if is_dict else list.__getitem__, container, key, f"{path}.{key}", is_copied)
        if type(container).__module__ not in ("builtins", "collections"):
            self._instance(container, path, is_copied)

    def _function(self, function: FunctionType, path: str) -> None:
        code = function.__code__
        if code not in self.reads.functions:
            return
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if hasattr(cell, "cell_contents"):
                self._watch(getattr, cell, "cell_contents", f"{name} in {code.co_qualname}", False)
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                self._watch(getattr, function, name, f"{path}.{name}", False)
        for name in self._names(vars(function)) & vars(function).keys():
            self._watch(dict.get, function, name, f"{path}.{name}", False, True)

    def _inherited(self, kind: type, name: str) -> list[object]:
        """Watches each definition of `name` in a class and its bases, and gives those that matter."""
        bases = kind.__mro__[:-1]
        used = [base for base in bases if name in vars(base) and self._matters(vars(base)[name])]
        for base in bases[: bases.index(used[-1]) + 1] if used else bases[:1] * (name in self.optional):
            path = f"{base.__name__}.{name}"
            if base not in used:
                self._pin(operator.contains, base, name, path, False, True)
            elif not isinstance(vars(base)[name], MemberDescriptorType):
                self._watch(operator.getitem, base, name, path, False, True)
        return [vars(base)[name] for base in used]

    def _matters(self, member: object) -> bool:
        if isinstance(member, FunctionType):
            return member.__code__ in self.reads.functions or is_tensor_operation(member)
        return getattr(member, "__objclass__", None) is None or isinstance(member, MemberDescriptorType)

    def _instance(self, owner: Any, path: str, is_copied: bool) -> None:
        self._pin(getattr, owner, "__class__", f"the class of {path}", is_copied)
        has_vars, is_module = hasattr(owner, "__dict__"), isinstance(owner, nn.Module)
        own = vars(owner) if has_vars else {}
        tables = {name: own[name] for name in _TABLES} if is_module else {}
        is_root = is_module and owner in self.code.roots
        names = self._names(own, *tables.values())
        if has_vars and self.closed:
            self._pin(_size_of_vars, owner, 0, f"an attribute of {path}", is_copied)
        for name in names:
            members = self._inherited(type(owner), name)
            if is_root and name == self.code.method:
                continue
            if any(isinstance(member, MemberDescriptorType) for member in members) and hasattr(owner, name):
                self._watch(getattr, owner, name, f"{path}.{name}", is_copied)
            elif has_vars and is_overridden(owner, name):
                self._watch(dict.get, owner, name, f"{path}.{name}", is_copied, True)
            elif has_vars and (members or name in self.optional):
                self.conditions.append(not_overridden(owner, name, path, is_copied))
        for name, table in tables.items():
            self._table(owner, name, names & table.keys() | self.optional, path, is_copied)
        if is_module and not is_root and not self.code.still_calls(owner):
            self.conditions += [*no_hooks(owner, path, is_copied), *no_global_hooks()]
            if any(own[hooks] for hooks in HOOKS):
                self.unwatchable = f"a hook on {path}"

    def _table(self, module: nn.Module, name: str, keys: Collection[str], path: str, is_copied: bool) -> None:
        if keys:
            table = self._pin(dict.get, module, name, f"{path}.{name}", is_copied, True)
            # The weight store watches a tensor's values.
            follow = self._watch if name == "_modules" else self._pin
            for key in keys:
                follow(dict.get, table, key, f"{path}.{key}", is_copied)


def _size_of_vars(owner: object, _: object) -> int:
    return len(vars(owner))


def _is_plain_object(value: object) -> bool:
    """Says whether an object's attributes are all of its state."""
    kind = type(value)
    is_python = kind.__new__ is object.__new__ and not any(
        base.__flags__ & _IMMUTABLE for base in kind.__mro__[:-1]
    )
    return is_python or isinstance(value, SimpleNamespace)


def _is_pure(function: BuiltinFunctionType) -> bool:
    is_maths = function.__module__ in _PURE_LIBRARIES and function.__name__ not in _IMPURE_BUILTINS
    return is_maths or is_tensor_operation(function)
