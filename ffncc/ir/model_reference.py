"""What each step of a model means, in plain NumPy. In float64 this is the definition of the right answer."""

from collections.abc import Callable

import numpy as np
import numpy.typing as npt

from ffncc.ir.model import Attend, Call, Lookup, Model, Pool, Positions, Refine, Step
from ffncc.ir.reference import outputs_of
from ffncc.ir.weights import Weight
from ffncc.support.arrays import Array
from ffncc.support.batch import Batch

_QUERIES_AT_ONCE = 128  # so that memory grows with a text's length, and not with its square

# Computes a step's outputs from its inputs.
RunStep = Callable[[Step, list[Array]], list[Array]]


def answers_of(model: Model, batch: Batch, dtype: npt.DTypeLike = np.float64) -> Array:
    """The model's answers for `batch`, as packed rows."""
    return run_steps(model, lambda step, inputs: compute_step(step, inputs, batch, dtype))


def run_steps(model: Model, run: RunStep) -> Array:
    """Passes values from step to step, and drops each one after its last reader."""
    last_reader = {name: step for step in model.steps for name in step.inputs}
    values: dict[str, Array] = {}
    for step in model.steps:
        values.update(zip(step.outputs, run(step, [values[name] for name in step.inputs]), strict=True))
        for name in set(step.inputs):
            if last_reader[name] is step:
                del values[name]
    return values[model.output]


@np.errstate(all="ignore")  # NaN and infinity are values here, not faults.
def compute_step(step: Step, inputs: list[Array], batch: Batch, dtype: npt.DTypeLike) -> list[Array]:
    match step:
        case Lookup():
            return [step.table.dense(dtype, _table_rows(step, batch))]
        case Positions():
            return [batch.positions[:, None].astype(dtype)]
        case Call():
            return outputs_of(step.graph, *inputs, dtype=dtype)
        case Refine():
            return [inputs[0] @ step.table.dense(dtype).T]
        case Attend():
            q, *others = inputs
            texts = [
                attend(step, q[text, None] if step.only else q[rows], *(each[rows] for each in others))
                for text, rows in enumerate(batch.rows())
            ]
            return [np.concatenate(texts)]
        case Pool():
            return [
                np.stack([_pool(step, inputs[0][r], batch.ids[r], batch.prompt_tokens) for r in batch.rows()])
            ]
    raise AssertionError(f"{step} is no step of a model")


def _table_rows(step: Lookup, batch: Batch) -> Array:
    if step.padding_id is None:
        return step.first_row + {"id": batch.ids, "type": batch.types, "position": batch.positions}[step.by]
    counted = batch.ids != step.padding_id
    counts = np.concatenate([np.cumsum(counted[rows]) for rows in batch.rows()])
    return np.asarray(step.first_row - 1 + counts * counted)


def attend(step: Attend, q: Array, k: Array, v: Array, angles: Array | None = None) -> Array:
    """Attention within one text. If there are fewer queries than keys, they are the last tokens'."""
    length, head_dim = len(k), q.shape[1] // step.heads
    keys = np.arange(length)
    queries = {None: keys[length - len(q) :], "first": keys[:1], "last": keys[-1:]}[step.only]

    def by_head(rows: Array, norm: Weight | None, positions: Array | None) -> Array:
        """From (tokens, channels) to (kv_heads, heads in a group, tokens, head_dim)."""
        heads = rows.reshape(len(rows), step.kv_heads, -1, head_dim).transpose(1, 2, 0, 3)
        if norm:
            size = np.sqrt(np.mean(np.square(heads, dtype=np.float64), -1, keepdims=True) + step.norm_eps)
            heads = (heads / size).astype(rows.dtype) * norm.dense(rows.dtype)
        return heads if angles is None or positions is None else _rotated(heads, angles[positions])

    q, k, v = by_head(q, step.q_norm, queries), by_head(k, step.k_norm, keys), by_head(v, None, None)
    mixed = np.empty_like(q)
    for start in range(0, len(queries), _QUERIES_AT_ONCE):
        some = slice(start, start + _QUERIES_AT_ONCE)
        mixed[:, :, some] = _weights(step, q[:, :, some] @ k.swapaxes(-1, -2), keys - queries[some, None]) @ v
    return mixed.transpose(2, 0, 1, 3).reshape(len(queries), -1)


def _rotated(heads: Array, angles: Array) -> Array:
    """The rotary embedding; Su et al. 2021, arXiv:2104.09864."""
    cos, sin = np.split(angles, 2, axis=-1)
    first, second, rest = np.split(heads, [cos.shape[-1], angles.shape[-1]], axis=-1)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)


def _weights(step: Attend, products: Array, distances: Array) -> Array:
    """The softmax of the scores. `distances` are each key's position less each query's."""
    scores = products * step.scale
    if step.cap:
        scores = np.tanh(scores / step.cap) * step.cap
    if step.bias:
        scores += step.bias.dense(scores.dtype)[:, distances + step.bias.shape[1] // 2].reshape(scores.shape)
    if step.causal:
        scores[..., distances > 0] = -np.inf
    if step.window is not None:
        scores[..., np.abs(distances) > step.window] = -np.inf
    powers = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return np.asarray(powers / powers.sum(axis=-1, keepdims=True))


def _pool(step: Pool, rows: Array, ids: Array, prompt_tokens: int) -> Array:
    stop = (
        len(rows) if step.padding_id is None else np.flatnonzero(ids != step.padding_id).max(initial=-1) + 1
    )
    positions = np.arange(prompt_tokens * step.skips_prompt, stop)
    if step.kind == "last" and step.padding_id is None and not len(positions):
        return np.zeros(rows.shape[1], rows.dtype)
    if step.kind in ("first", "last"):
        return np.asarray(rows[positions[0 if step.kind == "first" else -1] if len(positions) else 0])
    if step.kind == "max":
        return np.asarray(rows[positions].max(axis=0, initial=-np.inf))
    weights = (positions + 1 if step.kind == "weighted" else np.ones(len(positions))).astype(np.float64)
    total = max(weights.sum(), 1)
    return np.asarray(
        weights @ rows[positions] / (np.sqrt(total) if step.kind == "root" else total), rows.dtype
    )
