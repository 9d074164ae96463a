"""Splits a sample of arrays along their first axis, so that some of its examples can be held out."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from ffncc.compiler.budget.sample import Split, split_indices
from ffncc.hosts.outputs import Padding
from ffncc.support.arrays import is_torch

Key = TypeVar("Key", bound=Hashable)

POSITIONS_AT_ONCE = 1024  # in one call, since a language model gives a whole vocabulary for each


def split_calls(
    calls: Sequence[Mapping[Key, Any]], runs: Callable[[Mapping[Key, Any]], bool]
) -> Split[Mapping[Key, Any]]:
    """Splits the arguments of some calls into examples. Equal ones count once, however they are padded.

    A call counts as one input if its arguments have no common first axis, or if the model `runs` only on
    all of them.
    """
    inputs: dict[Hashable, tuple[int, int | None]] = {}  # the call and the example
    for number, call in enumerate(calls):
        count = _examples_in(call)
        if count > 1 and runs(_taken(call, [0])):
            inputs |= {_contents(_taken(call, [at])): (number, at) for at in range(count)}
        else:
            is_comparable = all(isinstance(value, np.ndarray) for value in call.values())
            inputs[_contents(call) if is_comparable else number] = number, None
    places = list(inputs.values())

    def part(indices: Sequence[int]) -> list[Mapping[Key, Any]]:
        examples: dict[int, list[Any]] = defaultdict(list)
        for number, at in (places[index] for index in sorted(indices)):
            examples[number].append(at)
        return [piece for number, some in examples.items() for piece in _pieces(calls[number], some)]

    indices = split_indices(len(places))
    calibration, steering, held_out = (part(each.tolist()) for each in indices)
    return Split(calibration, steering, held_out, list(map(len, indices)))


def _is_array(value: Any) -> bool:
    return (isinstance(value, np.ndarray) or (is_torch(value) and not value.is_nested)) and value.ndim > 0


def _examples_in(call: Mapping[Key, Any]) -> int:
    arrays = [value for value in call.values() if _is_array(value)]
    others = (value for value in call.values() if not _is_array(value))
    is_plain = all(
        isinstance(each, bool | int | float | str | None) or getattr(each, "ndim", 1) == 0 for each in others
    )
    is_batch = is_plain and len({len(x) for x in arrays}) == 1 and any(x.ndim > 1 for x in arrays)
    return len(arrays[0]) if is_batch else 1


def _taken(call: Mapping[Key, Any], examples: list[int]) -> Mapping[Key, Any]:
    return {key: value[examples] if _is_array(value) else value for key, value in call.items()}


def _contents(call: Mapping[Key, Any]) -> Hashable:
    arrays: dict[str, Any] = {
        str(key): x.double().numpy(force=True) if is_torch(x) else x
        for key, x in call.items()
        if _is_array(x) or isinstance(x, np.ndarray)
    }
    if padding := Padding.of(arrays):
        arrays = {
            key: x[padding.real] if x.shape[:2] == padding.real.shape else x for key, x in arrays.items()
        }
    return tuple(hash(x.tobytes()) for x in arrays.values())


def _pieces(call: Mapping[Key, Any], examples: list[Any]) -> list[Mapping[Key, Any]]:
    if examples == [None]:
        return [call]
    ids = next((x for x in call.values() if _is_array(x) and x.ndim == 2 and "int" in str(x.dtype)), None)
    size = len(examples) if ids is None else max(1, POSITIONS_AT_ONCE // ids.shape[1])
    return [_taken(call, examples[start : start + size]) for start in range(0, len(examples), size)]
