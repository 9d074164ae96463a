"""A block split over the ranks of a `torch.distributed` job."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import timedelta
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from ffncc.compiler.built import compile
from ffncc.compiler.check import ROUNDING_DRAWS, Reference
from ffncc.compiler.planner.sample import reference_for
from ffncc.frontends import Source, load, open_block, source_kind
from ffncc.ir import Array, Graph, Node, Route, Weight
from ffncc.ir.reference import outputs_of
from ffncc.passes.shard import Function, Read, Region, Shard, Split, contribution, cut, finish, shard
from ffncc.runtime.report import Report
from ffncc.support.arrays import like
from ffncc.support.errors import AccuracyError, Error, InputError
from ffncc.support.options import DEFAULT_TOLERANCE, Options

# Ranks finish reading and compiling at different times, and the first one waits for the last.
DEFAULT_TIMEOUT_SECONDS = 300.0
# How far the ranks' signatures of a token may differ, against its largest value. CPUs differ in last bits.
_SAME_INPUT = 1e-5


class RankError(Error):
    """Another rank failed, died or fell silent."""


class ShardedBlock:
    """This rank's part of a block. Every rank makes one, calls it with the same input and gets all of y.

    `source`, `layer`, `stack` and `revision` are those of `ffncc.load`, or `source` is a graph.
    `settings` are those of `ffncc.compile`. Without a `group`, the ranks are all that torchrun started.
    """

    def __init__(
        self,
        source: Source | Graph,
        layer: int | None = None,
        stack: str | None = None,
        revision: str | None = None,
        *,
        split: Split = "hidden",
        group: dist.ProcessGroup | None = None,
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
        **settings: Any,
    ) -> None:
        options = Options.parse(settings)
        if not timeout > 0:
            raise InputError(f"timeout is {timeout!r}; set it to a number of seconds above 0")
        self.timeout = timeout
        self._group = group or _world(timedelta(seconds=timeout))
        self._on_gpu = dist.get_backend(self._group) == "nccl"
        self.rank, self.ranks = self._group.rank(), self._group.size()
        self.reports: list[Report] = []
        try:
            graph, read = _open(source, layer, stack, revision)
            part = shard(graph, self.rank, self.ranks, split, read)
            inputs = reference_for(graph, options.sample)
            # Ranks on one machine share its cores, and PyTorch's count is how a job says so.
            settings = {"threads": torch.get_num_threads(), **settings}
            heavy = settings | {"sample": None if options.sample is None else inputs.rows[0]}
            light = settings | {"sample": None, "tolerance": min(options.tolerance, DEFAULT_TOLERANCE)}
            self._part = part.map(partial(self._compile, heavy), partial(self._compile, light))
        except Exception:
            with suppress(RankError):
                self._sum(np.ones(1))  # The others would wait for this rank if its caller lived on.
            raise
        if failures := int(self._sum(np.zeros(1))[0]):
            raise RankError(f"rank {self.rank}: {failures} of the other ranks could not build their part")
        self._ports = graph.ports
        self.error = self._check(part, inputs, options.tolerance)

    def __call__(self, x: Any, residual: Any = None) -> Any:
        leading, rows = self._ports.rows(x, residual)
        term, own = contribution(self._part, rows[0], None), _signatures(rows[0])
        total = self._sum(np.concatenate([term.ravel(), own]))
        with np.errstate(all="ignore"):
            distances = np.abs(total[term.size :] / self.ranks - own)
            if np.any(distances > _SAME_INPUT * np.abs(rows[0]).max(-1)):
                raise InputError(f"rank {self.rank}: the ranks passed different inputs; broadcast one first")
        y = finish(self._part, total[: term.size].reshape(term.shape), *rows)
        return like(x, y.reshape(*leading, self._part.width))

    def _compile(self, settings: dict[str, Any], graph: Graph) -> Function:
        compiled = compile(graph, **settings)
        self.reports.append(compiled.report)
        return compiled

    def _sum(self, term: Array) -> Array:
        tensor = torch.from_numpy(term).to("cuda" if self._on_gpu else "cpu")
        limit = dist.AllreduceOptions()
        limit.timeout = timedelta(seconds=self.timeout)
        try:
            self._group.allreduce([tensor], limit).wait()
        except RuntimeError as error:
            raise RankError(f"rank {self.rank}: another rank died or did not answer ({error})") from error
        return tensor.numpy(force=True)

    def _check(self, part: Shard[Graph], inputs: Reference, tolerance: float) -> float:
        """Checks the whole block against float64, which takes all the ranks. Each part has passed alone."""
        y = self._run_together(self._part, list(inputs.rows))
        result = _JointReference(inputs, part, self._run_together).measure(y, tolerance)
        if not result.ok:
            raise AccuracyError(
                f"{inputs.graph.name}: over {self.ranks} ranks the error is {result.error:.2e} on "
                f"{inputs.label}, past the tolerance of {tolerance:g}"
            )
        return result.error

    def _run_together(self, part: Shard[Function], rows: list[Array], chosen: Array | None = None) -> Array:
        """Returns rank 0's result. The check branches on it, and every rank must make the same sums."""
        y = finish(part, self._sum(contribution(part, rows[0], chosen)), *rows)
        return self._sum(y if self.rank == 0 else np.zeros_like(y))


class _JointReference(Reference):
    """The usual accuracy rule, with each answer that it asks for computed by all the ranks."""

    def __init__(self, inputs: Reference, part: Shard[Graph], compute: Callable[..., Array]) -> None:
        super().__init__(inputs.graph, *inputs.rows)
        self.part, self.compute = part, compute
        if experts := part.experts:
            routes = [Route(experts.router.output, experts.rule, experts.bias)]
        else:
            routes = [node for node in part.partial.nodes if isinstance(node, Route)] if part.partial else []
        self.router = Reference(Graph(routes[0]), self.rows[0]) if routes else None

    @cached_property
    def exact(self) -> Array:
        return self._float64(slice(None))

    def _float64(self, tokens: slice, chosen: Array | None = None) -> Array:
        def meaning(graph: Graph) -> Function:
            given: dict[Node, Array] = {
                node: chosen for node in graph.nodes if isinstance(node, Route) and chosen is not None
            }
            return lambda *rows: outputs_of(graph, *rows, given=given)[0]

        rows = [each.astype(np.float64) for each in self.inputs(tokens)]
        return self.compute(self.part.map(meaning, meaning), rows, chosen)

    def _tied_answers(self, token: int) -> Iterator[Array]:
        for chosen in self.router._tied_answers(token) if self.router else ():
            yield self._float64(slice(token, token + 1), chosen)

    def _float32_outputs(self, token: int) -> Array:
        def rounded(graph: Graph) -> Function:
            """Returns a function that gives each row another of the graph's simulated float32 roundings."""

            def run(*rows: Array) -> Array:
                piece = Reference(graph, *rows)
                return np.stack([piece._float32_outputs(row)[row] for row in range(piece.tokens)])

            return run

        rows = np.full(ROUNDING_DRAWS, token)
        chosen = self.router.exact[rows] if self.router else None
        return self.compute(self.part.map(rounded, rounded), self.inputs(rows), chosen)


def _signatures(rows: Array) -> Array:
    """Returns a number for each token, which travels with the all-reduce to show whether inputs agree."""
    return rows @ _direction(rows.shape[-1])


@cache
def _direction(width: int) -> Array:
    return np.asarray(np.random.default_rng(0).standard_normal(width) / np.sqrt(width), np.float32)


def _world(timeout: timedelta) -> dist.ProcessGroup:
    if not dist.is_initialized():
        try:
            dist.init_process_group("gloo", timeout=timeout)
        except ValueError as error:
            raise InputError(
                f"no process group; start the script with torchrun, or pass group ({error})"
            ) from error
        except RuntimeError as error:
            raise RankError(f"the ranks did not all join ({error})") from error
    assert dist.group.WORLD
    return dist.group.WORLD


def _open(
    source: Source | Graph, layer: int | None, stack: str | None, revision: str | None
) -> tuple[Graph, Read]:
    """Returns the block, and a reader of parts of weights. Of a spec or checkpoint, nothing else is read."""
    if isinstance(source, Graph):
        return source, cut
    if source_kind(source) == "onnx":
        return load(source, layer, stack, revision), cut
    blueprint = open_block(source, layer, stack, revision)

    def read(weight: Weight, region: Region) -> Weight:
        return (
            blueprint.weight(weight.name, region) if weight.name in blueprint.tensors else cut(weight, region)
        )

    return blueprint.outline, read
