"""Infers what is certain of each value in a model: its type, its sizes, and its numbers if it is a shape.

ONNX's own inference loses track at the first computed shape, and believes the names that a file gives to
sizes. Here each size of each input is an unknown of its own.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

from ffncc.frontends.onnx.reader import STANDARD_DOMAINS, operator_of
from ffncc.frontends.terms import NotRowwise, Tensor
from ffncc.frontends.terms.arguments import MALFORMED
from ffncc.ir import Array
from ffncc.onnxruntime import sizes
from ffncc.onnxruntime.graphs import inputs_of
from ffncc.onnxruntime.model import SourceModel
from ffncc.onnxruntime.sizes import Dims, Size, Symbolic

_MOST_ENTRIES = 16  # in a tensor that may be a shape
_TO_THE_END = 2**31 - 1  # A slice's end from here up means all of an axis.
_BROADCASTING = {"Add", "And", "Div", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Max"}
_BROADCASTING |= {"Mean", "Min", "Mod", "Mul", "Or", "Pow", "Sub", "Sum", "Where", "Xor"}


def _entries(values: Any) -> Array:
    return np.array(values, object)


def _are_equal(a: Size | None, b: Size | None) -> bool | None:
    """Compares two sizes, or gives None if that depends on the inputs."""
    if a is None or b is None:
        return None
    if a == b or (isinstance(a, int) and isinstance(b, int)):
        return a == b
    return False if -1 in (a, b) and (sizes.is_count(a) or sizes.is_count(b)) else None


class ShapeInference:
    """The types, sizes and constants that are known of a graph's values, gathered one node at a time.

    `entries` has the contents of small integer tensors, as arrays of sizes with None for any that is unknown.
    """

    def __init__(self, model: SourceModel) -> None:
        self.model, self.opset = model, model.translator.opset
        self.types: dict[ir.Value, int] = {}
        self.dims: dict[ir.Value, Dims] = {}
        self.constants: dict[ir.Value, Tensor] = {}
        self.entries: dict[ir.Value, Array] = {}
        self._labels: dict[Size, str] = {}  # ONNX's inference knows an unknown size by a name.
        self._labelled: dict[str, Size] = {}
        for value in model.inputs:
            self._set_type(value, model.declared[value])
        for value in model.graph.initializers.values():
            self._set_constant(value, model.translator.source(value))

    def add(self, node: ir.Node) -> None:
        """Infers the outputs of a node whose producers have been added."""
        if self._fold(node):
            return
        inferred = self._inferred_by_onnx(node)
        for value in node.outputs:
            if value.name in inferred:
                self._set_type(value, inferred[value.name])
            elif value in self.model.declared:
                self._set_type(value, self.model.declared[value], only_width=True)
        y = node.outputs[0]
        with suppress(*MALFORMED):  # What is not known of an operand is not known of the result.
            if (dims := self._dims(node)) is not None:
                self.dims[y] = _or_unknown(y, dims)
        with suppress(*MALFORMED):
            if (entries := self._computed_entries(node)) is not None:
                self.entries[y], self.dims[y] = _entries(entries), np.shape(entries)
                if all(isinstance(entry, int) for entry in self.entries[y].flat):
                    array = np.array(entries, helper.tensor_dtype_to_np_dtype(self.types[y]))
                    self._set_constant(y, Tensor.literal(self.model.translator.terms, array, str(y.name)))

    def replace(self, node: ir.Node, new: Sequence[ir.Node]) -> None:
        """Puts `new` nodes in place of one in the graph. The last takes over its output's name and shapes."""
        for each in new[:-1]:
            self.add(each)
        [old], [y] = node.outputs, new[-1].outputs
        tables: list[dict[ir.Value, Any]] = [self.types, self.dims, self.constants, self.entries]
        for table in tables:
            if old in table:
                table[y] = table.pop(old)
        ir.convenience.replace_nodes_and_values(self.model.graph, node, [node], new, [old], [y])

    def rank(self, value: ir.Value) -> int | None:
        return len(self.dims[value]) if value in self.dims else None

    def _set_constant(self, value: ir.Value, tensor: Tensor) -> None:
        dtype, constant = tensor.dtype or tensor.constant.dtype, tensor.constant
        self.types[value], self.dims[value] = helper.np_dtype_to_tensor_dtype(dtype), constant.shape
        if dtype.kind not in "OSUc":  # Text and complex numbers are the runtime's alone.
            self.constants[value] = tensor
        if dtype.kind in "bi" and constant.size <= _MOST_ENTRIES:
            self.entries[value] = _entries(constant.load().tolist())

    def _fold(self, node: ir.Node) -> bool:
        """Computes the outputs of a node that reads only constants, and says whether it could."""
        if not all(value in self.constants for value in inputs_of(node)):
            return False
        try:
            made = self.model.translate(node, [self.constants[x] if x else None for x in node.inputs])
        except NotRowwise:
            return False
        if len(made) < len(node.outputs) or not all(tensor.is_constant for tensor in made):
            return False
        for value, tensor in zip(node.outputs, made, strict=False):
            self._set_constant(value, tensor)
        return True

    def _set_type(self, value: ir.Value, stated: onnx.TypeProto, only_width: bool = False) -> None:
        """Takes a value's type and rank from `stated`, with all of its sizes or only the last."""
        tensor = stated.tensor_type
        if tensor.elem_type:
            self.types[value] = tensor.elem_type
        if tensor.HasField("shape"):
            found = [
                dim.dim_value if dim.dim_value > 0 else self._labelled.get(dim.dim_param)
                for dim in tensor.shape.dim
            ]
            self.dims[value] = _or_unknown(
                value, [None] * (len(found) - 1) + found[-1:] if only_width else found
            )

    def _label(self, size: Size) -> int | str:
        if isinstance(size, Symbolic) and size not in self._labels:
            self._labels[size] = self.model.new_name()
            self._labelled[self._labels[size]] = size
        return size if isinstance(size, int) else self._labels[size]

    def _inferred_by_onnx(self, node: ir.Node) -> dict[str, onnx.TypeProto]:
        inputs = {str(value.name): value for value in inputs_of(node)}
        if node.domain not in STANDARD_DOMAINS or not all(value in self.types for value in inputs.values()):
            return {}
        types, data = {}, {}
        for name, value in inputs.items():
            shape = list(map(self._label, self.dims[value])) if value in self.dims else None
            types[name] = helper.make_tensor_type_proto(self.types[value], shape)
            if value in self.constants and (constant := self.constants[value].constant).size <= _MOST_ENTRIES:
                data[name] = onnx.numpy_helper.from_array(constant.load())
        try:
            schema = onnx.defs.get_schema(node.op_type, self.opset)
            return onnx.shape_inference.infer_node_outputs(schema, ir.serde.serialize_node(node), types, data)
        except Exception:  # The library raises several classes, with no common base. The runtime will judge.
            return {}

    def _input_list(self, node: ir.Node, place: int, default: Any = None) -> Any:
        """Gives the entries of an optional input as a list."""
        value = node.inputs[place] if place < len(node.inputs) else None
        return self._entries_of(value).reshape(-1).tolist() if value else default

    def _entries_of(self, value: ir.Value) -> Array:
        if value in self.entries:
            return self.entries[value]
        dims: Any = self.dims[value]
        if len(dims) > 1 or math.prod(dims) not in range(_MOST_ENTRIES + 1):
            raise ValueError("it is no shape")
        return np.full(dims, None)

    def _dims(self, node: ir.Node) -> Sequence[Size | None] | None:
        """Gives the first output's sizes, for the operators of which more is known than ONNX infers."""
        operator, dims, inputs = operator_of(node), self.dims, inputs_of(node)
        match operator:
            case "Reshape":
                copies = not node.attributes.get_int("allowzero")
                return _reshaped(dims.get(inputs[0]), self._input_list(node, 1), copies)
            case "Expand":
                wanted = [size if sizes.is_count(size) else None for size in self._input_list(node, 1)]
                return sizes.broadcast([dims[inputs[0]], _or_unknown(node.outputs[0], wanted)])
            case "ConstantOfShape":
                return list(self._input_list(node, 0))
            case "Range":
                [start], [stop], [step] = (self._input_list(node, place) for place in range(3))
                return [stop] if (start, step) == (0, 1) and sizes.is_count(stop) else None
            case "Slice":
                sliced: list[Size | None] = list(dims[inputs[0]])
                for axis, cut in self._slices(node):
                    sliced[axis] = _sliced(dims[inputs[0]][axis], cut)
                return sliced
            case "MatMul":
                a, b = (dims[value] for value in inputs)
                return [*sizes.broadcast([a[:-2], b[:-2]]), a[-2], b[-1]] if len(b) > 1 else None
            case "Flatten":
                x, axis = dims[inputs[0]], node.attributes.get_int("axis", 1)
                return [math.prod(x[:axis]), math.prod(x[axis:])]
        return sizes.broadcast([dims[value] for value in inputs]) if operator in _BROADCASTING else None

    def _slices(self, node: ir.Node) -> list[tuple[int, slice]]:
        """Gives each axis that a Slice node cuts, and how."""
        starts, stops = self._input_list(node, 1), self._input_list(node, 2)
        axes = self._input_list(node, 3, range(len(starts)))
        steps = self._input_list(node, 4, [1] * len(starts))
        return list(zip(axes, map(slice, starts, stops, steps), strict=True))

    def _computed_entries(self, node: ir.Node) -> Any:
        """Gives the entries of the first output, if the node does arithmetic on shapes."""
        operator, setting, inputs = operator_of(node), node.attributes.get_int, inputs_of(node)
        if operator == "Shape":
            return _entries(self.dims[inputs[0]][setting("start") : setting("end")])
        if not any(value in self.entries for value in inputs[: None if operator == "Concat" else 1]):
            return None
        x, *others = every = list(map(self._entries_of, inputs))
        match operator:
            case "Identity":
                return x
            case "Cast" if setting("to") == self.types[inputs[0]]:
                return x
            case "Concat":
                return np.concatenate(every, setting("axis"))
            case "Gather":
                return np.take(x, others[0].astype(int), setting("axis", 0))
            case "Reshape" | "Squeeze" | "Unsqueeze":
                return x.reshape(self.dims[node.outputs[0]])
            case "Slice" if x.ndim == 1 and None not in np.concatenate(others).tolist():
                [(_, cut)] = self._slices(node)
                # Backwards, ONNX Runtime and Python clamp bounds that lie outside the axis differently.
                return x[cut] if cut.step > 0 or (cut.start >= -len(x) and cut.stop < _TO_THE_END) else None
            case "Mul":
                return x * others[0]
            case "Equal":
                return np.frompyfunc(_are_equal, 2, 1)(x, others[0])
            case "Where" if None not in x.reshape(-1).tolist():
                return np.where(x.astype(bool), *others)
        return None


def _or_unknown(value: ir.Value, dims: Sequence[Size | None]) -> Dims:
    """Puts a new unknown in place of each None among a value's sizes."""
    return tuple(sizes.unknown((value, axis)) if size is None else size for axis, size in enumerate(dims))


def _reshaped(x: Dims | None, wanted: list[Size | None], copies: bool) -> list[Size | None]:
    """Gives the sizes after a Reshape. With `copies`, a 0 in `wanted` stands for the size in `x`."""
    dims = [(x[at] if x else None) if copies and size == 0 else size for at, size in enumerate(wanted)]
    others = [size for size in dims if size != -1 and size is not None]
    rest = sizes.quotient(math.prod(x), math.prod(others)) if x is not None else None
    return [size if sizes.is_count(size) else rest if len(others) + 1 == len(dims) else None for size in dims]


def _sliced(size: Size, cut: slice) -> Size | None:
    if all(isinstance(number, int) for number in (size, cut.start, cut.stop, cut.step)):
        return len(range(size)[cut]) if cut.step > 0 else None  # type: ignore[arg-type]
    if (cut.start, cut.step) != (0, 1) or not sizes.is_count(cut.stop):
        return None
    if cut.stop == size or (isinstance(cut.stop, int) and cut.stop >= _TO_THE_END):
        return size
    return sizes.at_most(cut.stop, size) if isinstance(size, int) and size else None
