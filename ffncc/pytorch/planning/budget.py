"""Runs a PyTorch model's sample with some kernels in, for the whole-model budget."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ffncc.compiler.built import Built
from ffncc.hosts import budget
from ffncc.hosts.quality import Results, judge
from ffncc.hosts.subgraph import Subgraph
from ffncc.pytorch.code.block import StandIn
from ffncc.pytorch.finding.sites import Site
from ffncc.pytorch.planning.groups import SiteGroup
from ffncc.pytorch.planning.sample import as_input_error, is_narrow, run_sample
from ffncc.pytorch.running.dispatch import Dispatcher
from ffncc.pytorch.running.runner import Runner
from ffncc.pytorch.watching.watcher import Watcher
from ffncc.support.progress import progress_bar


def spend(model: nn.Module, groups: Sequence[SiteGroup], sample: Any) -> budget.Outcome:
    """Shares the tolerance among the groups. A 16-bit model is planned in float32, then measured as it is."""
    by_subgraph, is_16_bit = {group.subgraph: group for group in groups}, is_narrow(model)
    own = {site: site.watcher for group in groups for site in group.sites}
    wide = {site: site.watcher_for((torch.float32,)) for site in own} if is_16_bit else own

    def run(stand_ins: Mapping[Site, StandIn], widen: bool) -> Results:
        patches = [patch for site, stand_in in stand_ins.items() for patch in site.code.patches(stand_in)]
        return run_sample(model, sample, patches, widen)

    def run_kernels(blocks: Mapping[Subgraph, Built], widen: bool) -> Results:
        watchers = wide if widen else own
        launchers = (pair for key in blocks for pair in by_subgraph[key].launchers(blocks[key]).items())
        return run({site: Dispatcher(Runner(watchers[site], each)) for site, each in launchers}, widen)

    failing = as_input_error("running the sample", "sample: the model does not run on it")
    with progress_bar("Running the sample", 1) as show, failing:
        show(0, "")
        plain = run({}, False) if is_16_bit else None
        expected = run({g.sites[0]: _Recorder(g.sites[0].watcher, g.subgraph) for g in groups}, is_16_bit)
    outcome = budget.spend(list(by_subgraph), expected, lambda blocks: run_kernels(blocks, is_16_bit))
    if plain is None:
        return outcome
    quality = judge(run_kernels(outcome.blocks, False), expected)
    quality = dataclasses.replace(quality, plain_error=judge(plain, expected).error)
    return dataclasses.replace(outcome, quality=quality)


class _Recorder:
    """The stand-in that shows a subgraph its inputs, and leaves the work to the model's code."""

    def __init__(self, watcher: Watcher, subgraph: Subgraph) -> None:
        self.watcher, self.subgraph = watcher, subgraph

    def admits(self, inputs: Sequence[Tensor]) -> bool:
        return self.watcher.conditions.broken() is None and all(isinstance(x, Tensor) for x in inputs)

    def attempt(self, inputs: Sequence[Tensor]) -> None:
        if self.admits(inputs):
            dense = [torch.cat(x.unbind()) if x.is_nested else x for x in inputs]
            columns = (x.expand(*x.shape[:-1], n) for x, n in zip(dense, self.watcher.widths, strict=True))
            self.subgraph.record(*(x.float().numpy(force=True) for x in columns))

    def decline(self, cause: str) -> None:
        """Records nothing, since the kernel would not get this call."""
