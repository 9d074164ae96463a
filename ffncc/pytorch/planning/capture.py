"""Captures the real inputs of one layer's block, by running its transformers model on text.

The block is found by its numbers, so no family's names are needed: a module holds its first matrix, and one
of the values that modules got just before is what the block's norm turns into that module's input.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from ffncc.hosts.subgraph import Rows
from ffncc.hosts.text import PaddedBatch
from ffncc.ir import Array, Graph
from ffncc.ir.reference import evaluate
from ffncc.pytorch.code.modules import is_transformers_model
from ffncc.pytorch.planning.sample import Widened, as_input_error
from ffncc.support.errors import UnsupportedError

_RECENT = 32  # inputs of modules that are kept. A parallel block has its attention among them.
_CLOSE = 1e-3  # relative distance: far above float32's rounding, and far below that of another value


def open_model(source: str, revision: str | None) -> nn.Module:
    transformers.logging.set_verbosity_error()  # A head's weights go unused.
    transformers.logging.disable_progress_bar()
    with as_input_error("loading the whole model", f"{source}: transformers cannot load it"):
        model = transformers.AutoModel.from_pretrained(source, revision=revision, trust_remote_code=False)
    return model.eval()  # type: ignore[no-any-return]


def capture(model: Any, graph: Graph, layer: int, batch: PaddedBatch) -> Rows:
    """Gives the block's inputs, with one row for each of the batch's tokens."""
    first = graph.matmuls[0].x
    rows = [m.w.dense(np.float32, (*[0] * (m.w.values.ndim - 2), 0)) for m in graph.matmuls if m.x is first]
    owners = [module for module in model.modules() if any(_holds(module, row) for row in rows)]
    if not owners:
        raise UnsupportedError(
            f"{graph.name}: no module of the model that transformers loads has its weights"
        )
    listener = _Listener(graph, torch.from_numpy(batch.mask).bool(), _earlier_calls(model.config, layer))
    towers = [m for m in model.modules() if is_transformers_model(m) and owners[0] in m.modules()]
    has_types = getattr(model.config, "type_vocab_size", 0) > 1
    names = ["input_ids", "attention_mask", *["token_type_ids"] * has_types]
    feeds = {name: torch.from_numpy(ids) for name, ids in batch.feeds(names).items()}
    if model.config.is_encoder_decoder:
        towers, feeds = [model], feeds | {"decoder_input_ids": feeds["input_ids"]}
    problem = f"{graph.name}: its model does not run on text alone"
    failing = as_input_error("running the model", problem, "; give --sample")
    with failing, ExitStack() as hooks, torch.no_grad(), Widened(), suppress(_Found):
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(listener.enter, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(listener.leave))
        for module in owners:
            hooks.enter_context(module.register_forward_pre_hook(listener.recognize))
        towers[-1](**feeds)
        raise UnsupportedError(f"{graph.name}: the text never reaches it in a form that ffncc knows")
    return listener.rows


def _earlier_calls(config: Any, layer: int) -> int:
    """Counts the earlier layers that use this layer's modules, as ALBERT's do, in groups."""
    groups = getattr(config, "num_hidden_groups", None)
    group_of = [at * groups // config.num_hidden_layers for at in range(layer + 1)] if groups else [0]
    return group_of.count(group_of[-1]) - 1


def _holds(module: nn.Module, row: Array) -> bool:
    wanted = torch.tensor(row)
    return any(
        line.shape == wanted.shape and torch.equal(line.float(), wanted)
        for matrix in module.parameters(recurse=False)
        if matrix.ndim == 2
        for line in (matrix[0], matrix[:, 0])
    )


class _Found(Exception):
    """Stops the model once the inputs are captured."""


class _Listener:
    """The hooks that follow the modules' inputs until they meet the block's, after `skipped` calls of it."""

    def __init__(self, graph: Graph, mask: Tensor, skipped: int) -> None:
        self.graph, self.mask, self.skipped = graph, mask, skipped
        self.start = Graph(graph.matmuls[0].x)  # the block, as far as the input of its first matrix
        self.recent: deque[Array] = deque(maxlen=_RECENT)
        self.running: list[Array | None] = []  # the input of each module that has not returned
        self.depth = 0  # of the layer, among those
        self.rows: Rows = {}

    def _tokens(self, values: Any) -> Iterator[Array]:
        width = self.graph.d_model
        for x in values:
            is_tokens = isinstance(x, Tensor) and x.is_floating_point() and x.shape[-1:] == (width,)
            if is_tokens and x.numel() == self.mask.numel() * width:
                yield x.reshape(*self.mask.shape, -1)[self.mask].float().numpy()

    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self.running.append(x := next(self._tokens([*args, *kwargs.values()]), None))
        if x is not None:
            self.recent.append(x)

    def recognize(self, module: nn.Module, args: Any) -> None:
        if self.rows or (wanted := self.running[-1]) is None:
            return
        if self.skipped:
            self.skipped -= 1
            return
        distances = [np.linalg.norm(evaluate(self.start, x) - wanted) for x in self.recent]
        if not min(distances) <= _CLOSE * np.linalg.norm(wanted):
            return
        x = self.rows["x"] = self.recent[int(np.argmin(distances))]
        if not self.graph.has_residual_input:
            raise _Found
        self.depth = max(
            at for at, given in enumerate(self.running) if given is not None and np.array_equal(given, x)
        )

    def leave(self, module: nn.Module, args: Any, output: Any) -> None:
        self.running.pop()
        if self.rows and len(self.running) == self.depth:
            # A parallel block adds its FFN to the residual, and that is its layer's result.
            y, x = next(self._tokens(output if isinstance(output, tuple) else [output])), self.rows["x"]
            self.rows["residual"] = y - evaluate(self.graph, x, np.zeros_like(x), dtype=np.float32)
            raise _Found
