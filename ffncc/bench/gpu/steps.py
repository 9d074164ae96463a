"""The steps of a first hour, in order, and the process that does them."""

import functools
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ffncc.bench.gpu import shape
from ffncc.bench.worker_main import reason_for
from ffncc.emit import is_emitted
from ffncc.support.errors import InputError

if TYPE_CHECKING:
    from ffncc.bench.gpu.block import GpuBlock

Outcome = dict[str, Any]  # with a `status`, a `detail`, and for a race its `cell`
_TENSOR_CHECKS = ("dlpack", "streams", "graphs", "host_time")


@dataclass(frozen=True)
class Settings:
    tune: float
    rounds: int
    compile_mode: str


@dataclass(frozen=True)
class Step:
    """`subject` is a block's folder, a saved file or a model's dtype. Only a race has `tokens`."""

    kind: str
    subject: Path
    tokens: int = 0

    @property
    def name(self) -> str:
        return f"{self.subject.name}: {self.kind.replace('_', ' ')}" + f" at {self.tokens} tokens" * bool(
            self.tokens
        )


def list_steps(roots: Sequence[Path], tokens: Sequence[int]) -> list[Step]:
    """The small checks, and then each raced block: its numbers, and its cells."""
    folders = [folder for root in roots for folder in (root, *sorted(root.glob("*/")))]
    shapes = {folder: shape.Shape.read(folder) for folder in folders if (folder / shape.FILE).exists()}
    ranked = sorted(shapes, key=lambda folder: shapes[folder].rank)
    emitted = list(filter(is_emitted, folders))
    if not ranked and not emitted:
        raise InputError(f"{roots[0]}: holds no block; write one there with --emit")
    checked = [folder for folder in ranked if not shapes[folder].is_raced]
    steps = [Step(kind, folder) for folder in checked for kind in ("numbers", *_TENSOR_CHECKS)]
    for saved in filter(Path.exists, (root / shape.SAVED for root in roots)):
        steps += [
            Step("saved", saved),
            *(Step("accelerate", Path(dtype)) for dtype in ("float32", "bfloat16")),
        ]
    for folder in (*emitted, *(folder for folder in ranked if shapes[folder].is_raced)):
        steps += _block_steps(folder, folder in emitted, tokens)
    return steps


def _block_steps(folder: Path, is_users: bool, tokens: Sequence[int]) -> Iterator[Step]:
    yield from (Step(kind, folder) for kind in ("numbers", *_TENSOR_CHECKS * is_users))
    yield from (Step("race", folder, count) for count in tokens)


def perform(step: Step, settings: Settings) -> Outcome:
    try:
        return {"status": "passed", **_perform(step, settings)}
    except Exception as error:
        return {"status": "failed", "detail": reason_for(error), "traceback": traceback.format_exc()}


def _perform(step: Step, settings: Settings) -> Outcome:
    import torch  # Only here, so that the process which keeps the results never touches the GPU.

    from ffncc.bench.gpu import checks

    match step.kind:
        case "saved":
            return {"detail": checks.saved(step.subject)}
        case "accelerate":
            return {"detail": checks.accelerate(getattr(torch, step.subject.name), settings.tune)}
        case "numbers":
            return {"detail": _block(step.subject).check_every_candidate()}
        case "race":
            return _block(step.subject).race(
                step.tokens, settings.tune, settings.compile_mode, settings.rounds
            )
    return {"detail": getattr(checks, step.kind)(_block(step.subject))}


@functools.lru_cache(1)
def _block(folder: Path) -> "GpuBlock":
    from ffncc.bench.gpu.block import GpuBlock

    return GpuBlock(folder)
