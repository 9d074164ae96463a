"""Writes the model with a kernel in place of each partition, as files or as a session."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
import onnx_ir as ir
from onnx import TensorProto, helper

from ffncc.hosts.partitioner import Partition, Partitioning
from ffncc.onnxruntime.attention import attention_kernels
from ffncc.onnxruntime.graphs import reads_of
from ffncc.onnxruntime.library import LIBRARY, PAGE, PackedWeights, PartitionCode, write_library
from ffncc.onnxruntime.model import DOMAIN, SourceModel
from ffncc.onnxruntime.session import MODEL, Session

DATA = f"{MODEL}.data"
DATA_SIGNATURE = b"Weights for the model.onnx that ffncc wrote beside this file.\n"
_SMALL_BYTES = 1024  # A runtime needs no data file to look at a tensor that is smaller than this.


def _external(tensor: TensorProto, offset: int, length: int) -> TensorProto:
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in {"location": DATA, "offset": offset, "length": length}.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def _next_page(file: BinaryIO) -> int:
    """Seeks to the first page past the end, since ONNX Runtime maps only tensors that start on a page."""
    return file.seek(-file.seek(0, os.SEEK_END) % PAGE, os.SEEK_CUR)


class Rewriter:
    """Writes the accelerated model, its data and its library into a private `folder`, for any kernels.

    The initializers that stay the runtime's are written only once.
    """

    def __init__(self, model: SourceModel, partitioning: Partitioning, folder: Path) -> None:
        self.folder, self._new_name = folder, model.new_name
        self._steps = [step if isinstance(step, Partition) else step.node for step in partitioning.steps]
        self.attention = attention_kernels(step for step in self._steps if isinstance(step, ir.Node))
        self._frame = onnx.ModelProto()
        self._frame.CopyFrom(model.frame)
        read = {value for step in self._steps if isinstance(step, ir.Node) for value in reads_of(step)}
        with (folder / DATA).open("wb") as file:
            file.write(DATA_SIGNATURE)
            for name, value in model.graph.initializers.items():
                if value in read or value.is_graph_output():
                    self._frame.graph.initializer.append(_stored(model.initializer(name), file))
            self._end = file.tell()

    def write(self, kernels: Mapping[Partition, PartitionCode]) -> None:
        self._write(kernels, (), lends=False)

    def session(
        self, kernels: Mapping[Partition, PartitionCode], options: Any, shown: Sequence[str]
    ) -> Session:
        """Opens a session that borrows the kernels' weights, for one target, and also gives `shown`."""
        lent = {name: packed.data for name, packed in self._write(kernels, shown, lends=True).items()}
        return Session(self.folder, options, lent)

    def _write(
        self, kernels: Mapping[Partition, PartitionCode], shown: Sequence[str], lends: bool
    ) -> dict[str, PackedWeights]:
        attention = list(dict.fromkeys(self.attention.values()))
        domain = write_library(list(kernels.values()), attention, self.folder / LIBRARY)
        proto, numbers = onnx.ModelProto(), {partition: number for number, partition in enumerate(kernels)}
        proto.CopyFrom(self._frame)
        graph, tensors = proto.graph, _WeightNames(self._new_name)
        for step in self._steps:
            if isinstance(step, Partition):
                node = graph.node.add(op_type="Partition", domain=DOMAIN, name=f"ffncc: {step.graph.name}")
                node.input.extend([tensors.name(kernels[step].hot), tensors.name(kernels[step].cold)])
                node.input.extend(value.name for value in step.inputs)
                node.output.extend(value.name for value in step.outputs)
                node.attribute.append(helper.make_attribute("number", numbers[step]))
            else:
                ir.serde.serialize_node_into(node := graph.node.add(), step)
                if node.domain == DOMAIN:
                    number = attention.index(self.attention[node.name])
                    node.attribute.append(helper.make_attribute("number", number))
            if node.domain == DOMAIN:
                node.domain = domain
        proto.opset_import.add(domain=domain, version=1)
        listed = {port.name for port in graph.output}
        graph.output.extend(helper.make_empty_tensor_value_info(name) for name in shown if name not in listed)
        with (self.folder / DATA).open("r+b") as file:
            file.truncate(self._end)
            for name, packed in tensors.named.items():
                offset = _next_page(file)
                if not lends:
                    file.write(packed.data.data)
                file.truncate(offset + len(packed.data))  # What is lent leaves a hole, which takes no room.
                tensor = TensorProto(name=name, data_type=TensorProto.UINT8, dims=[len(packed.data)])
                graph.initializer.append(_external(tensor, offset, len(packed.data)))
        (self.folder / MODEL).write_bytes(proto.SerializeToString())
        return tensors.named


def _stored(tensor: TensorProto, file: BinaryIO) -> TensorProto:
    """Moves a large tensor's bytes to the end of the data file."""
    if len(data := tensor.raw_data) < _SMALL_BYTES:
        return tensor
    offset = _next_page(file)
    file.write(data)
    return _external(
        TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims), offset, len(data)
    )


class _WeightNames:
    """Names the packed weights, with one name for equal ones, so that layers which share weights still do."""

    def __init__(self, new_name: Callable[[], str]) -> None:
        self.named: dict[str, PackedWeights] = {}
        self._names: dict[tuple[int, int], str] = {}
        self._new_name = new_name

    def name(self, packed: PackedWeights) -> str:
        key = packed.checksum, len(packed.data)
        if key not in self._names or not np.array_equal(packed.data, self.named[self._names[key]].data):
            self._names[key] = self._new_name()
            self.named[self._names[key]] = packed
        return self._names[key]
