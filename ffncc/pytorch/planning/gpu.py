"""Rejects the blocks on a GPU that are no faster than their modules, or in 16 bits less accurate."""

import time
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from ffncc.backend import NarrowKernel
from ffncc.cache import digest
from ffncc.ir.probes import probes
from ffncc.ir.record import to_record
from ffncc.pytorch.finding.sites import Site
from ffncc.pytorch.running.dispatch import Dispatcher
from ffncc.pytorch.running.runner import Runner
from ffncc.runtime.compiled import Compiled
from ffncc.runtime.narrow import NarrowProbes
from ffncc.runtime.probes import relative_errors
from ffncc.support.arrays import Array, side_by_side
from ffncc.tuning.paired_times import PairedTimes

# Unless `tokens` is given, a block must serve decoding, a short prompt and a batch.
DEFAULT_TOKENS = (1, 128, 2048)
_CALLS_TIMED = 8  # in a row, so that the host's time counts only where the GPU has to wait for it


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def narrow_dtype(site: Site, compiled: Compiled) -> str | None:
    """Gives the dtype of the model's tensors, if the block has a 16-bit program for them."""
    if not isinstance(compiled.kernel, NarrowKernel):
        return None
    dtype = str(site.dtype).removeprefix("torch.")
    return dtype if dtype in compiled.kernel.adopted else None


def rejected_blocks(runners: Mapping[Site, Runner], tokens: int | None) -> dict[Site, str]:
    """Gives the GPU's blocks that should not replace their code, each with the reason."""
    timed: dict[str, str | None] = {}  # Layers that are alike get one verdict.
    found = {}
    for site, runner in runners.items():
        if is_gpu(site.device):
            report = runner.launcher.compiled.report
            kinds = [type(root).__qualname__ for root in site.code.roots]
            key = digest(to_record(site.graph), kinds, list(report.precisions.values()), report.schedule)
            if key not in timed:
                timed[key] = _if_not_faster(site, runner, (tokens,) if tokens else DEFAULT_TOKENS)
            if reason := timed[key] or _if_less_accurate(site, runner):
                found[site] = reason
    return found


def seconds(call: Callable[[], object], device: torch.device) -> float:
    torch.cuda.synchronize(device)
    start = time.perf_counter()
    for _ in range(_CALLS_TIMED):
        call()
    torch.cuda.synchronize(device)
    return (time.perf_counter() - start) / _CALLS_TIMED


def _if_not_faster(site: Site, runner: Runner, counts: tuple[int, ...]) -> str | None:
    """Gives the reason to reject a kernel, unless it wins at some token count and loses at none."""
    rivals, has_won = (site.code.converted(Tensor.detach).run, Dispatcher(runner).attempt), False
    generator = torch.Generator().manual_seed(0)
    for count in counts:
        rows = (torch.randn(1, count, width, generator=generator) for width in site.watcher.widths)
        inputs = [x.to(site.device, site.dtype) for x in rows]
        timers = [partial(seconds, partial(run, inputs), site.device) for run in rivals]
        for timer in timers:
            timer()
        paired = PairedTimes()
        while not (paired.won or paired.lost):
            order = -1 if len(paired.pairs) % 2 else 1
            theirs, ours = [timer() for timer in timers[::order]][::order]
            paired.pairs.append((theirs, ours))
        if paired.speedup < 1:
            figure = f"{1 / paired.speedup:.2f} times as long at {count} tokens"
            return f"its own code is faster on this GPU: ours takes {figure}"
        has_won |= paired.won
    return None if has_won else "its own code is as fast on this GPU"


def _if_less_accurate(site: Site, runner: Runner) -> str | None:
    """Gives the reason to reject a kernel that is further than its module from float32 on the CPU."""
    if site.dtype == torch.float32:
        return None
    ports, tolerance = site.graph.ports, runner.launcher.compiled.options.tolerance
    inputs = [torch.tensor(rows[None]).to(site.device, site.dtype) for rows in probes(ports)]

    def table(outputs: list[Tensor]) -> Array:
        return side_by_side([y[0].double().numpy(force=True) for y in outputs])

    exact = table(site.in_float32.run([x.cpu().float() for x in inputs]))
    own = site.code.converted(Tensor.detach).run(inputs)
    theirs = relative_errors(table(own), exact, ports)
    sound = torch.tensor(theirs).isfinite().all(-1).numpy()
    if not sound.any():
        return f"its results for the probes overflow {site.dtype}"
    ours = table(runner.launcher.launch(inputs, [y.dtype for y in own]))
    contract = NarrowProbes((), exact[sound], theirs[sound])
    error, passed = contract.measure(lambda: [ours[sound]], ports, tolerance)
    reason = f"ours has an error of {error:.1e} in {site.dtype}, and is less accurate than its own code"
    return None if passed else reason
