"""The backend of `torch.compile(model, backend="ffncc")`.

A graph's weights are among its arguments, and PyTorch guards only their shapes. So each call checks that they
are those that its kernels hold, and that the blocks which they joined may still run.
"""

import gc
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from ffncc.hosts.report import LOG
from ffncc.pytorch.dispatch import is_transforming
from ffncc.pytorch.dynamo.program import Program
from ffncc.pytorch.dynamo.rotary import move_rotations
from ffncc.pytorch.dynamo.survey import Survey
from ffncc.pytorch.memory import ALIAS_WARNING
from ffncc.pytorch.runner import Runner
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
    """`mode` is for PyTorch's own compiler, and changes nothing here."""
    if unknown := sorted((options or {}).keys() - set(_SETTINGS)):
        raise InputError(
            f"torch.compile: ffncc has no option {unknown[0]!r}, only {', '.join(_SETTINGS)}; "
            "for a tolerance, call ffncc.accelerate on the model first"
        )
    Options.parse(options or {})
    survey = Survey(module, example_inputs)
    if survey.obstacle:
        LOG.warning("torch.compile leaves a graph as it is, as %s", survey.obstacle)
        return module.forward
    move_rotations(survey)
    return _Programs(survey, dict(options or {})).run


class _Programs:
    """One graph serves all the modules of one class and shape. Each has a program, which ends with it."""

    def __init__(self, survey: Survey, settings: dict[str, Any]) -> None:
        self.survey, self.settings = survey, settings
        self.places = [place for node, place in survey.places.items() if node in survey.stored]
        self._own: dict[object, Program] = {}

    def run(self, *args: Any) -> Any:
        if is_transforming():
            return self.survey.module.forward(*args)
        # A program refers to its blocks' modules, so they must be the ones to keep it.
        handle = self.survey.first_handle
        programs = self._own if handle is None else Runner.find(handle).rewritten.setdefault(self, {})
        program = programs.get(key := tuple([id(args[place]) for place in self.places]))
        if program is None or not program.holds(args):
            if program is None and self.places:
                weakref.finalize(args[self.places[0]], _forget, weakref.ref(self), key).atexit = False
            program = programs[key] = self._made(args)
        return program.run(*args) if program.may_run(args) else self.survey.module.forward(*args)

    @needing_memory("compiling the graph")
    def _made(self, args: Sequence[Any]) -> Program:
        with torch.inference_mode(False), torch.no_grad():
            program = Program(self.survey, args, self.settings)
        if not program.seal(args):
            gc.collect()  # The cut's own views of the weights.
            if not program.seal(args):
                LOG.warning(ALIAS_WARNING, "a weight")
        trim_heap()
        return program


def _forget(programs: "weakref.ref[_Programs]", key: object) -> None:
    if living := programs():
        living._own.pop(key, None)
