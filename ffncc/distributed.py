"""A block split over the ranks of a `torch.distributed` job."""

from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
import torch.distributed as dist

from ffncc.arrays import as_float32, like
from ffncc.check import CANCELLATION_FACTOR, Reference, token_errors, widths
from ffncc.compiler import compile
from ffncc.errors import AccuracyError, Error, InputError
from ffncc.frontends import Source, load, open_block, source_kind
from ffncc.ir import Array, Graph, Weight
from ffncc.ir.reference import evaluate
from ffncc.options import DEFAULT_TOLERANCE, Options
from ffncc.passes.shard import Function, Read, Region, Shard, Split, contribution, cut, finish, shard
from ffncc.planner.sample import reference_for
from ffncc.report import Report

# Ranks finish reading and compiling at different times, and the first one waits for the last.
DEFAULT_TIMEOUT_SECONDS = 300.0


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
            heavy = settings | {"sample": None if options.sample is None else inputs.x}
            light = settings | {"sample": None, "tolerance": min(options.tolerance, DEFAULT_TOLERANCE)}
            self._part = part.map(partial(self._compile, heavy), partial(self._compile, light))
        except Exception:
            with suppress(RankError):
                self._sum(np.ones(1))  # The others would wait for this rank if its caller lived on.
            raise
        if failures := int(self._sum(np.zeros(1))[0]):
            raise RankError(f"rank {self.rank}: {failures} of the other ranks could not build their part")
        self._widths = widths(graph)
        self.error = self._check(part, inputs, options.tolerance)

    def __call__(self, x: Any, residual: Any = None) -> Any:
        array = as_float32("x", x)
        y = self._compute(self._part, *self._widths.rows(array, residual))
        return like(x, y.reshape(*array.shape[:-1], self._part.width))

    def _compile(self, settings: dict[str, Any], graph: Graph) -> Function:
        compiled = compile(graph, **settings)
        self.reports.append(compiled.report)
        return compiled

    def _compute(self, part: Shard[Function], x: Array, residual: Array | None) -> Array:
        return finish(part, self._sum(contribution(part, x)), x, residual)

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
        """Each part has passed alone. This is the whole against float64, which no one rank could compute."""

        def errors_of(functions: Shard[Function]) -> Array:
            return token_errors(self._compute(functions, inputs.x, inputs.residual), exact)

        exact = self._compute(_reference(part, np.float64), inputs.x.astype(np.float64), inputs.residual)
        errors = errors_of(self._part)
        allowed = np.maximum(tolerance, CANCELLATION_FACTOR * errors_of(_reference(part, np.float32)))
        if not (errors <= allowed).all():
            raise AccuracyError(
                f"{inputs.graph.name}: over {self.ranks} ranks the error is {errors.max():.2e} on "
                f"{inputs.label}, past the tolerance of {tolerance:g}"
            )
        return float(errors.max())


def _reference(part: Shard[Graph], dtype: npt.DTypeLike) -> Shard[Function]:
    def meaning(graph: Graph) -> Function:
        return partial(evaluate, graph, dtype=dtype)

    return part.map(meaning, meaning)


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
    """The block, and a way to read a part of a weight. Of a spec or a checkpoint, nothing else is read."""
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
