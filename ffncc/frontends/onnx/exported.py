"""Reads back what ffncc exported, experts and rounded matmuls included.

The file's metadata describes a graph. It is believed only if the file still computes that graph, so one
that was edited since is read like any other. The weights are always those in the file.
"""

import dataclasses
import json
from collections import defaultdict
from pathlib import Path

import numpy as np
import onnx
import onnx_ir

from ffncc.frontends.migrations import match_version1
from ffncc.frontends.onnx.reader import deserialize, read_tensor
from ffncc.frontends.tensors import MAX_WIDTH
from ffncc.frontends.terms import Constant
from ffncc.ir import Activation, Array, Graph, Node, Weight
from ffncc.ir.activations import find_form
from ffncc.ir.onnx_origin import DIGEST_KEY, ORIGIN_KEY, Piece, described_pieces, digest
from ffncc.ir.record import Record, from_record, placeholder_weights
from ffncc.support.errors import InputError

_MALFORMED = (InputError, ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)

Stored = list[tuple[Piece, Constant]]


def read_export(proto: onnx.ModelProto, path: Path) -> Graph | None:
    if not any(entry.key == ORIGIN_KEY for entry in proto.metadata_props):
        return None
    model = deserialize(proto, path)
    try:
        origin = json.loads(model.metadata_props[ORIGIN_KEY])
        blanks = placeholder_weights(origin["graph"])
        names = dict(zip(blanks, map(str, origin["names"]), strict=True))
        pieces = _pieces(model, origin, blanks, path)
    except _MALFORMED:
        return None
    stored: dict[Weight, Stored] = defaultdict(list)
    for name, piece in pieces:
        tensor = model.graph.initializers[name].const_value
        assert tensor
        stored[piece.weight].append((piece, read_tensor(tensor, name, path)))
    weights = [_filled(blank, name, stored[blank]) for blank, name in names.items()]
    if not all(weights):
        return None
    return from_record(origin["graph"], list(filter(None, weights)), str(path)).expanded().mapped(_as_loaded)


def _pieces(
    model: onnx_ir.Model, origin: Record, blanks: list[Weight], path: Path
) -> list[tuple[str, Piece]]:
    """The pieces of the weights, with their initializers' names. Raises ValueError if the file was edited."""

    def read(name: str, tensor: onnx_ir.TensorProtocol) -> Array:
        return read_tensor(tensor, name, path).load()

    outline = from_record(origin["graph"], blanks).expanded()
    if any(node.width > MAX_WIDTH for node in outline.nodes):
        raise ValueError("too wide")
    if DIGEST_KEY in model.metadata_props:
        described = described_pieces(origin, blanks)
        if model.metadata_props[DIGEST_KEY] != digest(model, described, read):
            raise ValueError("edited")
        pieces = list(described.items())
    else:
        pieces = match_version1(model, outline, origin["rank"], origin["usual_activations"], read)
    for name, piece in pieces:
        tensor = model.graph.initializers[name].const_value
        if not tensor or tensor.shape != piece.array.shape or tensor.dtype.numpy() != piece.array.dtype:
            raise ValueError("another tensor")
    return pieces


def _filled(blank: Weight, name: str, stored: Stored) -> Weight | None:
    values = _joined(blank.values, [each for each in stored if each[0].part == "values"])
    scales = None
    if blank.scales is not None:
        scales = _joined(blank.scales, [each for each in stored if each[0].part == "scales"])
    if values is None or (scales is None) != (blank.scales is None):
        return None
    Weight.checked(name, values if scales is None else scales, copy=False)
    return Weight(name, values, blank.format, scales)


def _joined(like: Array, stored: Stored) -> Array | None:
    """A weight put together from its pieces, or None if they are too few or two copies disagree."""
    size = sum(tensor.size for _, tensor in stored)
    if size < like.size:
        return None
    whole = np.zeros(like.shape, like.dtype)
    for piece, tensor in stored:
        piece.within(whole)[...] = tensor.load()
    agree = size == like.size or all(np.array_equal(p.within(whole), tensor.load()) for p, tensor in stored)
    return whole if agree else None


def _as_loaded(_: Node, node: Node) -> Node:
    """The node without a form that only names its function's default, as a loaded graph would have it."""
    if isinstance(node, Activation) and find_form(node.function, node.form) is find_form(node.function, None):
        return dataclasses.replace(node, form=None)
    return node
