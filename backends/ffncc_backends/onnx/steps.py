"""Lowers a whole model to an ONNX model that takes a padded batch.

The padding is dropped on the way in, so values are packed rows as in the IR. Attention and pooling gather
their texts side by side again, each from its first token, so it does not matter where the padding was.
"""

import numpy as np
import onnx_ir
from onnx_ir import DataType

from ffncc.ir import Weight
from ffncc.ir.model import Attend, Call, Lookup, Model, Pool, Positions, Step
from ffncc.ir.onnx_origin import Piece
from ffncc_backends.onnx.builder import Builder, Value
from ffncc_backends.onnx.lower import Lowered, add_output, emit, empty_graph, finish

IDS, MASK, TYPES, PROMPT = "input_ids", "attention_mask", "token_type_ids", "prompt_tokens"
_AXES: list[str | int] = ["batch", "sequence"]
_ZERO, _ONE = np.int64(0), np.int64(1)


def _count_to(limit: Value) -> Value:
    return limit.builder.op("Range", _ZERO, limit, _ONE)


def _flat_indices(flags: Value) -> Value:
    return flags.op("Reshape", [-1]).op("NonZero").op("Squeeze", [0])


class _Layout:
    """Moves values between the caller's padded batch, packed rows, and (texts, longest) side by side."""

    def __init__(self, mask: Value) -> None:
        self.given = mask.to(DataType.BOOL)
        # A row that is all padding counts as its first token, so that no text is empty.
        is_empty = self.given.to(DataType.INT64).op("ReduceSum", [1]).op("Equal", _ZERO)
        is_first = _count_to(mask.op("Shape").op("Gather", _ONE)).op("Equal", _ZERO)
        self._kept = self.given.op("Or", is_empty.op("And", is_first)).to(DataType.INT64)
        self._kept_indices = _flat_indices(self._kept)
        self.lengths = self._kept.op("ReduceSum", [1])  # (texts, 1)
        self.starts = self.lengths.op("CumSum", _ZERO, exclusive=1)
        self.places = _count_to(self.lengths.op("ReduceMax", keepdims=0))
        self.is_token = self.places.op("Less", self.lengths)
        # Padding repeats its own text's last token, so one text's NaN cannot reach another.
        self._rows = self.starts + self.places.op("Min", self.lengths - _ONE)
        self._token_indices = _flat_indices(self.is_token)
        self.positions = self.count_in_text(self._kept) - _ONE

    def pack(self, padded: Value) -> Value:
        """From the caller's (batch, sequence) to (tokens,)."""
        return padded.op("Reshape", [-1]).op("Gather", self._kept_indices)

    def count_in_text(self, flags: Value) -> Value:
        """For each token, how many of its text's tokens up to itself have the flag. `flags` are padded."""
        return self.pack((flags.to(DataType.INT64) * self._kept).op("CumSum", _ONE))

    def unpack(self, rows: Value) -> Value:
        """From packed rows to the caller's (batch, sequence, width), with zeros as padding."""
        counts = self._kept.op("Reshape", [-1]).op("CumSum", _ZERO).op("Reshape", self._kept.op("Shape"))
        return rows.op("Pad", [1, 0, 0, 0]).op("Gather", counts * self.given.to(DataType.INT64))

    def side_by_side(self, rows: Value) -> Value:
        return rows.op("Gather", self._rows)

    def end_to_end(self, rows: Value) -> Value:
        """From (texts × longest, width) to packed rows."""
        return rows.op("Gather", self._token_indices)


class _ModelLowering:
    """Emits each step on packed rows."""

    def __init__(self, b: Builder, ports: dict[str, Value]) -> None:
        self.b, self.ports, self.layout = b, ports, _Layout(ports[MASK])
        self._masks: dict[object, Value] = {}

    def step(self, step: Step, inputs: list[Value]) -> list[Value]:
        match step:
            case Lookup():
                return [self._look_up(step)]
            case Positions():
                return [self.layout.positions.to().op("Unsqueeze", [1])]
            case Call():
                return emit(self.b, step.graph.expanded(), inputs)
            case Attend():
                return [self._attend(step, *inputs)]
            case Pool():
                return [self._pool(step, *inputs)]
        raise AssertionError(f"{step} is no step of a model")

    def _look_up(self, step: Lookup) -> Value:
        layout, table = self.layout, step.table
        if step.padding_id is not None:
            counted = self._differs_from(step.padding_id)
            rows = layout.count_in_text(counted) * layout.pack(counted).to(DataType.INT64) - _ONE
        elif step.by == "position":
            rows = layout.positions
        else:
            name = IDS if step.by == "id" else TYPES
            rows = layout.pack(self.ports[name]) if name in self.ports else layout.positions * _ZERO
        rows = rows + np.int64(step.first_row) if step.first_row else rows
        if table.scales is None:  # Only the rows that are read are widened.
            return self.b.stored(Piece(table)).op("Gather", rows).to()
        return self.b.weight(table).op("Gather", rows)

    def _differs_from(self, token: int) -> Value:
        return self.ports[IDS].op("Equal", np.int64(token)).op("Not")

    def _attend(self, step: Attend, q: Value, k: Value, v: Value, angles: Value | None = None) -> Value:
        """Scores are (texts, kv_heads, heads in a group, queries, keys)."""
        layout, group = self.layout, step.heads // step.kv_heads
        query_angles = angles
        if angles and step.only:
            query_angles = angles.op("Gather", (layout.starts + self._query_places(step)).op("Squeeze", [1]))
        q = self._by_head(step, q, step.heads, step.q_norm, query_angles)
        q = q.op("Unsqueeze", [1]) if step.only else layout.side_by_side(q)
        k = layout.side_by_side(self._by_head(step, k, step.kv_heads, step.k_norm, angles))
        v = layout.side_by_side(self._by_head(step, v, step.kv_heads, None, None))

        def grouped(heads: Value, size: int, *last_axes: int) -> Value:
            heads = heads.op("Reshape", [0, 0, step.kv_heads, size, -1])
            return heads.op("Transpose", perm=[0, 2, 3, *last_axes])

        scores = grouped(q, group, 1, 4).op("MatMul", grouped(k, 1, 4, 1)) * float(step.scale)
        if step.cap:
            scores = (scores / float(step.cap)).op("Tanh") * float(step.cap)
        mixed = (scores + self._mask(step)).op("Softmax").op("MatMul", grouped(v, 1, 1, 4))
        rows = mixed.op("Transpose", perm=[0, 3, 1, 2, 4]).op("Flatten", axis=2)
        return rows if step.only else layout.end_to_end(rows)

    def _by_head(
        self, step: Attend, rows: Value, heads: int, norm: Weight | None, angles: Value | None
    ) -> Value:
        """Returns (rows, heads, head_dim), normalised and rotated."""
        x = rows.op("Reshape", [0, heads, -1])
        if norm:
            x = x / ((x * x).op("ReduceMean", [2]) + float(step.norm_eps)).op("Sqrt") * self.b.weight(norm)
        if not angles:
            return x
        cos, sin = self.b.ops("Split", 2, angles.op("Unsqueeze", [1]), axis=2, num_outputs=2)
        half = cos.op("Shape", start=2)
        sizes = half.op("Concat", half, x.op("Shape", start=2) - half - half, axis=0)
        first, second, rest = self.b.ops("Split", 3, x, sizes, axis=2)
        return (first * cos - second * sin).op("Concat", second * cos + first * sin, rest, axis=2)

    def _query_places(self, step: Attend) -> Value:
        """Returns each query's position, as (texts or 1, queries)."""
        if step.only == "last":
            return self.layout.lengths - _ONE
        return (
            self.b.value(np.zeros((1, 1), np.int64)) if step.only else self.layout.places.op("Unsqueeze", [0])
        )

    def _mask(self, step: Attend) -> Value:
        """Returns what is added to the scores: any bias, and −inf for a key that is hidden."""
        key = step.causal, step.window, step.only, step.bias, step.kv_heads
        if key not in self._masks:
            distances = self.layout.places - self._query_places(step).op("Unsqueeze", [2])
            seen = self.layout.is_token.op("Unsqueeze", [1])
            if step.causal:
                seen = seen.op("And", distances.op("LessOrEqual", _ZERO))
            if step.window is not None:
                seen = seen.op("And", distances.op("Abs").op("LessOrEqual", np.int64(step.window)))
            mask = seen.op("Where", 0, -np.inf).op("Unsqueeze", [1, 2])
            if step.bias:
                table = self.b.weight(step.bias).op("Reshape", [step.kv_heads, -1, step.bias.shape[1]])
                bias = table.op("Gather", distances + np.int64(step.bias.shape[1] // 2), axis=2)
                mask = mask + bias.op("Transpose", perm=[2, 0, 1, 3, 4])
            self._masks[key] = mask
        return self._masks[key]

    def _pool(self, step: Pool, rows: Value) -> Value:
        layout, places = self.layout, self.layout.places
        start, stop = self.ports[PROMPT] if step.skips_prompt else self.b.value(_ZERO), layout.lengths
        if step.padding_id is not None:
            counted = layout.side_by_side(layout.pack(self._differs_from(step.padding_id)))
            stop = (counted.op("And", layout.is_token).to(DataType.INT64) * (places + _ONE)).op(
                "ReduceMax", [1]
            )
        if step.kind in ("first", "last"):
            has_tokens = start.op("Less", stop)
            place = (start if step.kind == "first" else stop - _ONE) * has_tokens.to(DataType.INT64)
            row = rows.op("Gather", (layout.starts + place).op("Squeeze", [1]))
            may_be_zeros = step.kind == "last" and step.skips_prompt and step.padding_id is None
            return has_tokens.op("Where", row, 0) if may_be_zeros else row
        pooled = places.op("GreaterOrEqual", start).op("And", places.op("Less", stop)).op("Unsqueeze", [2])
        if step.kind == "max":
            return pooled.op("Where", layout.side_by_side(rows), -np.inf).op("ReduceMax", [1], keepdims=0)
        weights = pooled.to()
        if step.kind == "weighted":
            weights = weights * (places + _ONE).to().op("Unsqueeze", [1])
        total = weights.op("ReduceSum", [1], keepdims=0).op("Max", 1)
        sums = (layout.side_by_side(rows) * weights).op("ReduceSum", [1], keepdims=0)
        return sums / (total.op("Sqrt") if step.kind == "root" else total)


def lower_model(model: Model) -> Lowered:
    interface = model.interface
    names = [IDS, MASK, TYPES] if interface.token_types > 1 else [IDS, MASK]
    ports = [onnx_ir.val(name, DataType.INT64, _AXES) for name in names]
    b = Builder(body := empty_graph("model", ports))
    if any(isinstance(step, Pool) and step.skips_prompt for step in model.steps):
        # An input that is also an initializer is optional.
        none = onnx_ir.Tensor(np.zeros((), np.int64), name=PROMPT)
        body.inputs.append(prompt := onnx_ir.val(PROMPT, DataType.INT64, [], const_value=none))
        body.register_initializer(prompt)
    lowering = _ModelLowering(b, {str(port.name): Value(b, port) for port in body.inputs})
    values: dict[str, Value] = {}
    for step in model.steps:
        values.update(zip(step.outputs, lowering.step(step, [values[n] for n in step.inputs]), strict=True))
    name, y = "embeddings" if interface.task.endswith("embedder") else "logits", values[model.output]
    if interface.answers_tokens:
        add_output(body, lowering.layout.unpack(y), name, [*_AXES, interface.width])
    else:
        add_output(body, y.op("Identity"), name, [_AXES[0], interface.width])
    return finish(body, b)
