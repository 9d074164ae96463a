"""The base model's steps, from token ids to the last hidden state, with one call between two attentions."""

from dataclasses import dataclass
from functools import reduce

import numpy as np

from ffncc.frontends.checkpoint.model.attention import AttentionReader, AttentionWeights
from ffncc.frontends.checkpoint.model.weights import StackReader
from ffncc.ir import Graph, Input, Node, Pointwise, Residual, Weight
from ffncc.ir.model import Call, Lookup, Positions, Step
from ffncc.support.errors import ShapeError

HIDDEN = "hidden"  # the name of the last hidden state


@dataclass(frozen=True)
class BaseModel:
    """The steps that compute `HIDDEN`, and the inputs that they accept."""

    steps: tuple[Step, ...]
    tokens: Weight  # the table, which a language model's head may share
    token_types: int
    max_length: int
    reference_length: int  # Past `max_length`, if the reference computes longer texts in another way.
    width: int


def read_base_model(reader: StackReader, text_length: int) -> BaseModel:
    """Reads the embeddings and the layers. Rotary embeddings are made to reach `text_length` if they can."""
    attention, name = AttentionReader(reader), reader.checkpoint.name
    rotaries = [attention.rotary(layer) for layer in range(reader.depth)]
    lookups = _lookups(reader)
    length = _reference_length(reader, lookups, text_length)
    max_length = min([length, *(rotary.limit for rotary in rotaries if rotary and rotary.limit)])
    angles = {rotary: f"angles{at}" for at, rotary in enumerate(dict.fromkeys(filter(None, rotaries)))}
    steps: list[Step] = [*lookups.values(), *([Positions(("positions",), ())] if angles else [])]
    steps += [Call((value,), ("positions",), each.graph(f"{name} {value}")) for each, value in angles.items()]

    paths = [reader.path(layer) for layer in range(reader.depth)]
    firsts = [paths.index(path) for path in paths]  # the first layer that has each layer's weights
    around = {layer: attention.weights(layer) for layer in dict.fromkeys(firsts)}
    ffns = {layer: reader.ffn(layer) for layer in around}
    bias, tokens = attention.distance_bias(max_length), lookups["tokens"].table

    steps.append(Call(_values(0), tuple(lookups), _embedding_graph(reader, lookups, around[0])))
    graphs: dict[tuple[int, int | None], Graph] = {}
    for layer, (own, following) in enumerate(zip(firsts, [*firsts[1:], None], strict=True)):
        x, *qkv = _values(layer)
        turned = [angles[rotary]] if (rotary := rotaries[layer]) else []
        steps.append(attention.step(layer, f"attended{layer}", (*qkv, *turned), bias))
        if (own, following) not in graphs:
            inputs, y = _after_attention(reader, around[own], ffns[own])
            outputs = [_last(reader, y, tokens)] if following is None else [y, *around[following].before(y)]
            graphs[own, following] = Graph(outputs, f"{name} layer {layer}", inputs)
        values = (HIDDEN,) if following is None else _values(layer + 1)
        steps.append(Call(values, (x, f"attended{layer}"), graphs[own, following]))
    reader.checkpoint.refuse_unused(reader.stack, tuple(paths))
    types = lookups["types"].table.shape[0] if "types" in lookups else 0
    return BaseModel(tuple(steps), tokens, types, max_length, length, graphs[firsts[-1], None].d_out)


def _values(layer: int) -> tuple[str, ...]:
    """The names of a layer's input, and of its queries, keys and values."""
    return tuple(f"{value}{layer}" for value in "xqkv")


def _lookups(reader: StackReader) -> dict[str, Lookup]:
    """The look-ups, by the names of their values."""
    columns, base, head = reader.columns.embeddings, reader.base, reader.columns.language_model
    name = f"{base}{columns.tokens}.weight"
    # Of two tied tensors, a file may keep either.
    if head and head.tied.read(reader.config) and name not in reader.tensors.index:
        twin = f"{reader.output_module(head)}.weight"
        name = twin if twin in reader.tensors.index else name
    tokens = reader.weight(
        "tokens", name, None, None if columns.projection or columns.token_projections else reader.d_model
    )
    width = reader.d_model if columns.token_projections else tokens.shape[1]
    lookups = {"tokens": Lookup(("tokens",), (), tokens, "id")}
    if columns.types:
        table = reader.weight("types", f"{base}{columns.types}.weight", None, width)
        lookups["types"] = Lookup(("types",), (), table, "type")
    if columns.positions:
        table = reader.weight("positions", f"{base}{columns.positions}.weight", None, width)
        padding = (
            None if columns.padding_id.default is None else columns.padding_id.count(reader.config, least=0)
        )
        first_row = columns.first_position if padding is None else padding + 1
        if table.shape[0] <= first_row:
            raise ShapeError(
                f"{columns.positions} has {table.shape[0]} rows, and a text starts at row {first_row}"
            )
        lookups["positions"] = Lookup(("positions",), (), table, "position", first_row, padding)
    return lookups


def _reference_length(reader: StackReader, lookups: dict[str, Lookup], text_length: int) -> int:
    if rotary := reader.columns.attention.rotary:
        return max(rotary.max_length.count(reader.config), text_length)
    return lookups["positions"].table.shape[0] - lookups["positions"].first_row


def _embedding_graph(reader: StackReader, lookups: dict[str, Lookup], first: AttentionWeights) -> Graph:
    columns, base, d_model = reader.columns.embeddings, reader.base, reader.d_model
    inputs = [Input("x" if name == "tokens" else name, each.table.shape[1]) for name, each in lookups.items()]
    x: Node = inputs[0]
    if columns.scaled:
        x = Pointwise("multiply", (x, float(np.float32(d_model**0.5))))
    if columns.token_projections and x.width != d_model:
        x = reader.dense("in", reader.linear(base + columns.token_projections[0], d_model, x.width, False))(x)
    x = reduce(Residual, inputs[1:], x)
    if columns.norm:
        x = reader.norm("embedding_norm", base + columns.norm, x.width)(x)
    if columns.projection and (columns.always_projects or x.width != d_model):
        x = reader.dense("in", reader.linear(base + columns.projection, d_model, x.width, True))(x)
    return Graph([x, *first.before(x)], f"{reader.checkpoint.name} embeddings", inputs)


def _after_attention(reader: StackReader, weights: AttentionWeights, ffn: Graph) -> tuple[list[Input], Node]:
    """The rest of a layer: its inputs, and the residual stream that it gives."""
    x, attended = Input("x", reader.d_model), Input("attended", weights.output.weight.shape[1])
    y = weights.after(x, attended)
    return [x, attended], ffn.reading([x, y] if ffn.has_residual_input else [y])[ffn.output]


def _last(reader: StackReader, x: Node, tokens: Weight) -> Node:
    """What follows the last layer."""
    columns, width = reader.columns, tokens.shape[1]
    if columns.final_norm and columns.has_final_norm(reader.config):
        x = reader.norm("final_norm", reader.base + columns.final_norm)(x)
    if (projections := columns.embeddings.token_projections) and width != x.width:
        x = reader.dense("out", reader.linear(reader.base + projections[1], width, x.width, False))(x)
    return x
