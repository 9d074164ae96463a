"""Statements about Python objects that are quick to test again."""

import copy
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from types import MethodType
from typing import Any

from torch import nn

HOOKS = ("_forward_hooks", "_forward_pre_hooks")
# Lengths are compared by identity, and CPython has one object for each integer only up to here.
LONGEST = 256
_MISSING = (AttributeError, LookupError, ValueError)  # The last is for an empty cell.


@dataclass(frozen=True, eq=False)
class Fact:
    """`probe(owner, key) is expected`; with `in_vars`, the probe gets the owner's `__dict__`.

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
        """Also accepts what is left when a change is undone: an equal number, or the class's own method."""
        try:
            found = self.probe(self.target, self.key)
        except _MISSING:
            return False
        if found is self.expected:
            return True
        if self.probe is operator.contains:
            return self.in_vars and not is_overridden(self.owner, self.key)
        return type(found) is type(self.expected) in (int, float, str) and found == self.expected

    def __deepcopy__(self, memo: dict[int, Any]) -> "Fact":
        if not self.is_copied:
            return self
        return replace(
            self, owner=copy.deepcopy(self.owner, memo), expected=copy.deepcopy(self.expected, memo)
        )


def is_overridden(owner: object, name: str) -> bool:
    """A library that takes its wrapper off a method often leaves the bound method on the instance."""
    if name not in vars(owner):
        return False
    value = vars(owner)[name]
    inherited = getattr(type(owner), name, None)
    return not (isinstance(value, MethodType) and value.__self__ is owner and value.__func__ is inherited)


def not_overridden(owner: object, name: str, path: str, is_copied: bool = True) -> Fact:
    return Fact(operator.contains, owner, name, False, f"{path}.{name} was set", True, is_copied)


def no_hooks(module: nn.Module, path: str, is_copied: bool = True) -> Iterator[Fact]:
    for name in HOOKS:
        table, cause = vars(module)[name], f"{path} has a hook"
        yield Fact(dict.get, module, name, table, cause, True, is_copied)
        yield Fact(operator.length_hint, table, 0, 0, cause, False, is_copied)


def no_global_hooks() -> Iterator[Fact]:
    for name in HOOKS:
        table = vars(nn.modules.module)[f"_global{name}"]
        yield Fact(operator.length_hint, table, 0, 0, "there is a global module hook", is_copied=False)


class Facts:
    """They are tested before every call of a kernel."""

    def __init__(self, facts: Iterable[Fact] = ()) -> None:
        self.facts: list[Fact] = []
        self.extend(facts)

    def extend(self, more: Iterable[Fact]) -> None:
        """Of two facts about one thing, the earlier stays."""
        unique: dict[object, Fact] = {}
        for fact in (*self.facts, *more):
            subject = fact.owner if fact.in_vars else fact.target
            unique.setdefault((fact.probe, id(subject), fact.in_vars, fact.key), fact)
        self.facts = list(unique.values())
        self._operands = [each for fact in self.facts for each in (fact.probe, fact.target, fact.key)]
        self._expected = [fact.expected for fact in self.facts]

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
        """The cause of the first that does not hold."""
        if self.are_untouched():
            return None
        return next((fact.cause for fact in self.facts if not fact.holds()), None)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Facts":
        other = memo[id(self)] = Facts()
        other.extend(copy.deepcopy(self.facts, memo))
        return other
