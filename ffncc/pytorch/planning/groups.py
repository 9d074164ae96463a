"""Groups of sites as subgraphs for the planner, and the check of a kernel against the code it replaces."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ffncc.hosts.budget import HOST_ROUNDING
from ffncc.hosts.subgraph import Subgraph
from ffncc.ir import Graph
from ffncc.ir.probes import probes
from ffncc.pytorch.finding.sites import Site
from ffncc.pytorch.planning import gpu
from ffncc.pytorch.running.launcher import Launcher, OutputLauncher, SharedOutputs
from ffncc.runtime.compiled import Compiled
from ffncc.support.errors import AccuracyError, InputError
from ffncc.support.options import Options


@dataclass(frozen=True, eq=False)
class SiteGroup:
    """The sites that one kernel serves: one, or dense layers that read the same input, as q, k and v do."""

    sites: Sequence[Site]
    subgraph: Subgraph

    @classmethod
    def of(cls, sites: Sequence[Site], settings: Mapping[str, Any], decodes: bool) -> "SiteGroup":
        device = sites[0].device
        on_gpu = gpu.is_gpu(device)
        target = settings.get("target", "cuda" if on_gpu else "native")
        if (target.lower() == "cuda") != on_gpu:
            raise InputError(
                f"target is {target!r}, but the model is on {device}; move it first, or leave out target"
            )
        options = Options.parse({**settings, "target": target}).for_block()
        graph = _side_by_side([site.graph for site in sites])
        scope = partial(torch.cuda.device, device if on_gpu else -1)
        return cls(sites, Subgraph(graph, options, scope, decodes))

    def launchers(self, block: Compiled) -> dict[Site, Launcher]:
        device, threads = self.sites[0].device, self.subgraph.options.threads
        if len(self.sites) == 1:
            return {self.sites[0]: Launcher(block, device, threads)}
        shared = SharedOutputs(Launcher(block, device, threads))
        return {site: OutputLauncher(shared, at, site.graph.name) for at, site in enumerate(self.sites)}


def _side_by_side(graphs: Sequence[Graph]) -> Graph:
    if len(graphs) == 1:
        return graphs[0]
    inputs, names = list(graphs[0].inputs.values()), [graph.name for graph in graphs]
    name = "+".join([names[0], *(other.rpartition(".")[2] for other in names[1:])])
    return Graph([graph.reading(inputs)[graph.output] for graph in graphs], name, inputs)


def check_kernel(site: Site, launcher: Launcher, subgraph: Subgraph) -> None:
    """Raises unless the kernel agrees with the site's code, on the subgraph's real inputs if it has any."""
    rows = subgraph.rows()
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
    """Gives the worst token's relative error, where none counts as smaller than the mean token."""
    if y.shape != expected.shape:
        return float("inf")
    distances, sizes = (y.double() - expected.double()).norm(dim=-1), expected.double().norm(dim=-1)
    return float(torch.where(distances == 0, 0, distances / sizes.clamp(min=sizes.mean())).max())
