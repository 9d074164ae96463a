"""Runs the rounds of one race, for blocks, whole models and GPUs alike. It needs only NumPy."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from ffncc.bench.results import Cell, Role, Timings, Verdict
from ffncc.bench.worker_main import reason_for, wait_until_idle
from ffncc.ir import Graph
from ffncc.support.errors import Error, InputError


@dataclass(frozen=True)
class Contender:
    """One runtime in a race. The ratio is the fastest rival's time over the subject's."""

    name: str
    runner: str  # "module:name", so that only the contender's own process imports its runtime
    role: Role = "rival"
    form: str = "float32"  # one of the runner's ways to run
    options: dict[str, Any] = field(default_factory=dict)  # for `ffncc.compile` or `ffncc.accelerate`
    threads: int | None = None
    environment: dict[str, str] = field(default_factory=dict)
    fresh_cache: bool = False
    checkout: Path | None = None  # another tree of ffncc, to run in place of this one
    block: Callable[[Graph], Graph | None] = lambda graph: graph  # what it runs; None if it has no part

    def in_checkout(self, folder: Path | None) -> "list[Contender]":
        """Gives this contender as run from another checkout, if any, with a cache of its own."""
        other = replace(self, name="baseline", role="shown", environment={}, fresh_cache=True)
        return [replace(other, checkout=folder)] if folder else []


class WarmContender(NamedTuple):
    """A contender that is ready to time. `turn` gives each pass's seconds, and `judge` its error."""

    turn: Callable[[], Sequence[float]]
    judge: Callable[[], Verdict]
    facts: Mapping[str, Any]  # for the results, with its `version`


def pick(peers: Sequence[Contender], names: Sequence[str]) -> list[Contender]:
    known = {peer.name: peer for peer in peers}
    for name in names:
        if name not in known:
            raise InputError(f"peer is {name!r}; set it to none, or some of: {', '.join(known)}")
    return [known[name] for name in dict.fromkeys(names)]


def race_cell(
    block: str,
    tokens: int,
    contenders: Sequence[Contender],
    enter: Callable[[Contender], WarmContender | None],
    rounds: int,
    after_round: Callable[[], None] = lambda: None,
) -> Cell:
    """Give `rounds` turns to each contender that enters. One that fails drops out; the subject may not."""
    roles = {contender.name: contender.role for contender in contenders}
    ready: dict[str, WarmContender] = {}
    failures: dict[str, str] = {}

    @contextmanager
    def attempt(name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if roles[name] != "subject":
                failures[name] = reason_for(error)
                ready.pop(name, None)
            elif isinstance(error, Error):
                raise type(error)(f"{block} at {tokens} tokens: {error}") from error
            else:
                raise

    for contender in contenders:
        with attempt(contender.name):
            if warm := enter(contender):
                ready[contender.name] = warm
    wait_until_idle()
    turns: dict[str, list[Sequence[float]]] = {name: [] for name in ready}
    for number in range(rounds):
        # Each round starts with another contender, so that no slow spell keeps landing on the same one.
        order, first = list(ready), number % len(ready)
        for name in order[first:] + order[:first]:
            with attempt(name):
                turns[name].append(ready[name].turn())
        after_round()
    entries = {name: Timings(turns[name], one.judge(), one.facts) for name, one in ready.items()}
    return Cell(block, tokens, roles, entries, failures)
