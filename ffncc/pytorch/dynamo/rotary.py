"""Rotary position embeddings, moved from the heads back onto the rows that a kernel computes.

For one token, the fourteen small operations that they take in each layer cost a third as much as its weights.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from ffncc.frontends import terms
from ffncc.frontends.terms.shapes import rearranged
from ffncc.pytorch.dynamo.effects import example
from ffncc.pytorch.dynamo.survey import Survey, is_plain, leading, size_of


def rotated(rows: Tensor, cos: Tensor, sin: Tensor, head: int) -> Tensor:
    """The other operands are from `tiled`."""
    return rows * cos + torch.unflatten(rows, -1, (-1, 2, head // 2)).flip(-2).flatten(-3) * sin


def translate_rotated(rows: terms.Tensor, cos: terms.Tensor, sin: terms.Tensor, head: int) -> terms.Tensor:
    return rows * cos + rearranged(rows, -1, lambda at: at.reshape(-1, 2, head // 2)[:, ::-1].ravel()) * sin


def tiled(table: Tensor, batch: int, heads: int, is_sine: bool) -> Tensor:
    """From (1 or batch, tokens, head) to a row for each token. A sine's first halves change sign."""
    if is_sine:
        first, second = table.chunk(2, -1)
        table = torch.cat((-first, second), -1)
    return table.expand(batch, -1, -1).repeat(1, 1, heads)


def move_rotations(survey: Survey) -> None:
    graph, tables = survey.module.graph, dict[object, fx.Node]()
    for node in list(graph.nodes):
        if not (found := _rotation(node)):
            continue
        heads, view, rows, cos, sin = found
        steps = _steps(node, {rows, cos, sin})
        if not all(is_plain(example(each)) and not survey.effects.is_written(each) for each in steps):
            continue
        batch, count, length, head = map(size_of, example(heads).shape)
        batch = survey.sizes.get(batch, batch)
        fits = all(leading(each)[1:] == (length,) and example(each).shape[-1] == head for each in (cos, sin))
        if not (fits and isinstance(batch, int | fx.Node) and example(node).shape == example(heads).shape):
            continue
        with graph.inserting_before(node):
            keys = [(cos, batch, count, False), (sin, batch, count, True)]
            tables |= {key: _add(graph, tiled, *key) for key in keys if key not in tables}
            turned = _add(graph, rotated, rows, *map(tables.__getitem__, keys), head)
            in_heads = _add(graph, Tensor.view, turned, *view.args[1:])
            node.replace_all_uses_with(_add(graph, torch.transpose, in_heads, 1, 2))


def _steps(node: fx.Node, sources: set[fx.Node]) -> set[fx.Node]:
    """The tensors from `sources` to `node`, both included."""
    inputs = [] if node in sources else [n for n in node.all_input_nodes if isinstance(example(n), Tensor)]
    return {node}.union(*(_steps(each, sources) for each in inputs))


def _add(graph: fx.Graph, function: Callable[..., Any], *args: Any) -> fx.Node:
    is_method = function is Tensor.view
    node = graph.call_method("view", args) if is_method else graph.call_function(function, args)
    with example(args[0]).fake_mode:
        node.meta["example_value"] = function(*fx.map_arg(args, example))
    return node


def _rotation(node: fx.Node) -> tuple[fx.Node, ...] | None:
    """heads * cos + cat(-heads[..., half:], heads[..., :half]) * sin, as transformers spells it."""
    match node.target is operator.add and _spelt(node, 5):
        case (
            operator.add,
            (operator.mul, ("transpose", _, 1, 2), ("unsqueeze", _, 1)),
            (
                operator.mul,
                (
                    torch.cat,
                    [(operator.neg, (operator.getitem, _, second)), (operator.getitem, _, first)],
                    -1 | 3,
                ),
                ("unsqueeze", _, 1),
            ),
        ):
            pass
        case _:
            return None
    straight, crossed = node.all_input_nodes
    (heads, cos), (halves, sin) = straight.all_input_nodes, crossed.all_input_nodes
    negated, kept = halves.all_input_nodes
    view, half = heads.all_input_nodes[0], size_of(example(heads).shape[-1])
    if view.target != "view" or view.kwargs or not isinstance(half, int) or half % 2:
        return None
    rows, half = view.all_input_nodes[0], half // 2
    is_of_heads = kept.args[0] is negated.all_input_nodes[0].args[0] is heads
    is_halved = (first, second) == ([..., slice(None, half)], [..., slice(half, None)])
    is_by_token = example(view).ndim == 4 and leading(rows) == leading(view)[:2]
    tables = cos.all_input_nodes[0], sin.all_input_nodes[0]
    is_whole = isinstance(size_of(example(view).shape[2]), int)
    return (heads, view, rows, *tables) if is_of_heads and is_halved and is_by_token and is_whole else None


def _spelt(value: Any, depth: int) -> Any:
    """A node as its target and its arguments."""
    if isinstance(value, list | tuple):
        return [_spelt(each, depth) for each in value]
    if isinstance(value, fx.Node) and depth:
        return value.target, *_spelt([*value.args, *value.kwargs.values()], depth - 1)
    return value
