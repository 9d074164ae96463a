"""Conditions on Python objects, which are quick to test again."""

import copy
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from ffncc.pytorch.code.modules import HOOKS, is_overridden

# Lengths are compared by identity, and CPython has one object for each integer only up to here.
LONGEST = 256
_MISSING = (AttributeError, LookupError, ValueError)  # The last is for an empty cell.


@dataclass(frozen=True, eq=False)
class Condition:
    """The condition `probe(owner, key) is expected`. With `in_vars`, the probe gets `vars(owner)`.

    `cause` says what happened if that no longer holds. An owner that `is_copied` is part of the model,
    so that a deep copy has its own; classes, globals and closures are shared.
    """

    probe: Callable[[Any, Any], object]
    owner: Any
    key: Any
    expected: object
    cause: str
    in_vars: bool = False
    is_copied: bool = True

    @property
    def target(self) -> Any:
        return vars(self.owner) if self.in_vars else self.owner

    def holds(self) -> bool:
        """Tests the condition. An equal number, or the class's own method set again, also passes."""
        try:
            found = self.probe(self.target, self.key)
        except _MISSING:
            return False
        if found is self.expected:
            return True
        if self.probe is operator.contains:
            return self.in_vars and not is_overridden(self.owner, self.key)
        return type(found) is type(self.expected) in (int, float, str) and found == self.expected

    def __deepcopy__(self, memo: dict[int, Any]) -> "Condition":
        if not self.is_copied:
            return self
        owner, expected = copy.deepcopy((self.owner, self.expected), memo)
        return replace(self, owner=owner, expected=expected)


def not_overridden(owner: object, name: str, path: str, is_copied: bool = True) -> Condition:
    return Condition(operator.contains, owner, name, False, f"{path}.{name} was set", True, is_copied)


def no_hooks(module: nn.Module, path: str, is_copied: bool = True) -> Iterator[Condition]:
    for name in HOOKS:
        table, cause = vars(module)[name], f"{path} has a hook"
        yield Condition(dict.get, module, name, table, cause, True, is_copied)
        yield Condition(operator.length_hint, table, 0, 0, cause, False, is_copied)


def no_global_hooks() -> Iterator[Condition]:
    for name in HOOKS:
        table = vars(nn.modules.module)[f"_global{name}"]
        yield Condition(operator.length_hint, table, 0, 0, "there is a global module hook", is_copied=False)


class Conditions:
    """The conditions that are tested before every call of a kernel."""

    def __init__(self, conditions: Iterable[Condition] = ()) -> None:
        self._all: list[Condition] = []
        self.extend(conditions)

    def __iter__(self) -> Iterator[Condition]:
        return iter(self._all)

    def extend(self, more: Iterable[Condition]) -> None:
        """Adds conditions. Of two about one thing, the earlier stays."""
        unique: dict[object, Condition] = {}
        for each in (*self, *more):
            unique.setdefault((each.probe, id(each.owner), each.in_vars, each.key), each)
        self._all = list(unique.values())
        self._operands = [operand for each in self for operand in (each.probe, each.target, each.key)]
        self._expected = [each.expected for each in self]

    def are_untouched(self) -> bool:
        """Says whether each probe gives the very object that it gave. The loop runs in C."""
        # The kernels push these objects out of the CPU's caches. Copying the lists fetches them all at once,
        # where the loop would wait for each in turn.
        operands, expected = iter(self._operands.copy()), self._expected.copy()
        try:
            return all(map(operator.is_, map(operator.call, operands, operands, operands), expected))
        except _MISSING:
            return False

    def broken(self) -> str | None:
        """Gives the cause of the first condition that does not hold."""
        if self.are_untouched():
            return None
        return next((each.cause for each in self if not each.holds()), None)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Conditions":
        other = memo[id(self)] = Conditions()
        other.extend(copy.deepcopy(self._all, memo))
        return other
