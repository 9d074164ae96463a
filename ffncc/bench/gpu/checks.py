"""The GPU suite's steps. Each raises if it fails, and otherwise says what it saw."""

import copy
import functools
import math
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.dlpack import from_dlpack

import ffncc
from ffncc.bench.gpu import shipped, timing
from ffncc.bench.gpu.block import GpuBlock
from ffncc.support.errors import AccuracyError

MODEL_WIDTHS = (64, 192)
_TOKENS = 37
_STREAMS = 4
_DELAY_CLOCKS = 50_000_000  # tens of milliseconds: ample for work on a wrong stream to get ahead
_HOST_CALLS, _HOST_ROUNDS = 100, 15  # so few calls that the driver's queue never fills

_block = functools.lru_cache(1)(GpuBlock)  # A block's steps follow each other.


def numbers(folder: Path) -> str:
    return _block(folder).check_every_candidate()


def race(folder: Path, tokens: int, tune_seconds: float, mode: str, rounds: int) -> dict[str, Any]:
    return _block(folder).race(tokens, tune_seconds, mode, rounds)


def dlpack(folder: Path) -> str:
    """Checks that tensors from DLPack or CuPy, and unaligned ones, give the bits of a plain one."""
    inputs = (block := _block(folder)).tensors(_TOKENS)
    expected = block.require_right(block.compiled(*inputs), "PyTorch tensors")
    shifted = [torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x) for x in inputs]
    _require_equal(block.compiled(*map(from_dlpack, inputs)), expected, "a tensor from DLPack")
    _require_equal(block.compiled(*shifted), expected, "an unaligned tensor")
    try:
        import cupy
    except ImportError:
        return "PyTorch tensors pass; CuPy is not installed"

    wide = [x.float() for x in inputs]  # Not every release of CuPy has bfloat16.
    found = from_dlpack(block.compiled(*map(cupy.from_dlpack, wide)))
    _require_equal(found, block.compiled(*wide), "a CuPy array")
    return "PyTorch and CuPy tensors pass"


def streams(folder: Path) -> str:
    """Checks calls whose input is written late, on its own stream, by a thread that has never used CUDA."""
    inputs = (block := _block(folder)).tensors(_TOKENS)
    blanks = [[torch.zeros_like(x) for x in inputs] for _ in range(_STREAMS)]
    torch.cuda.synchronize()

    def late(blank: list[Tensor]) -> Tensor:
        with torch.cuda.stream(torch.cuda.Stream()):  # type: ignore[no-untyped-call]
            torch.cuda._sleep(_DELAY_CLOCKS)  # type: ignore[no-untyped-call]
            y: Tensor = block.compiled(*map(Tensor.copy_, blank, inputs))
            return y

    with ThreadPoolExecutor(_STREAMS) as pool:
        outputs = list(pool.map(late, blanks))
    torch.cuda.synchronize()
    for y in outputs:
        block.require_right(y, "a side stream")
    return f"{_STREAMS} streams and threads at once"


def graphs(folder: Path) -> str:
    inputs = (block := _block(folder)).tensors(_TOKENS)
    held = [torch.zeros_like(x) for x in inputs]
    replay, output = timing.capture(lambda: block.compiled(*held))
    for place, x in zip(held, inputs, strict=True):
        place.copy_(x)
    for _ in range(2):
        output.fill_(math.nan)
        replay()
        block.require_right(output, "a replayed graph")
    return "two replays on new inputs"


def host_time(folder: Path) -> str:
    inputs, times = (block := _block(folder)).tensors(1), []
    for _ in range(_HOST_ROUNDS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(_HOST_CALLS):
            y = block.compiled(*inputs)
        times.append((time.perf_counter() - start) / _HOST_CALLS)
    block.require_right(y, "a repeated call")
    return f"{statistics.median(times) * 1e6:.1f} µs of host time for a call"


def saved(path: Path) -> str:
    report = ffncc.load_compiled(path).report
    return "; ".join([f"error {report.error:.1e}", *report.notes])


class _Gated(nn.Module):
    def __init__(self, d_model: int, d_ff: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(d_model)
        self.gate, self.up = nn.Linear(d_model, d_ff, bias=False), nn.Linear(d_model, d_ff, bias=False)
        self.down = nn.Linear(d_ff, d_model, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        normal = self.norm(x)
        y: Tensor = x + self.down(nn.functional.silu(self.gate(normal)) * self.up(normal))
        return y


def small_model(dtype: str) -> nn.Module:
    """Makes a model of two blocks and a head, with seeded weights."""
    torch.manual_seed(0)
    model: nn.Module = _Model(*MODEL_WIDTHS).to(getattr(torch, dtype))
    return model.eval()


class _Model(nn.Module):
    def __init__(self, d_model: int, d_ff: int) -> None:
        super().__init__()
        self.layers = nn.ModuleDict({name: _Gated(d_model, d_ff) for name in ("first", "second")})
        self.head = nn.Linear(d_model, d_model)

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers.values():
            x = layer(x).cumsum(-2) / 2  # Something that mixes tokens, as attention does.
        y: Tensor = self.head(x)
        return y


def accelerate(dtype: str, tune_seconds: float) -> str:
    original = small_model(dtype).to(timing.DEVICE)
    model = ffncc.accelerate(copy.deepcopy(original), backend=shipped.NAME, tune=tune_seconds)
    x = torch.randn(2, _TOKENS, MODEL_WIDTHS[0]).to(timing.DEVICE, getattr(torch, dtype))
    with torch.no_grad():
        exact = copy.deepcopy(original).double()(x.double())
        ours, theirs = (float((each(x) - exact).norm() / exact.norm()) for each in (model, original))
    figures = f"error {ours:.1e}, and PyTorch's own {theirs:.1e}"
    if not ours <= max(1.1 * theirs, 1e-5) or model.ffncc_report.paused:
        raise AccuracyError(f"the accelerated model has {figures}\n{model.ffncc_report!r}")
    return f"{figures}\n{model.ffncc_report!r}"


def _require_equal(found: Tensor, expected: Tensor, kind: str) -> None:
    if not torch.equal(found, expected):
        raise AccuracyError(f"{kind} gives other bits than a plain tensor")
