"""Checks the token ids that a user passes, and packs them for a kernel."""

import itertools
import reprlib
from array import array
from collections.abc import Iterable, Sequence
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


def checked_batch(interface: Interface, ids: Sequence[Ids], types: Sequence[Ids] | None = None) -> Batch:
    """Packs the ids, or raises an InputError that names the first that the model cannot take."""
    lengths = list(map(len, ids))
    if lengths and not 0 < min(lengths) <= max(lengths) <= interface.max_length:
        at = next(at for at, length in enumerate(lengths) if not 0 < length <= interface.max_length)
        raise InputError(
            f"ids[{at}]: has {lengths[at]:,} tokens; this model takes from 1 to {interface.max_length:,}"
        )
    if types is not None and list(map(len, types)) != lengths:
        raise ShapeError("token_types: differs from the ids in shape; give one type for each id")
    packed = _packed("ids", ids, interface.vocabulary)
    reads_types = types and interface.token_types
    return Batch(
        packed,
        _packed("token_types", types or (), interface.token_types) if reads_types else np.zeros_like(packed),
        np.array([0, *itertools.accumulate(lengths)], np.int64),
    )


def _packed(name: str, lists: Sequence[Ids], limit: int) -> Array:
    try:
        # Unlike NumPy, `array` refuses fractions and negative numbers.
        packed = np.frombuffer(array("I", list(itertools.chain.from_iterable(lists))), np.uint32)
        if packed.max(initial=0) < limit:
            return packed.view(np.int32)
    except (TypeError, OverflowError):
        pass
    text, place, value = next(
        (text, place, value)
        for text, values in enumerate(lists)
        for place, value in enumerate(values)
        if not (isinstance(value, Integral) and 0 <= int(value) < limit)
    )
    raise InputError(
        f"{name}[{text}][{place}]: is {reprlib.repr(value)}; expected a whole number from 0 to {limit - 1}"
    )
