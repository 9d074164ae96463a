"""Picks the tokens of the user's sample that a plan is measured on, and those that it is calibrated on."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ffncc.compiler.check import Reference
from ffncc.ir import Array, Graph
from ffncc.support.arrays import as_float32
from ffncc.support.errors import InputError

MIN_TOKENS = 128
MAX_TOKENS = 768  # Bounds the time to plan, however long the sample.
_EXTREMES = 16  # Of a longer sample, so many of the largest and of the smallest tokens are always kept.
_CALIBRATION_TOKENS = 256
_MADE_UP_TOKENS = 48


def reference_for(graph: Graph, sample: Any) -> Reference:
    """The right answers on the sample's tokens, or on the probes if there is no sample."""
    if sample is None:
        return Reference(graph)
    try:
        rows = graph.ports.rows(**_named(graph, sample))[1]
    except InputError as error:
        raise type(error)(f"sample: {error}") from error
    if len(rows[0]) < MIN_TOKENS:
        raise InputError(f"sample: has {len(rows[0])} tokens; give at least {MIN_TOKENS}, from real inputs")
    if not all(np.isfinite(each).all() for each in rows):
        raise InputError("sample: holds NaN or infinity; expected numbers that are finite in float32")
    kept = _choose(rows[0])
    if len(kept) < MIN_TOKENS // 2:
        raise InputError(f"sample: only {len(kept)} of its tokens differ; give {MIN_TOKENS} different ones")
    return Reference(graph, *(each[kept] for each in rows), label="sample")


def made_up(graph: Graph) -> Reference:
    """Gaussian tokens, to plan on where there is no sample."""
    rng = np.random.default_rng(0)
    return Reference(
        graph, *(rng.standard_normal((_MADE_UP_TOKENS, n), np.float32) for n in graph.ports.inputs.values())
    )


def calibration_tokens(count: int) -> Array:
    """At most half of the tokens, evenly spread. The rest stay unseen until a plan is measured."""
    return _spread(count, min(_CALIBRATION_TOKENS, count // 2))


def _named(graph: Graph, sample: Any) -> dict[str, Any]:
    names = list(graph.inputs)
    if isinstance(sample, Mapping):
        if names[0] not in sample or set(sample) - {*names, "residual"}:
            raise InputError(f"holds {list(sample)}; expected {', '.join(names)}")
        named = dict(sample)
    elif isinstance(sample, tuple) and (
        len(sample) == len(names) > 1 or (len(sample) == 2 and sample[1] is None)
    ):
        named = dict(zip(names, sample, strict=False))
    else:
        named = {names[0]: sample}
    if "residual" in names[1:] and named.get("residual") is None:
        # With nothing added to it, the FFN's own error is what the plan must hold.
        leading = as_float32(names[0], named[names[0]]).shape[:-1]
        named["residual"] = np.zeros((*leading, graph.inputs["residual"].width), np.float32)
    return named


def _choose(x: Array) -> Array:
    """Picks distinct tokens, since a repeat proves nothing; of too many, the extremes and an even spread."""
    distinct = np.sort(list({hash(row.tobytes()): token for token, row in enumerate(x)}.values()))
    if len(distinct) <= MAX_TOKENS:
        return distinct
    by_size = distinct[np.argsort(np.maximum(x.max(axis=-1), -x.min(axis=-1))[distinct])]
    extremes = np.concatenate([by_size[:_EXTREMES], by_size[-_EXTREMES:]])
    others = np.setdiff1d(distinct, extremes)
    return np.union1d(extremes, others[_spread(len(others), MAX_TOKENS - len(extremes))])


def _spread(count: int, wanted: int) -> Array:
    return np.arange(wanted) * count // wanted
