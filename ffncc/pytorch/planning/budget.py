"""Runs a PyTorch model's sample with some kernels in, for the whole-model budget."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ffncc.compiler.budget.quality import Comparison, Results
from ffncc.compiler.built import Built
from ffncc.hosts import budget
from ffncc.hosts.outputs import Padding
from ffncc.hosts.subgraph import Subgraph
from ffncc.pytorch.code.block import StandIn
from ffncc.pytorch.finding.sites import Site
from ffncc.pytorch.planning.examples import padding_of, split_sample
from ffncc.pytorch.planning.groups import SiteGroup
from ffncc.pytorch.planning.sample import as_input_error, is_narrow, run_sample
from ffncc.pytorch.running.dispatch import Dispatcher
from ffncc.pytorch.running.runner import Runner
from ffncc.pytorch.watching.watcher import Watcher
from ffncc.support.errors import InputError
from ffncc.support.options import Options
from ffncc.support.progress import progress_bar


def spend(model: nn.Module, groups: Sequence[SiteGroup], options: Options) -> budget.Outcome:
    """Shares the limit among the groups. A 16-bit model is planned in float32, then measured as it is."""
    by_subgraph, is_16_bit = {group.subgraph: group for group in groups}, is_narrow(model)
    own = {site: site.watcher for group in groups for site in group.sites}
    wide = {site: site.watcher_for((torch.float32,)) for site in own} if is_16_bit else own

    def run(stand_ins: Mapping[Site, StandIn], widen: bool, piece: Any) -> Results:
        patches = [patch for site, stand_in in stand_ins.items() for patch in site.code.patches(stand_in)]
        return run_sample(model, piece, patches, widen)

    def exactly(piece: Any, recorders: Mapping[Site, StandIn] = {}, widen: bool = is_16_bit) -> Results:
        with as_input_error("running the sample", "sample: the model does not run on it"):
            return run(recorders, widen, piece)

    def runs(piece: Any) -> bool:
        with suppress(InputError):
            return bool(exactly(piece))
        return False

    def install(blocks: Mapping[Subgraph, Built], widen: bool = is_16_bit) -> Callable[[Any], Results]:
        watchers = wide if widen else own
        launchers = (pair for key in blocks for pair in by_subgraph[key].launchers(blocks[key]).items())
        return partial(
            run, {site: Dispatcher(Runner(watchers[site], each)) for site, each in launchers}, widen
        )

    sample = split_sample(model, options, runs)
    with progress_bar("Running the sample", len(sample.calibration)) as show:
        for done, piece in enumerate(sample.calibration):
            show(done, "")
            padding = padding_of(piece)
            exactly(piece, {g.sites[0]: _Recorder(g.sites[0].watcher, g.subgraph, padding) for g in groups})
    outcome = budget.spend(list(by_subgraph), sample, options, exactly, install)
    if not is_16_bit:
        return outcome
    real, plain, accelerated = Comparison(), Comparison(), install(outcome.blocks, False)
    for piece in sample.pieces:
        real += Comparison([(accelerated(piece), expected := exactly(piece))])
        plain += Comparison([(exactly(piece, {}, False), expected)])
    quality = dataclasses.replace(real.quality(), plain_error=plain.quality().error)
    return dataclasses.replace(outcome, quality=quality)


class _Recorder:
    """The stand-in that shows a subgraph its inputs, and leaves the work to the model's code."""

    def __init__(self, watcher: Watcher, subgraph: Subgraph, padding: Padding | None) -> None:
        self.watcher, self.subgraph, self.padding = watcher, subgraph, padding

    def admits(self, inputs: Sequence[Tensor]) -> bool:
        return self.watcher.conditions.broken() is None and all(isinstance(x, Tensor) for x in inputs)

    def attempt(self, inputs: Sequence[Tensor]) -> None:
        if self.admits(inputs):
            dense = [torch.cat(x.unbind()) if x.is_nested else x for x in inputs]
            columns = (x.expand(*x.shape[:-1], n) for x, n in zip(dense, self.watcher.widths, strict=True))
            self.subgraph.record(*(x.float().numpy(force=True) for x in columns), padding=self.padding)

    def decline(self, cause: str) -> None:
        """Records nothing, since the kernel would not get this call."""
