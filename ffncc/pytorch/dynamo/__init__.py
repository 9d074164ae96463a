"""The backend of `torch.compile(model, backend="ffncc")`, and all else that knows FX.

A graph's weights are among its arguments, and PyTorch guards only their shapes. So each call checks that they
are those that its kernels hold, and that the blocks which they joined may still run.
It may use `running` and what lies below that.
"""

import gc
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from ffncc.hosts.report import LOG
from ffncc.pytorch.dynamo.analysis import GraphInfo
from ffncc.pytorch.dynamo.rewrite import RewrittenGraph
from ffncc.pytorch.dynamo.rotary import move_rotations
from ffncc.pytorch.running.dispatch import is_transforming
from ffncc.pytorch.running.runner import Runner
from ffncc.pytorch.weights.aliases import ALIAS_WARNING
from ffncc.support.errors import InputError, needing_memory
from ffncc.support.machine import trim_heap
from ffncc.support.options import Options

_SETTINGS = ("backend", "target", "threads")


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Any:
    """Compiles one graph from Dynamo. `mode` is for PyTorch's own compiler, and changes nothing here."""
    if unknown := sorted((options or {}).keys() - set(_SETTINGS)):
        raise InputError(
            f"torch.compile: ffncc has no option {unknown[0]!r}, only {', '.join(_SETTINGS)}; "
            "for a tolerance, call ffncc.accelerate on the model first"
        )
    Options.parse(options or {})
    info = GraphInfo(module, example_inputs)
    if info.obstacle:
        LOG.warning("torch.compile leaves a graph as it is, as %s", info.obstacle)
        return module.forward
    move_rotations(info)
    return _CompiledGraph(info, dict(options or {})).run


class _CompiledGraph:
    """A graph that serves all modules of one class and shape. It is rewritten for the weights of each."""

    def __init__(self, info: GraphInfo, settings: dict[str, Any]) -> None:
        self.info, self.settings = info, settings
        self.places = [place for node, place in info.places.items() if node in info.stored]
        self._own: dict[object, RewrittenGraph] = {}

    def run(self, *args: Any) -> Any:
        if is_transforming():
            return self.info.module.forward(*args)
        # A rewritten graph refers to its blocks' modules, so they must be the ones to keep it.
        handle = self.info.first_handle
        graphs = self._own if handle is None else Runner.find(handle).rewritten.setdefault(self, {})
        graph = graphs.get(key := tuple([id(args[place]) for place in self.places]))
        if graph is None or not graph.holds(args):
            if graph is None and self.places:
                weakref.finalize(args[self.places[0]], _forget, weakref.ref(self), key).atexit = False
            graph = graphs[key] = self._rewrite(args)
        return graph.run(*args) if graph.may_run(args) else self.info.module.forward(*args)

    @needing_memory("compiling the graph")
    def _rewrite(self, args: Sequence[Any]) -> RewrittenGraph:
        with torch.inference_mode(False), torch.no_grad():
            graph = RewrittenGraph(self.info, args, self.settings)
        if not graph.note_weights(args):
            gc.collect()  # The partitioner's own views of the weights.
            if not graph.note_weights(args):
                LOG.warning(ALIAS_WARNING, "a weight")
        trim_heap()
        return graph


def _forget(graphs: "weakref.ref[_CompiledGraph]", key: object) -> None:
    if living := graphs():
        living._own.pop(key, None)
