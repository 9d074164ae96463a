"""Reads an ONNX file within the limits on its size. A tensor is read only when it is needed."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import onnx_ir
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from ffncc.frontends.formats import is_inside, reading
from ffncc.frontends.terms import Constant
from ffncc.ir import Array
from ffncc.support.errors import InputError, UnsupportedError
from ffncc.support.inputs import protect

MAX_FILE_BYTES = (1 << 31) - 1  # protobuf's own limit; larger models keep their weights in data files
OLDEST_OPSET = 11  # Before it, Clip and Slice took attributes, and negative axes were not defined.
MAX_NODES = 500_000  # An unfused export of a decoder has about 300 for each layer.
MAX_FUNCTION_DEPTH = 32
MAX_FUNCTIONS = 4096  # onnx-ir's inliner compares the names of every pair.
_BYTES_PER_NODE = 256  # A function's long lists cost time at each call, so they count as nodes.
STANDARD_DOMAINS = ("", "ai.onnx")


def read_model(path: Path) -> onnx.ModelProto:
    with reading(path, "an ONNX model", DecodeError):
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError("is larger than the 2 GiB that an ONNX file can be; save it with external data")
        data = path.read_bytes()
        if data.startswith(b"version https://git-lfs"):
            raise InputError("is a Git LFS pointer, not the model; run `git lfs pull`")
        model = onnx.load_model_from_string(data)
        if not model.graph.output or not _opsets(model):
            raise ValueError("it has no outputs, or no opset")
    protect(*(path.parent / location for location in set(_data_locations(model.graph))))
    return check_model(model)


def _opsets(model: onnx.ModelProto) -> list[int]:
    return [entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS]


def check_model(model: onnx.ModelProto) -> onnx.ModelProto:
    opset, newest = next(iter(_opsets(model)), 0), onnx.defs.onnx_opset_version()
    if not OLDEST_OPSET <= opset <= newest:
        raise UnsupportedError(f"has opset {opset}; export it with one from {OLDEST_OPSET} to {newest}")
    return model


def _data_locations(graph: onnx.GraphProto) -> Iterator[str]:
    """The data file of every tensor. The model needs them all, though a block is read from only a few."""
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for tensor in (*graph.initializer, *(attribute.t for attribute in attributes)):
        yield from (str(entry.value) for entry in tensor.external_data if entry.key == "location")
    for attribute in attributes:
        if attribute.HasField("g"):
            yield from _data_locations(attribute.g)


def deserialize(model: onnx.ModelProto, path: Path) -> onnx_ir.Model:
    """The model as a graph of nodes and values. No tensor is read."""
    _check_size(model)
    log, quiet = logging.getLogger(onnx_ir.serde.__name__), logging.Filter("nothing")
    log.addFilter(quiet)  # It warns of the faults that the translation refuses by name.
    try:
        return onnx_ir.serde.deserialize_model(model)
    except (onnx_ir.serde.SerdeError, TypeError, ValueError) as error:
        cause: BaseException = error
        while cause.__cause__:  # The outer messages quote whole nodes.
            cause = cause.__cause__
        raise InputError(f"{path} is damaged, cut short or not an ONNX model ({cause!s:.300})") from error
    finally:
        log.removeFilter(quiet)


def operator_of(node: onnx_ir.Node | None) -> str:
    """Gives a node's operator, with its domain unless that is the standard one, or "" for no node."""
    if node is None:
        return ""
    return str(node.op_type) if node.domain in STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"


def subgraphs_of(node: onnx_ir.Node) -> list[onnx_ir.Graph]:
    """Lists the graphs in a node's attributes."""
    values = (attribute.value for attribute in node.attributes.values())
    each = (item for value in values for item in (value if isinstance(value, tuple | list) else [value]))
    return [item for item in each if isinstance(item, onnx_ir.Graph)]


def _check_size(model: onnx.ModelProto) -> None:
    if len(model.functions) > MAX_FUNCTIONS:
        raise UnsupportedError(f"has more than {MAX_FUNCTIONS:,} local functions; export it without them")
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}

    @cache
    def expanded(key: tuple[str, str, str], depth: int) -> int:
        if depth > MAX_FUNCTION_DEPTH:
            raise UnsupportedError(f"nests its functions more than {MAX_FUNCTION_DEPTH} deep")
        return count(functions[key].node, depth + 1) + int(functions[key].ByteSize()) // _BYTES_PER_NODE

    def count(body: Sequence[onnx.NodeProto], depth: int) -> int:
        total = len(body)
        for node in body if total <= MAX_NODES else ():
            if (key := (node.domain, node.op_type, node.overload)) in functions:
                total += expanded(key, depth)
            for attribute in node.attribute:
                total += sum(count(graph.node, depth) for graph in (attribute.g, *attribute.graphs))
        if total > MAX_NODES:
            raise UnsupportedError(f"has more than {MAX_NODES:,} nodes; export fewer layers at a time")
        return total

    count(model.graph.node, 0)
    if sum(len(function.node) for function in model.functions) > MAX_NODES:
        raise UnsupportedError(f"has functions of more than {MAX_NODES:,} nodes")


def read_tensor(tensor: onnx_ir.TensorProtocol, name: str, model_path: Path | None) -> Constant:
    """A tensor as an unread constant.

    External data is mapped here, since onnx-ir refuses the links that the hub's cache is made of.
    """
    try:
        shape, dtype = tuple(tensor.shape.numpy()), tensor.dtype.numpy()
    except (TypeError, ValueError) as error:
        raise InputError(f"tensor {name!r} has an unknown type") from error
    if any(size < 0 for size in shape):
        raise InputError(f"tensor {name!r} has a negative size")
    external = tensor if isinstance(tensor, onnx_ir.ExternalTensor) else None
    file = model_path if external is None else _data_file(model_path, str(external.location), name)

    def load() -> Array:
        with reading(file, f"the data of tensor {name!r}", TypeError) if file else nullcontext():
            if dtype.kind in "Oc":
                raise ValueError("it holds text or complex numbers")
            if external is None:
                return tensor.numpy()
            return read_bytes(external, name, model_path).view(dtype).reshape(shape)

    return Constant(name, shape, dtype, load)


def read_bytes(tensor: onnx_ir.ExternalTensor, name: str, model_path: Path | None) -> Array:
    file = _data_file(model_path, str(tensor.location), name)
    with reading(file, f"the data of tensor {name!r}", TypeError):
        if tensor.length not in (None, tensor.nbytes):
            raise ValueError(
                f"{tensor.length} bytes are not {tensor.shape.numpy()} of {tensor.dtype.numpy()}"
            )
        return np.asarray(np.memmap(file, np.uint8, "r", tensor.offset or 0, (tensor.nbytes,)))


def _data_file(model_path: Path | None, location: str, name: str) -> Path:
    if not model_path:
        raise InputError(f"tensor {name!r} keeps its data in another file; give the model's path instead")
    file = model_path.parent / location
    if not location.isprintable() or not is_inside(model_path.parent, file):
        raise InputError(f"tensor {name!r} keeps its data in {location!r}, outside the model's folder")
    return file
