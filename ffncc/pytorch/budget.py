"""A PyTorch model's side of the whole-model budget: running its sample with some kernels in."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ffncc.compiler.built import Built
from ffncc.hosts import budget
from ffncc.hosts.quality import Results, judge
from ffncc.hosts.subgraph import Subgraph
from ffncc.pytorch.build import Team
from ffncc.pytorch.code import StandIn
from ffncc.pytorch.dispatch import Dispatcher
from ffncc.pytorch.guard import Guard
from ffncc.pytorch.runner import Runner
from ffncc.pytorch.sample import is_narrow, run_sample
from ffncc.pytorch.sites import Site
from ffncc.support.errors import Error, InputError, raise_if_out_of_memory
from ffncc.support.progress import progress_bar


def spend(model: nn.Module, teams: Sequence[Team], sample: Any) -> budget.Outcome:
    """A 16-bit model is planned in float32, and measured once more as it really runs."""
    by_part, widened = {team.part: team for team in teams}, is_narrow(model)
    own = {site: site.guard for team in teams for site in team.sites}
    guards = {site: _in_float32(guard) for site, guard in own.items()} if widened else own

    def run(stand_ins: Mapping[Site, StandIn], widen: bool) -> Results:
        patches = [patch for site, stand_in in stand_ins.items() for patch in site.code.patches(stand_in)]
        return run_sample(model, sample, patches, widen)

    def runners(blocks: Mapping[Subgraph, Built], guards: Mapping[Site, Guard]) -> dict[Site, Dispatcher]:
        launchers = (
            pair for part, block in blocks.items() for pair in by_part[part].launchers(block).items()
        )
        return {site: Dispatcher(Runner(guards[site], launcher)) for site, launcher in launchers}

    with progress_bar("Running the sample", 1) as show:
        show(0, "")
        try:
            plain = run({}, False) if widened else None
            expected = run({t.sites[0]: _Recorder(t.sites[0].guard, t.part) for t in teams}, widened)
        except Error:
            raise
        except Exception as error:
            raise_if_out_of_memory(error, "running the sample")
            cause = f"{type(error).__name__}: {error}"
            raise InputError(f"sample: the model does not run on it ({cause})") from error
    outcome = budget.spend(list(by_part), expected, lambda blocks: run(runners(blocks, guards), widened))
    if plain is None:
        return outcome
    quality = judge(run(runners(outcome.blocks, own), False), expected)
    quality = dataclasses.replace(quality, plain_error=judge(plain, expected).error)
    return dataclasses.replace(outcome, quality=quality)


def _in_float32(guard: Guard) -> Guard:
    return Guard(guard.code, guard.widths, guard.device, (torch.float32,))


class _Recorder:
    """Shows a part the inputs that its kernel would get, and leaves the work to the model's code."""

    def __init__(self, guard: Guard, part: Subgraph) -> None:
        self.guard, self.part = guard, part

    def admits(self, inputs: Sequence[Tensor]) -> bool:
        return self.guard.facts.broken() is None and all(isinstance(x, Tensor) for x in inputs)

    def attempt(self, inputs: Sequence[Tensor]) -> None:
        if self.admits(inputs):
            dense = [torch.cat(x.unbind()) if x.is_nested else x for x in inputs]
            columns = (x.expand(*x.shape[:-1], n) for x, n in zip(dense, self.guard.widths, strict=True))
            self.part.record(*(x.float().numpy(force=True) for x in columns))

    def decline(self, cause: str) -> None:
        """A call that the kernel would not get says nothing about its inputs."""
