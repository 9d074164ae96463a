"""Lists the GPU suite's steps in order, and performs one."""

import traceback
from collections.abc import Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from ffncc.bench.gpu import shape
from ffncc.bench.worker_main import reason_for
from ffncc.emit.reading import is_emitted
from ffncc.support.errors import InputError

Outcome = dict[str, Any]  # with a `status`, a `detail`, and for a race its `cell`
# By a step's name: a function of `checks`, and its arguments. Only the worker imports that, and so PyTorch.
Steps = dict[str, tuple[Any, ...]]
_BLOCK_CHECKS = ("numbers", "dlpack", "streams", "graphs", "host_time")


def list_steps(roots: Sequence[Path], tokens: Sequence[int], tune: float, mode: str, rounds: int) -> Steps:
    """Lists the small checks, and then for each raced block a check of its numbers, and its races."""
    folders = [folder for root in roots for folder in (root, *sorted(root.glob("*/")))]
    blocks = {folder: shape.SuiteBlock.read(folder) for folder in folders if (folder / shape.FILE).exists()}
    ranked = sorted(blocks, key=lambda folder: blocks[folder].rank)
    emitted = list(filter(is_emitted, folders))
    if not ranked and not emitted:
        raise InputError(f"{roots[0]}: holds no block; write one there with --emit")
    names = [folder.name for folder in {*ranked, *emitted}]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise InputError(f"two blocks' folders are named {twice}, and would share results; rename one")
    steps: Steps = {}

    def add_block(folder: Path, checks: Sequence[str], counts: Sequence[int]) -> None:
        for check in checks:
            steps[f"{folder.name}: {check.replace('_', ' ')}"] = check, folder
        for count in counts:
            steps[f"{folder.name}: race at {count} tokens"] = "race", folder, count, tune, mode, rounds

    for folder in (folder for folder in ranked if not blocks[folder].is_raced):
        add_block(folder, _BLOCK_CHECKS, ())
    for saved in filter(Path.exists, (root / shape.SAVED for root in roots)):
        steps[f"{saved.name}: saved"] = "saved", saved
        steps.update({f"{dtype}: accelerate": ("accelerate", dtype, tune) for dtype in shape.MODEL_DTYPES})
    for folder in (*emitted, *(folder for folder in ranked if blocks[folder].is_raced)):
        add_block(folder, _BLOCK_CHECKS if folder in emitted else ("numbers",), tokens)
    return steps


def perform(check: str, *arguments: object) -> Outcome:
    try:
        found = resolve_name(f"{__package__}.checks:{check}")(*arguments)
        return {"status": "passed"} | ({"detail": found} if isinstance(found, str) else found)
    except Exception as error:
        return {"status": "failed", "detail": reason_for(error), "traceback": traceback.format_exc()}
