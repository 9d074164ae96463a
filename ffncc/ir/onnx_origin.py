"""The metadata in which an ONNX export describes its source graph, so that it can be read back exactly.

A digest covers the description and all that the file computes, apart from the weights' values, which are read
from the file. So a reader can tell an edited file without knowing how it was made.
"""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import onnx_ir

from ffncc.ir.graph import Graph
from ffncc.ir.record import Record, to_record
from ffncc.ir.weights import Weight
from ffncc.support.arrays import Array

ORIGIN_KEY, DIGEST_KEY = "ffncc", "ffncc.digest"  # in the model's metadata


@dataclass(frozen=True)
class Piece:
    """The part of a weight that one initializer holds."""

    weight: Weight
    part: Literal["values", "scales"] = "values"
    index: tuple[int | slice, ...] = ()
    transposed: bool = False

    def within(self, whole: Array) -> Array:
        """A view of this piece's place in an array shaped like the weight's part."""
        return whole[self.index].T if self.transposed else whole[self.index]

    @property
    def whole(self) -> Array:
        return np.asarray({"values": self.weight.values, "scales": self.weight.scales}[self.part])

    @property
    def array(self) -> Array:
        return self.within(self.whole)


def describe(model: onnx_ir.Model, graph: Graph, pieces: Mapping[str, Piece]) -> None:
    """Say in `model` that it computes `graph`. `pieces` are by their initializers' names."""
    places = {weight: place for place, weight in enumerate(graph.weights)}
    origin = {
        "graph": to_record(graph),
        "names": [weight.name for weight in graph.weights],
        "pieces": {name: [places[p.weight], p.part, p.index, p.transposed] for name, p in pieces.items()},
    }
    model.metadata_props[ORIGIN_KEY] = json.dumps(origin, separators=(",", ":"))
    model.metadata_props[DIGEST_KEY] = digest(model, pieces, lambda _, tensor: tensor.numpy())


def described_pieces(origin: Record, weights: list[Weight]) -> dict[str, Piece]:
    return {
        name: Piece(weights[place], part, tuple(map(int, index)), bool(transposed))
        for name, (place, part, index, transposed) in origin["pieces"].items()
    }


def digest(
    model: onnx_ir.Model, pieces: Mapping[str, Piece], read: Callable[[str, onnx_ir.TensorProtocol], Array]
) -> str:
    """Digests what a model computes. Saving it again, shape inference and external data leave it the same."""

    def names(values: Any) -> list[str | None]:
        return [value and value.name for value in values]

    def settings(node: onnx_ir.Node) -> dict[str, object]:
        return {
            name: float(np.float32(each.value)).hex() if isinstance(each.value, float) else each.value
            for name, each in node.attributes.items()
        }

    def content(name: str, tensor: onnx_ir.TensorProtocol) -> list[object]:
        data = None if name in pieces else hashlib.sha256(read(name, tensor).tobytes()).hexdigest()
        return [int(tensor.dtype), tensor.shape.numpy(), data]

    graph = model.graph
    facts = {
        "origin": model.metadata_props[ORIGIN_KEY],
        "opset": model.opset_imports.get(""),
        "functions": len(model.functions),
        "ports": [names(graph.inputs), names(graph.outputs)],
        "nodes": [[n.domain, n.op_type, names(n.inputs), names(n.outputs), settings(n)] for n in graph],
        "tensors": {
            name: content(name, v.const_value) for name, v in graph.initializers.items() if v.const_value
        },
    }
    # An export has no attribute that JSON lacks, such as a subgraph.
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=lambda _: None).encode()).hexdigest()
