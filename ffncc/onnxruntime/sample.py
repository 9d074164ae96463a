"""Inputs to run a model on, the user's or made up, and what to compare of its outputs."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from ffncc.hosts.quality import Results, is_narrow_row, mean_pooled, narrow_as_one, next_words
from ffncc.hosts.text import Batch
from ffncc.ir import Array
from ffncc.onnxruntime.model import Model, inputs_of, operator_of
from ffncc.onnxruntime.session import plain_session
from ffncc.support.arrays import is_torch
from ffncc.support.errors import InputError, raise_if_out_of_memory

Feeds = dict[str, Array]

_NO_GUESS = "does not run on made-up inputs, so the result cannot be checked; give a sample"
_BATCH, _LENGTH = 2, 19
# By a word in the name of a size. The first that fits counts.
_USUAL_SIZES = {"batch": _BATCH, "+": _LENGTH, "past": 0, "channel": 3, "height": 224, "width": 224}
_LEAST_WORDS = 256  # in the logits of a language model


class Sample:
    """`expected` is what ONNX Runtime makes of the original. Without `given` inputs, some are made up."""

    def __init__(self, model: Model, source: Path | onnx.ModelProto, given: Any, threads: int | None) -> None:
        self.names, self.is_made_up = model.outputs, given is None
        guesses = ([feeds] for feeds in _made_up(model)) if given is None else [_batches_of(given, model)]
        with _blaming_runtime("ONNX Runtime cannot open it"):
            original = plain_session(source, threads)
        failures = []
        for batches in guesses:
            self.batches = batches
            try:
                with _blaming_runtime(_NO_GUESS if given is None else "sample: the model does not run on it"):
                    self.expected = self.results(original)
            except InputError as error:
                failures.append(error)
                continue
            if any(np.isfinite(state).all(axis=-1).any() for state in self.expected.states):
                return
        raise failures[0] if failures else InputError("gives no finite numbers to check; give another sample")

    def results(self, session: Any) -> Results:
        runs = [session.run(self.names, feeds) for feeds in self.batches]
        results = _results_of(self.names, runs, self.batches)
        return replace(results, name=f"{results.name}, on made-up inputs") if self.is_made_up else results


@contextmanager
def _blaming_runtime(problem: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Its classes have no common base.
        raise_if_out_of_memory(error, "running the model", "free some, or give a large model by its path")
        raise InputError(f"{problem} ({error!s:.400})") from error


def _dtype(port: onnx.ValueInfoProto) -> np.dtype[Any]:
    if not port.type.tensor_type.elem_type:
        raise InputError(f"its input {port.name!r} is no tensor, so the result cannot be checked")
    return np.dtype(helper.tensor_dtype_to_np_dtype(port.type.tensor_type.elem_type))


def is_decoder(model: Model) -> bool:
    """Whether it takes a cache of keys, and so is mostly called with one token."""
    return any(port.name.startswith("past") for port in model.frame.graph.input)


def _batches_of(sample: Any, model: Model) -> list[Feeds]:
    """A sample is what `run` takes, or a list of such. Arrays that the model does not take are left out."""
    ports = model.frame.graph.input
    if isinstance(sample, Batch):
        sample = _with_empty_cache(sample.feeds(port.name for port in ports), len(sample.ids), ports)
        if lacking := [port.name for port in ports if port.name not in sample]:
            raise InputError(f"--text cannot fill the model's input {lacking[0]!r}; give --sample instead")
    batches = list(sample) if isinstance(sample, list | tuple) else [sample]
    if len(ports) == 1:
        batches = [batch if isinstance(batch, Mapping) else {ports[0].name: batch} for batch in batches]
    if not batches or not all(isinstance(batch, Mapping) for batch in batches):
        names = ", ".join(port.name for port in ports)
        raise InputError(f"sample: expected a dict of arrays for {names}, or a list of such dicts")
    return [{port.name: _fed(port, batch) for port in ports} for batch in batches]


def _with_empty_cache(feeds: Feeds, batch: int, ports: Sequence[onnx.ValueInfoProto]) -> Feeds:
    for port in (port for port in ports if port.name.startswith("past")):
        feeds[port.name] = np.zeros([_size(dim, batch, 0) for dim in port.type.tensor_type.shape.dim])
    return feeds


def _fed(port: onnx.ValueInfoProto, batch: Mapping[str, Any]) -> Array:
    if port.name not in batch:
        raise InputError(f"sample: lacks the model's input {port.name!r}; it has {list(batch)[:8]}")
    value, dtype = batch[port.name], _dtype(port)
    try:
        array = np.asarray(value.numpy(force=True) if is_torch(value) else value)
        return array.astype(dtype, casting="unsafe" if dtype.kind in "bO" else "same_kind", order="C")
    except (TypeError, ValueError) as error:
        raise InputError(f"sample: {port.name} is no array of {dtype.name} ({error})") from error


def _made_up(model: Model) -> Iterator[Feeds]:
    """Guesses at inputs that it runs on, of which the first has padding."""
    rng, tables = np.random.default_rng(0), {}
    for table, ids in (inputs_of(node) for node in model.graph if operator_of(node) == "Gather"):
        if table.const_value is not None and table.const_value.shape:
            tables[ids.name] = table.const_value.shape.numpy()[0]
    for batch, length in ((_BATCH, _LENGTH), (1, _LENGTH), (1, 1), (1, 4096)):
        feeds = {}
        for port in model.frame.graph.input:
            dims = port.type.tensor_type.shape.dim
            shape = [_size(dim, batch, length if axis else batch) for axis, dim in enumerate(dims)]
            feeds[port.name] = _guess(port.name.lower(), _dtype(port), shape, tables.get(port.name), rng)
        yield feeds


def _size(dim: onnx.TensorShapeProto.Dimension, batch: int, otherwise: int) -> int:
    usual = _USUAL_SIZES | {"batch": batch, "+": otherwise}
    named = (size for word, size in usual.items() if word in dim.dim_param.lower())
    return int(dim.dim_value) if dim.dim_value > 0 else next(named, otherwise)


def _guess(
    name: str, dtype: np.dtype[Any], shape: list[int], rows: int | None, rng: np.random.Generator
) -> Array:
    values: Array
    if "mask" in name:
        values = np.ones(shape)
        if len(shape) == 2 and shape[0] > 1:
            values[-1, (shape[1] + 1) // 2 :] = 0
    elif dtype.kind == "f":
        values = rng.standard_normal(shape)
    elif "position" in name and shape:
        values = np.zeros(shape) + np.arange(shape[-1])
    else:
        values = rng.integers(rows or (_LENGTH if name.endswith("input_ids") else 1), size=shape)
    return np.asarray(values).astype(dtype)


def _results_of(names: Sequence[str], runs: Sequence[Sequence[Any]], batches: Sequence[Feeds]) -> Results:
    """Every output counts, with its last axis as a token's row."""
    states, logits, embeddings = [], [], []
    for place, name in enumerate(names):
        outputs = [(run[place], feeds) for run, feeds in zip(runs, batches, strict=True)]
        outputs = [
            (y, feeds)
            for y, feeds in outputs
            if isinstance(y, np.ndarray) and y.dtype.kind in "biuf" and y.size
        ]
        states += narrow_as_one(y for y, _ in outputs)
        for y, feeds in ((y, feeds) for y, feeds in outputs if not is_narrow_row(y)):
            if name.endswith("logits") and y.ndim == 3 and y.shape[-1] >= _LEAST_WORDS:
                logits.append(rows := next_words(y))
                states.append(rows[:, np.isfinite(rows).all(axis=0)])
            elif name.startswith("present") and y.ndim == 4:  # A token's heads make one row.
                states.append(y.swapaxes(1, 2).reshape(len(y), y.shape[2], -1))
            else:
                states.append(y)
                if y.ndim == 3 and not place:
                    embeddings.append(mean_pooled(y, feeds.get("attention_mask")))
                elif y.ndim == 2 and ("embed" in name or "pool" in name):
                    embeddings.append(y)
    return Results(names[0] if len(names) == 1 else "the outputs", states, logits, embeddings)
