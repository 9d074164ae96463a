"""Sites as parts for the planner, and checking a kernel against the code that it replaces."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ffncc.hosts.budget import HOST_ROUNDING
from ffncc.hosts.subgraph import Subgraph
from ffncc.ir import Graph
from ffncc.ir.probes import probes
from ffncc.pytorch import gpu
from ffncc.pytorch.launcher import Launcher, Share, Spares
from ffncc.pytorch.sites import Site
from ffncc.runtime.compiled import Compiled
from ffncc.support.errors import AccuracyError, InputError
from ffncc.support.options import Options


@dataclass(frozen=True, eq=False)
class Team:
    """The sites that one kernel serves: one, or dense layers that read the same input, as q, k and v do."""

    sites: Sequence[Site]
    part: Subgraph

    @classmethod
    def of(cls, sites: Sequence[Site], settings: Mapping[str, Any], decodes: bool) -> "Team":
        device = sites[0].device
        on_gpu = gpu.is_gpu(device)
        target = settings.get("target", "cuda" if on_gpu else "native")
        if (target.lower() == "cuda") != on_gpu:
            raise InputError(
                f"target is {target!r}, but the model is on {device}; move it first, or leave out target"
            )
        options = dataclasses.replace(Options.parse({**settings, "target": target}), sample=None)
        graph = _side_by_side([site.graph for site in sites])
        return cls(
            sites, Subgraph(graph, options, partial(torch.cuda.device, device if on_gpu else -1), decodes)
        )

    def launchers(self, block: Compiled) -> dict[Site, Launcher]:
        device, threads = self.sites[0].device, self.part.options.threads
        if len(self.sites) == 1:
            return {self.sites[0]: Launcher(block, device, threads)}
        spares = Spares(Launcher(block, device, threads))
        return {site: Share(spares, place, site.graph.name) for place, site in enumerate(self.sites)}


def _side_by_side(graphs: Sequence[Graph]) -> Graph:
    if len(graphs) == 1:
        return graphs[0]
    inputs, names = list(graphs[0].inputs.values()), [graph.name for graph in graphs]
    name = "+".join([names[0], *(other.rpartition(".")[2] for other in names[1:])])
    return Graph([graph.reading(inputs)[graph.output] for graph in graphs], name, inputs)


def check(site: Site, launcher: Launcher, part: Subgraph) -> None:
    """On the part's real inputs, if it has any."""
    rows = part.rows()
    tables = rows.values() if rows else probes(site.graph.ports)
    inputs = [torch.tensor(table[None], dtype=torch.float32, device="cpu") for table in tables]
    outputs = launcher.launch([x.to(site.device) for x in inputs], [torch.float32])
    error = max(
        _disagreement(y.cpu(), expected)
        for y, expected in zip(outputs, site.in_float32.run(inputs), strict=True)
    )
    if not error <= launcher.compiled.options.tolerance + HOST_ROUNDING:
        raise AccuracyError(
            f"{site.graph.name}: the compiled block differs by {error:.2e} from the module itself"
        )


def _disagreement(y: torch.Tensor, expected: torch.Tensor) -> float:
    """The worst token's relative error, where none counts as smaller than the mean token."""
    if y.shape != expected.shape:
        return float("inf")
    distances, sizes = (y.double() - expected.double()).norm(dim=-1), expected.double().norm(dim=-1)
    return float(torch.where(distances == 0, 0, distances / sizes.clamp(min=sizes.mean())).max())
