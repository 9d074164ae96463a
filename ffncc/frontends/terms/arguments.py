"""Handles the arguments of NumPy's and PyTorch's calls: nested ones, plain numbers and malformed ones."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from numbers import Real
from typing import Any

from ffncc.frontends.terms.language import NotRowwise
from ffncc.frontends.terms.tensors import Tensor
from ffncc.support.errors import Error

UNKNOWN = "is not an operation on one token that ffncc knows"
# What arguments that break an operation's rules make the translation of it raise.
MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)

Handler = Callable[..., Any]


def mapped(change: Callable[[Any], Any], value: Any) -> Any:
    """Applies `change` to each leaf of nested lists, tuples, slices and dicts."""
    if type(value) is slice:
        return slice(*mapped(change, (value.start, value.stop, value.step)))
    if isinstance(value, dict):
        return {key: mapped(change, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [mapped(change, item) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return getattr(value, "_make", list if isinstance(value, list) else tuple)(items)
    return change(value)


def leaves(value: Any) -> list[Any]:
    """The leaves of nested lists, tuples, slices and dicts, in order."""
    if type(value) is slice:
        value = value.start, value.stop, value.step
    if isinstance(value, dict):
        value = list(value.values())
    return [leaf for item in value for leaf in leaves(item)] if isinstance(value, list | tuple) else [value]


def as_sequence(arguments: Sequence[Any]) -> Any:
    """A shape that a method was given in one argument, or in several."""
    return arguments[0] if len(arguments) == 1 and isinstance(arguments[0], Sequence | None) else arguments


def elementwise(function: Handler) -> Handler:
    """Makes a handler of `function` that takes plain numbers as well as tensors."""

    def call(*operands: Any) -> Any:
        terms, *_ = (operand.terms for operand in operands if isinstance(operand, Tensor))
        numbers = (x if isinstance(x, Tensor) else terms.number(_real(x)).detail for x in operands)
        return function(*(x if isinstance(x, Tensor) else Tensor.stored(terms, x) for x in numbers))

    return call


def _real(value: Any) -> float:
    if not isinstance(value, Real):
        float(value)  # The size of an axis of tokens says why it has no value.
        raise TypeError(f"{value!r} is no number")
    return float(value)


@contextmanager
def declining() -> Iterator[None]:
    """Turns the errors of a translation with malformed arguments into NotRowwise."""
    try:
        yield
    except Error:
        raise
    except MALFORMED as error:
        raise NotRowwise(f"has arguments that ffncc cannot follow ({error})") from error
