"""Checks the token ids that a user passes, and packs them for a kernel."""

import itertools
import reprlib
from array import array
from collections.abc import Callable, Iterable, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from ffncc.support.arrays import Array
from ffncc.support.batch import Batch
from ffncc.support.errors import InputError, ShapeError
from ffncc.support.interface import Interface

Ids = Sequence[int]


def as_list(name: str, values: Any, expected: str) -> Sequence[Any]:
    """The items of a list, a tuple, an array, a tensor, a column or an iterator."""
    if isinstance(values, list | tuple):
        return values
    items = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(items, str | bytes | dict | set) or not isinstance(items, Iterable):
        raise InputError(f"{name}: is {reprlib.repr(values)}; expected {expected}")
    return list(items)


def id_lists(name: str, values: Any) -> tuple[list[Ids], bool]:
    """One list for each text, and whether `values` was the flat list of a single text."""
    texts = as_list(name, values, "a list of whole numbers for each text")
    if texts and isinstance(texts[0], Integral):
        return [texts], True
    return [as_list(f"{name}[{at}]", text, "a list of whole numbers") for at, text in enumerate(texts)], False


def checked_batch(
    interface: Interface,
    ids: Sequence[Ids],
    types: Sequence[Ids] | None = None,
    prompt_tokens: int = 0,
    fewest: int = 1,
) -> Batch:
    """Packs the ids, or raises an InputError that names the first that the model cannot take."""
    lengths, most = list(map(len, ids)), interface.max_length
    if lengths and not fewest <= min(lengths) <= max(lengths) <= most:
        at = next(at for at, length in enumerate(lengths) if not fewest <= length <= most)
        raise InputError(f"ids[{at}]: has {lengths[at]:,} tokens; this model takes from 1 to {most:,}")
    if types is not None and list(map(len, types)) != lengths:
        raise ShapeError("token_types: differs from the ids in shape; give one type for each id")
    packed = checked_ids(ids, interface.vocabulary, "ids[{}]".format)
    if types and interface.token_types:
        packed_types = checked_ids(types, interface.token_types, "token_types[{}]".format)
    else:
        packed_types = np.zeros(len(packed), np.int32)
    return Batch(packed, packed_types, np.array([0, *itertools.accumulate(lengths)], np.int64), prompt_tokens)


def checked_ids(lists: Sequence[Ids], limit: int, name: Callable[[int], str]) -> Array:
    """The lists end to end as int32, if all their items are whole numbers from 0 to below `limit`."""
    flat = lists[0] if len(lists) == 1 else list(itertools.chain.from_iterable(lists))
    try:
        packed = array("I", flat)  # Unlike NumPy, this refuses fractions and negative numbers.
        if not flat or max(flat) < limit:
            return np.frombuffer(packed, np.int32)
    except (TypeError, OverflowError):
        pass
    text, place, value = next(
        (text, place, value)
        for text, values in enumerate(lists)
        for place, value in enumerate(values)
        if not (isinstance(value, Integral) and 0 <= int(value) < limit)
    )
    raise InputError(
        f"{name(text)}[{place}]: is {reprlib.repr(value)}; expected a whole number from 0 to {limit - 1}"
    )
