"""Translates a model's nodes to terms, one at a time. Its local functions must be inlined first."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir

from ffncc.frontends.onnx import arithmetic, movement
from ffncc.frontends.onnx.call import FLOATS, FileTerms, OperatorCall
from ffncc.frontends.onnx.reader import STANDARD_DOMAINS, operator_of, read_tensor, subgraphs_of
from ffncc.frontends.terms import ROW, NotRowwise, Opaque, Tensor, Term
from ffncc.frontends.terms.arguments import MALFORMED, UNKNOWN
from ffncc.support.errors import Error, InputError

_LONGEST_NAME = 120
_HANDLERS = movement.HANDLERS | arithmetic.HANDLERS
_MANY = frozenset({"tokens"})  # Two names in a file may stand for one size, so they are not told apart.


def _label(node: onnx_ir.Node) -> str:
    name = node.name or "".join(str(output.name) for output in node.outputs[:1])
    return f"{str(node.op_type)[:_LONGEST_NAME]!r} node {name[-_LONGEST_NAME:]!r}"


def _sizes(value: onnx_ir.Value) -> list[Any]:
    return list(value.shape) if value.shape is not None and len(value.shape) <= movement.MAX_RANK else []


def _width(value: onnx_ir.Value) -> int | None:
    return next((size for size in _sizes(value)[-1:] if isinstance(size, int) and size > 0), None)


def _dtype(value: onnx_ir.Value) -> np.dtype[Any] | None:
    return value.dtype.numpy() if value.dtype else None


class Translator:
    """Translates an ONNX model to terms. `subgraph_with_matmul` names any node with a matmul inside."""

    def __init__(self, model: onnx_ir.Model, path: Path | None) -> None:
        self.model, self.path, self.terms = model, path, FileTerms()
        self.opset = next(
            model.opset_imports[name] for name in STANDARD_DOMAINS if name in model.opset_imports
        )
        self.tensors: dict[onnx_ir.Value, Tensor] = {}
        self.subgraph_with_matmul: str | None = None

    def outputs(self) -> dict[str, Term]:
        """Translates every node, and gives the graph's outputs by name."""
        graph = self.model.graph
        with np.errstate(all="ignore"):
            self.tensors |= {
                value: self.source(value) for value in (*graph.inputs, *graph.initializers.values())
            }
            for node in graph:
                self._add(node)
        outputs = {}
        for value in graph.outputs:
            if (tensor := self.tensors.get(value)) is None:
                raise InputError(f"no node gives the output {value.name!r}")
            if not tensor.is_rows and not tensor.is_constant:
                self.terms.origin = f"the output {str(value.name)[-_LONGEST_NAME:]!r}"
                tensor = tensor.derived("opaque", None, Opaque("Output", "has no last axis; set keepdims"))
            outputs[str(value.name)] = tensor.term
        return outputs

    def source(self, value: onnx_ir.Value) -> Tensor:
        """The tensor of a value that no node gives: a constant for an initializer, and otherwise an input."""
        name = str(value.name)
        if value.const_value is not None:
            return Tensor.stored(self.terms, read_tensor(value.const_value, name, self.path))
        self.terms.origin = f"input {name[-_LONGEST_NAME:]!r}"
        sizes, dtype = _sizes(value), _dtype(value)
        axes = (*(1 if size == 1 else _MANY for size in sizes[:-1]), ROW) if sizes else None
        if dtype is not None and dtype in FLOATS:
            return Tensor.input(self.terms, name, _width(value), axes, dtype)
        term = self.terms.make("opaque", detail=Opaque("Input", "does not hold floats"), width=_width(value))
        return Tensor(self.terms, term, axes, dtype)

    def node(self, node: onnx_ir.Node, inputs: Sequence[Tensor | None]) -> list[Tensor]:
        """Translates one node to its leading outputs, or raises NotRowwise with the reason."""
        self.terms.origin = _label(node)
        try:
            call = self._call(node, inputs, self._attributes(node))
            if call.operator not in _HANDLERS:
                raise NotRowwise(UNKNOWN)
            made = _HANDLERS[call.operator](call)
        except Error:
            raise
        except MALFORMED as error:
            raise InputError(f"{_label(node)} is malformed ({type(error).__name__}: {error})") from error
        return [made] if isinstance(made, Tensor) else list(made)

    def _call(
        self, node: onnx_ir.Node, inputs: Sequence[Tensor | None], attributes: dict[str, Any]
    ) -> OperatorCall:
        operator, first, count = operator_of(node), node.outputs[0], len(node.outputs)
        return OperatorCall(
            self.terms, operator, str(first.name), list(inputs), attributes, count, _width(first), self.opset
        )

    def _attributes(self, node: onnx_ir.Node) -> dict[str, Any]:
        found = {}
        for name, attribute in node.attributes.items():
            if (value := attribute.value) is not None:
                if attribute.type == onnx_ir.AttributeType.TENSOR:
                    value = read_tensor(value, str(node.outputs[0].name), self.path)
                found[name] = list(value) if isinstance(value, tuple) else value
        return found

    def _add(self, node: onnx_ir.Node) -> None:
        """Keeps a tensor for each of a node's outputs. It is opaque where the node cannot be translated."""
        known = self.tensors
        for value in node.inputs:
            if value is not None and value not in known:
                raise InputError(f"{_label(node)} reads {value.name!r}, which no earlier node gives")
        inputs = [None if value is None else known[value] for value in node.inputs]
        try:
            results, reason = self.node(node, inputs), "gives an extra output"
        except NotRowwise as refusal:
            results, reason = [], str(refusal)
        bodies = [*subgraphs_of(node), self.model.functions.get(node.op_identifier())]
        for inner in (inner for body in bodies if body for inner in body.all_nodes()):
            inputs += [known[value] for value in inner.inputs if value is not None and value in known]
            if inner.op_type in ("MatMul", "Gemm"):
                self.subgraph_with_matmul = _label(node)
        if rest := node.outputs[len(results) :]:
            call = self._call(node, inputs, {})
            results += [call.opaque(reason, _width(value)) for value in rest]
        for value, result in zip(node.outputs, results, strict=False):
            result = movement.with_rank(result, len(_sizes(value))) if result.axes is None else result
            known[value] = replace(result, dtype=_dtype(value)) if result.dtype is None else result
