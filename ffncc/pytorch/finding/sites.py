"""A place in a model where a compiled block can go."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch

from ffncc.ir import Graph
from ffncc.pytorch.code.block import BlockCode
from ffncc.pytorch.code.modules import Dtypes
from ffncc.pytorch.watching.conditions import Condition
from ffncc.pytorch.watching.watcher import Watcher
from ffncc.pytorch.weights.parameters import Slot, Views

Kind = Literal["ffn", "experts", "dense", "norm"]


@dataclass(frozen=True, eq=False)
class Site:
    """A place where `graph` can do the work of `code`. It holds the original weights, so nothing may keep it.

    `conditions` are what the code's patches rely on, beyond the state that the code reads.
    """

    kind: Kind
    graph: Graph
    slots: dict[Slot, Views]
    code: BlockCode
    conditions: Sequence[Condition] = ()

    @property
    def packed_slots(self) -> dict[Slot, Views]:
        return {slot: views for slot, views in self.slots.items() if not slot.is_tied}

    @property
    def device(self) -> torch.device:
        return next(iter(self.slots)).tensor.device

    @cached_property
    def dtype(self) -> torch.dtype:
        """The dtype of the site's inputs: that of the first matrix whose dtype its code can take."""
        dtypes = (slot.tensor.dtype for slot in sorted(self.slots, key=lambda slot: slot.tensor.ndim == 1))
        count = len(self.graph.inputs)
        return next(d for d in dtypes if isinstance(self.watcher.result_dtypes((d,) * count, None), tuple))

    @property
    def in_float32(self) -> BlockCode:
        """The site's code in float32 on the CPU, where that is never TF32."""
        return self.code.converted(lambda t: t.cpu().float() if t.is_floating_point() else t.cpu())

    @cached_property
    def watcher(self) -> Watcher:
        return self.watcher_for(tuple(slot.tensor.dtype for slot in self.slots))

    def watcher_for(self, weights: Dtypes) -> Watcher:
        widths = list(self.graph.ports.inputs.values())
        return Watcher(self.code, self.conditions, widths, self.device, weights)
