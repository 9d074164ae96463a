"""One layer's attention sublayer: the work on each token before and after it, and its `Attend` step."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ffncc.frontends.checkpoint.model.rotary import Rotary, read_rotary
from ffncc.frontends.checkpoint.model.weights import StackReader
from ffncc.frontends.tensors import LazyTensor
from ffncc.ir import Array, Node, Residual, Weight
from ffncc.ir.block import Dense, Normalizer
from ffncc.ir.model import Attend
from ffncc.support.errors import InputError

# MPNet's buckets for each direction: one for each near distance, and the rest evenly in the logarithm.
_BUCKETS, _NEAR, _FAR = 16, 8, 128


@dataclass(frozen=True)
class AttentionWeights:
    """The projections and norms around one layer's attention."""

    qkv: tuple[Dense, ...]
    output: Dense
    pre_norm: Normalizer | None = None
    sandwich_norm: Normalizer | None = None
    post_norm: Normalizer | None = None

    def before(self, x: Node) -> list[Node]:
        """From the residual stream to q, k and v."""
        normed = self.pre_norm(x) if self.pre_norm else x
        return [projection(normed) for projection in self.qkv]

    def after(self, x: Node, attended: Node) -> Node:
        """Adds what attention gave to the residual stream."""
        y = self.output(attended)
        y = Residual(self.sandwich_norm(y) if self.sandwich_norm else y, x)
        return self.post_norm(y) if self.post_norm else y


class AttentionReader:
    """Reads the attention sublayers of a stack."""

    def __init__(self, reader: StackReader) -> None:
        self.reader, self.columns, self.config = reader, reader.columns.attention, reader.config
        self.heads = self.columns.heads.count(self.config)
        self.kv_heads = self.columns.kv_heads.count(self.config, self.heads)
        self.head_dim = self.columns.head_dim.count(self.config, max(1, reader.d_model // self.heads))
        if self.heads % self.kv_heads:
            raise InputError(
                f"config.json has {self.columns.kv_heads.key} = {self.kv_heads}; "
                f"expected a divisor of its {self.heads} heads"
            )

    def rotary(self, layer: int) -> Rotary | None:
        if not self.columns.rotary:
            return None
        return read_rotary(
            self.columns.rotary, self.config, self.head_dim, self.columns.is_local(self.config, layer)
        )

    def step(self, layer: int, output: str, inputs: tuple[str, ...], bias: Weight | None) -> Attend:
        columns, config = self.columns, self.config
        step = Attend(
            (output,),
            inputs,
            self.heads,
            self.kv_heads,
            columns.scale(config, layer, self.head_dim),
            columns.causal(config),
            window=columns.window(config) if columns.is_local(config, layer) else None,
            cap=None if columns.cap.read(config) is None else columns.cap.number(config),
            bias=bias,
        )
        if not columns.head_norms:
            return step
        q_norm, k_norm = (
            self._head_norm(role, self.reader.path(layer) + module)
            for role, module in zip(("q_norm", "k_norm"), columns.head_norms, strict=True)
        )
        return replace(step, q_norm=q_norm, k_norm=k_norm, norm_eps=self.reader.eps)

    def _head_norm(self, role: str, module: str) -> Weight:
        scale = self.reader.weight(role, f"{module}.weight", self.head_dim)
        return Weight(role, 1 + scale.dense()) if self.reader.family.norm == "rms1" else scale

    def distance_bias(self, max_length: int) -> Weight | None:
        """MPNet's bias, spelled out for every distance from a query to a key."""
        if not self.columns.distance_bias:
            return None
        name = f"{self.reader.base}{self.columns.distance_bias}.weight"
        table = self.reader.weight("distance_bias", name, None, self.heads)
        if table.shape[0] < 2 * _BUCKETS:
            raise InputError(f"{name} has {table.shape[0]} buckets; expected {2 * _BUCKETS}")
        distances = np.arange(1 - max_length, max_length)
        sizes = np.abs(distances)
        steps = np.log2(np.maximum(sizes, _NEAR) / _NEAR) / np.log2(_FAR / _NEAR) * (_BUCKETS - _NEAR)
        buckets = np.where(sizes < _NEAR, sizes, np.minimum(_NEAR + steps.astype(int), _BUCKETS - 1))
        return Weight(table.name, np.ascontiguousarray(table.dense()[buckets + _BUCKETS * (distances > 0)].T))

    def weights(self, layer: int) -> AttentionWeights:
        reader, columns, path = self.reader, self.columns, self.reader.path(layer)
        bias = (columns.output_bias or columns.bias).read(self.config)
        width, form = self.heads * self.head_dim, reader.family.form
        output = reader.linear(path + columns.output, reader.d_model, width, bias, reader.family.transposed)
        weights = AttentionWeights(
            tuple(reader.dense(role, linear) for role, linear in zip("qkv", self._qkv(path), strict=True)),
            reader.dense("o", output),
        )
        if layer == 0 and not columns.first_norm:
            return weights
        norm = reader.norm("attention_norm", path + columns.norms[0])
        if form == "post":
            return replace(weights, post_norm=norm)
        sandwich = reader.norm("attention_sandwich", path + columns.norms[1]) if form == "sandwich" else None
        return replace(weights, pre_norm=norm, sandwich_norm=sandwich)

    def _qkv(self, path: str) -> list[list[LazyTensor]]:
        reader, columns = self.reader, self.columns
        linear = partial(
            reader.linear,
            d_in=reader.d_model,
            bias=columns.bias.read(self.config),
            transposed=reader.family.transposed,
        )
        widths = [count * self.head_dim for count in (self.heads, self.kv_heads, self.kv_heads)]
        if len(columns.qkv) > 1:
            parts = [linear(path + module, width) for module, width in zip(columns.qkv, widths, strict=True)]
        else:
            fused = linear(path + columns.qkv[0], sum(widths))
            rows = np.arange(sum(widths))
            if columns.by_head:
                rows = rows.reshape(self.heads, 3, self.head_dim).swapaxes(0, 1).ravel()
            parts = [_rows_of(fused, some) for some in np.split(rows, np.cumsum(widths[:2]))]
        if columns.rotary and columns.rotary.channels:
            # Neighbours that turn together move to where `Attend` pairs them, which leaves q·k as it is.
            turning, head = columns.rotary.channels.count(self.config), np.arange(self.head_dim)
            head = np.concatenate([head[:turning:2], head[1:turning:2], head[turning:]])
            rows = (np.arange(self.heads)[:, None] * self.head_dim + head).ravel()
            parts[:2] = [_rows_of(part, rows) for part in parts[:2]]
        return parts


def _rows_of(linear: list[LazyTensor], rows: Array) -> list[LazyTensor]:
    """The linear module that gives only these outputs, in this order."""

    def pick(tensor: LazyTensor) -> LazyTensor:
        return replace(tensor, shape=(len(rows), *tensor.shape[1:]), whole=lambda: tensor.read()[rows])

    return [pick(tensor) for tensor in linear]
