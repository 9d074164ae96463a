"""Reads an ONNX model into onnx-ir, and keeps aside the parts that pass through unchanged."""

import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import numpy_helper

from ffncc.frontends.onnx.inlining import inline_functions
from ffncc.frontends.onnx.reader import (
    check_model,
    deserialize,
    read_bytes,
    read_model,
    read_tensor,
    subgraphs_of,
)
from ffncc.frontends.onnx.translate import Translator
from ffncc.frontends.terms import NotRowwise, Tensor
from ffncc.ir import Array
from ffncc.support.errors import InputError

DOMAIN = "ai.ffncc"
_LEAST_IR_VERSION = 4  # Before it, every initializer had to be an input too.


class SourceModel:
    """An ONNX model that is being accelerated. An initializer is a constant, and never an input.

    `graph` is rewritten in place. `frame` is the rest of the file, which is written back as it was: the
    inputs and outputs, the metadata, sparse initializers, and the functions that were not inlined.
    """

    def __init__(self, source: Path | onnx.ModelProto) -> None:
        self.source, self.path = source, source if isinstance(source, Path) else None
        proto = read_model(source) if isinstance(source, Path) else check_model(source)
        if any(node.domain.startswith(DOMAIN) for node in proto.graph.node):
            raise InputError("is accelerated already; start from the model that it was made from")
        self.ir = deserialize(_representable(proto), self.path or Path("the ModelProto"))
        self.graph = self.ir.graph
        self._stored: dict[str, onnx.TensorProto] = {
            tensor.name: tensor for tensor in proto.graph.initializer
        }
        for name, value in self.graph.initializers.items():
            if isinstance(value.const_value, ir.serde.TensorProtoTensor):
                value.const_value = ir.serde.TensorProtoTensor(self._stored[name])
        inline_functions(self.ir)
        try:
            self.graph.sort()
        except ValueError as error:
            raise InputError(f"is not a graph that can run ({error!s:.300})") from error
        for node in self.all_nodes():
            self._load_external_data(node)
        self.translator = Translator(self.ir, self.path)
        self.frame = _frame(proto, self.ir)
        self.outputs = [port.name for port in proto.graph.output]
        self.inputs = [value for value in self.graph.inputs if not value.is_initializer()]
        values = [*self.inputs, *(value for node in self.graph for value in node.outputs)]
        self.declared = {value: ir.serde.serialize_value(value).type for value in values}
        for value in values:  # A file's shapes may be wrong, so only shape inference gets to see them.
            value.shape = None
        self._names = {*self._stored, *(value.name for value in values)}
        self._names |= {value.name for node in self.all_nodes() for value in node.outputs}
        self._numbers = itertools.count()

    def all_nodes(self) -> Iterator[ir.Node]:
        """Yields the nodes of the graph, of its subgraphs and of its functions."""
        yield from self.graph.all_nodes()
        for function in self.ir.functions.values():
            yield from function.all_nodes()

    def _load_external_data(self, node: ir.Node) -> None:
        """Moves a node's tensors into it, since the result may not point at the original's data files."""

        def loaded(tensor: ir.ExternalTensor) -> ir.TensorProtocol:
            values = read_tensor(tensor, str(tensor.name), self.path).load()
            return ir.serde.deserialize_tensor(numpy_helper.from_array(values, tensor.name))

        for name, attribute in node.attributes.items():
            if isinstance(attribute.value, ir.ExternalTensor):
                node.attributes[name] = ir.AttrTensor(name, loaded(attribute.value))
        for value in (value for graph in subgraphs_of(node) for value in graph.initializers.values()):
            if isinstance(value.const_value, ir.ExternalTensor):
                value.const_value = loaded(value.const_value)

    def initializer(self, name: str) -> onnx.TensorProto:
        """Gives an initializer with its data inside."""
        stored = self.graph.initializers[name].const_value
        if not isinstance(stored, ir.ExternalTensor):
            return self._stored[name]
        data = read_bytes(stored, name, self.path).tobytes()
        return onnx.TensorProto(name=name, data_type=stored.dtype, dims=stored.shape.numpy(), raw_data=data)

    def contents(self) -> Iterator[tuple[str, Array]]:
        """Yields the named bytes whose hashes a saved plan holds. Call it before `graph` is rewritten."""
        for name in self.graph.initializers:
            tensor = self.initializer(name)
            layout = f"{tensor.data_type} {list(tensor.dims)}".encode()
            yield name, np.frombuffer(layout + (tensor.raw_data or tensor.SerializeToString()), np.uint8)
        nodes = b"".join(ir.serde.serialize_node(node).SerializeToString() for node in self.graph)
        yield "the list of nodes", np.frombuffer(nodes, np.uint8)

    def translate(self, node: ir.Node, inputs: Sequence[Tensor | None]) -> list[Tensor]:
        """Translates a node to terms: its outputs from the first on, or NotRowwise."""
        if subgraphs_of(node) or node.op_identifier() in self.ir.functions:
            raise NotRowwise("has subgraphs, which stay as they are; export the model without control flow")
        try:
            return self.translator.node(node, inputs)
        except InputError as error:  # Whether it is malformed is for the runtime to say.
            raise NotRowwise(f"has a form that ffncc cannot follow ({error})") from error

    def new_name(self) -> str:
        """Gives an unused name. A saved plan may know a partition by one, so their order must stay."""
        return next(name for n in self._numbers if (name := f"ffncc.{n}") not in self._names)

    def new_node(
        self, operator: str, *inputs: ir.Value | None, domain: str = "", **attributes: Any
    ) -> ir.Node:
        """Makes a node with one output, outside the graph."""
        name = self.new_name()
        return ir.node(operator, inputs, attributes, domain=domain, outputs=[ir.Value(name=name)], name=name)


def _without(message: Any, *names: str) -> Any:
    """Copies a protobuf message, less some of its fields."""
    fields = (field for field in message.DESCRIPTOR.fields if field.name not in names)
    present = (field.name for field in fields if not field.has_presence or message.HasField(field.name))
    return type(message)(**{name: getattr(message, name) for name in present})


def _frame(proto: onnx.ModelProto, model: ir.Model) -> onnx.ModelProto:
    frame: onnx.ModelProto = _without(proto, "graph", "functions", "opset_import")
    frame.graph.CopyFrom(_without(proto.graph, "node", "initializer", "value_info", "input"))
    frame.graph.input.extend(port for port in proto.graph.input if port.name not in model.graph.initializers)
    frame.functions.extend(map(ir.serde.serialize_function, model.functions.values()))
    frame.ir_version = max(proto.ir_version, _LEAST_IR_VERSION)
    for domain, version in model.opset_imports.items():
        if not domain.startswith(DOMAIN):  # ONNX Runtime saves every domain that its process knows.
            frame.opset_import.add(domain=domain, version=version)
    return frame


def _representable(proto: onnx.ModelProto) -> onnx.ModelProto:
    """Copies a model without the weights' bytes, or the maps and sparse tensors that onnx-ir lacks."""
    copy: onnx.ModelProto = _without(proto, "graph")
    copy.graph.CopyFrom(_without(proto.graph, "initializer", "sparse_initializer"))
    copy.graph.initializer.extend(_without(tensor, "raw_data") for tensor in proto.graph.initializer)
    pending = [copy.graph, *copy.functions]
    while pending:
        body = pending.pop()
        ports = list(body.value_info)
        if isinstance(body, onnx.GraphProto):
            ports += [*body.input, *body.output]
            body.initializer.extend(map(_dense, body.sparse_initializer))
        for port in ports:
            if not port.type.HasField("tensor_type") and "map_type" in str(port.type):
                port.ClearField("type")
        for attribute in (attribute for node in body.node for attribute in node.attribute):
            pending += [attribute.g] if attribute.HasField("g") else attribute.graphs
            if attribute.name == "sparse_value":
                attribute.CopyFrom(onnx.helper.make_attribute("value", _dense(attribute.sparse_tensor)))
    return copy


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    values, indices = numpy_helper.to_array(sparse.values), numpy_helper.to_array(sparse.indices)
    dense = np.zeros(math.prod(sparse.dims), values.dtype)
    dense[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), sparse.dims)] = values
    return numpy_helper.from_array(dense.reshape(sparse.dims), sparse.values.name)
