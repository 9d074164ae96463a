"""The inputs on which an ONNX model is checked: the user's, drawn from text, or made up."""

import bisect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper
from tokenizers import Tokenizer

from ffncc.compiler.budget.quality import Results
from ffncc.compiler.budget.sample import Split
from ffncc.frontends.onnx.reader import operator_of
from ffncc.hosts.examples import split_calls
from ffncc.hosts.outputs import Outputs, Padding
from ffncc.hosts.text import (
    TOKENIZER_FILE,
    WHOLE_LONGEST,
    PaddedBatch,
    TextSample,
    needs_texts,
    open_tokenizer,
    tokenizer_beside,
)
from ffncc.ir import Array
from ffncc.onnxruntime.graphs import inputs_of
from ffncc.onnxruntime.model import SourceModel
from ffncc.onnxruntime.session import plain_session
from ffncc.support.arrays import is_torch
from ffncc.support.errors import InputError, raise_if_out_of_memory
from ffncc.support.options import Options

Feeds = dict[str, Any]  # arrays, or for other types of input what ONNX Runtime takes

_NO_GUESS = "does not run on made-up inputs, so the result cannot be checked; give a sample"
_NO_RUN = "sample: the model does not run on it"
_BATCH, _LENGTH = 2, 19
# By a word in the name of a size. The first that fits counts.
_USUAL_SIZES = {"batch": _BATCH, "+": _LENGTH, "past": 0, "channel": 3, "height": 224, "width": 224}


class _Call(NamedTuple):
    """The inputs of one run of the model."""

    feeds: Feeds
    padding: Padding | None


class Sample:
    """The inputs of a model, and the `expected` results that ONNX Runtime gives for the original on `calls`.

    Without a sample in `options`, they are ffncc's texts if a limit needs those, or else made up. Texts, and
    inputs to plan on, are `split`, and then `calls` are only those that the plan is steered by.
    """

    def __init__(self, model: SourceModel, options: Options) -> None:
        given, ports = options.sample, model.frame.graph.input
        pairs = _gives_one_logit(model.frame.graph.output)  # It is a reranker.
        if isinstance(given, Tokenizer):  # as the command gives it, for ffncc's texts
            given = TextSample.of(None, given, pairs)
        elif needs_texts(options):
            given = TextSample.of(given, _tokenizer_of(model.source), pairs)
        self.names, self.is_made_up = model.outputs, given is None
        with _blaming_runtime("ONNX Runtime cannot open it"):
            self.original = plain_session(model.source, options.threads)
        guesses: Iterable[Split[_Call]]
        if isinstance(given, TextSample):
            guesses = _from_text(given, ports, self._runs)
        elif given is not None and options.allows_rounding:
            guesses = [split_calls(_batches_of(given, ports), self._runs).map(_call_of)]
        else:
            batches = ([feeds] for feeds in _made_up(model)) if given is None else [_batches_of(given, ports)]
            guesses = (Split(list(map(_call_of, each)), [], [], [len(each), 0, 0]) for each in batches)
        failures = []
        for self.split in guesses:
            self.calls = self.split.steering or self.split.calibration
            try:
                self.expected = self.original_results(*self.calls)
            except InputError as error:
                failures.append(error)
                continue
            if self.expected.has_numbers:
                return
        raise failures[0] if failures else InputError("gives no finite numbers to check; give another sample")

    def original_results(self, *calls: _Call) -> Results:
        with _blaming_runtime(_NO_GUESS if self.is_made_up else _NO_RUN):
            return self.results(self.original, *calls)

    def results(self, session: Any, *calls: _Call) -> Results:
        """The results of some calls, or by default of the sample's `calls`."""
        outputs = Outputs()
        for feeds, padding in calls or self.calls:
            examples = next((len(x) for x in feeds.values() if isinstance(x, np.ndarray) and x.ndim), None)
            for name, value in zip(self.names, session.run(self.names, feeds), strict=True):
                outputs.add(name, value, padding, examples)
        name = self.names[0] if len(self.names) == 1 else "the outputs"
        return outputs.results(name + ", on made-up inputs" * self.is_made_up)

    def _runs(self, feeds: Mapping[str, Array]) -> bool:
        with suppress(InputError), _blaming_runtime(_NO_RUN):
            self.original.run(None, feeds)
            return True
        return False


def _call_of(feeds: Mapping[str, Array]) -> _Call:
    return _Call(dict(feeds), Padding.of(feeds))


def _tokenizer_of(source: Path | onnx.ModelProto) -> Tokenizer:
    if not isinstance(source, Path) or not (tokenizer := tokenizer_beside(source)):
        raise InputError(
            f"has no {TOKENIZER_FILE} beside it, so it cannot be planned on texts; give a sample of arrays"
        )
    return open_tokenizer(str(tokenizer))


def _gives_one_logit(outputs: Sequence[onnx.ValueInfoProto]) -> bool:
    return [dim.dim_value for dim in outputs[0].type.tensor_type.shape.dim][1:] == [1]


@contextmanager
def _blaming_runtime(problem: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Its classes have no common base.
        raise_if_out_of_memory(error, "running the model", "free some, or give a large model by its path")
        raise InputError(f"{problem} ({error!s:.400})") from error


def is_decoder(model: SourceModel) -> bool:
    """Tells whether the model takes a cache of keys, and so is mostly called with one token."""
    return any(port.name.startswith("past") for port in model.frame.graph.input)


def _from_text(
    text: TextSample, ports: Sequence[onnx.ValueInfoProto], runs: Callable[[Feeds], bool]
) -> Iterator[Split[_Call]]:
    """Yields the text in the shape that the model declares, and then in shapes that it may really need.

    A graph does not state how many positions it has, so running it finds the longest sequence that fits.
    """
    dims: Any = next((port.type.tensor_type.shape.dim for port in ports if port.name == "input_ids"), [])
    fixed = [dim.dim_value if dim.dim_value > 0 else None for dim in dims] or [None, None]
    size, length = (1, *fixed)[-2:]

    def split(longest: int, size: int | None) -> Split[_Call]:
        return text.split(longest, size, length).map(lambda batch: _text_call(batch, ports))

    def fails(longest: int) -> bool:
        calls = split(longest, size or 1).pieces
        return not runs(max(calls, key=lambda call: call.feeds["input_ids"].size).feeds)

    longest = WHOLE_LONGEST
    if fails(longest) and not length:
        lengths = range(text.shortest, WHOLE_LONGEST)
        longest = lengths[bisect.bisect_left(lengths, True, key=fails) - 1]
    yield split(longest, size)
    yield split(longest, size or 1)  # An exporter may have fixed it without saying so.


def _text_call(batch: PaddedBatch, ports: Sequence[onnx.ValueInfoProto]) -> _Call:
    feeds = batch.feeds(port.name for port in ports)
    for port in ports:
        dims = port.type.tensor_type.shape.dim
        if port.name.startswith("past"):
            feeds[port.name] = np.zeros([_size(dim, len(batch.ids), 0) for dim in dims])
        elif port.name not in feeds:
            raise InputError(
                f"text cannot fill the model's input {port.name!r}; give a sample of arrays instead"
            )
        elif len(dims) == 1:
            feeds[port.name] = feeds[port.name][0]
    # Padding is known even if the model takes no mask.
    return _Call({port.name: _fed(port, feeds) for port in ports}, Padding.of({"attention_mask": batch.mask}))


def _batches_of(sample: Any, ports: Sequence[onnx.ValueInfoProto]) -> list[Feeds]:
    """Reads a sample that is what `run` takes, or a list of such. Arrays of other names are left out."""
    batches = list(sample) if isinstance(sample, list | tuple) else [sample]
    if len(ports) == 1:
        batches = [batch if isinstance(batch, Mapping) else {ports[0].name: batch} for batch in batches]
    if not batches or not all(isinstance(batch, Mapping) for batch in batches):
        names = ", ".join(port.name for port in ports)
        raise InputError(f"sample: expected a dict of arrays for {names}, or a list of such dicts")
    return [{port.name: _fed(port, batch) for port in ports} for batch in batches]


def _fed(port: onnx.ValueInfoProto, batch: Mapping[str, Any]) -> Any:
    if port.name not in batch and not port.type.HasField("optional_type"):
        raise InputError(f"sample: lacks the model's input {port.name!r}; it has {list(batch)[:8]}")
    if not port.type.HasField("tensor_type"):
        return batch.get(port.name)
    value, dtype = batch[port.name], helper.tensor_dtype_to_np_dtype(port.type.tensor_type.elem_type)
    try:
        array = np.asarray(value.numpy(force=True) if is_torch(value) else value)
        return array.astype(dtype, casting="unsafe" if dtype.kind in "bO" else "same_kind", order="C")
    except (TypeError, ValueError) as error:
        raise InputError(f"sample: {port.name} is no array of {dtype.name} ({error})") from error


def _made_up(model: SourceModel) -> Iterator[Feeds]:
    """Yields guesses at inputs that the model runs on. The first has padding."""
    rng, tables = np.random.default_rng(0), {}
    for table, ids in (inputs_of(node) for node in model.graph if operator_of(node) == "Gather"):
        if table.const_value is not None and table.const_value.shape:
            tables[ids.name] = table.const_value.shape.numpy()[0]

    def guess(name: str, kind: onnx.TypeProto, batch: int, length: int) -> Any:
        if kind.HasField("optional_type"):
            return guess(name, kind.optional_type.elem_type, batch, length)
        if kind.HasField("sequence_type"):
            return [guess(name, kind.sequence_type.elem_type, batch, length)]
        if not kind.HasField("tensor_type"):
            raise InputError(f"its input {name!r} is of a type that cannot be made up; give a sample")
        dims, dtype = kind.tensor_type.shape.dim, helper.tensor_dtype_to_np_dtype(kind.tensor_type.elem_type)
        shape = [_size(dim, batch, length if axis else batch) for axis, dim in enumerate(dims)]
        return _guess(name.lower(), dtype, shape, tables.get(name), rng)

    for sizes in ((_BATCH, _LENGTH), (1, _LENGTH), (1, 1), (1, 4096)):
        yield {port.name: guess(port.name, port.type, *sizes) for port in model.frame.graph.input}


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
