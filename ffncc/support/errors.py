"""The errors that a user can cause."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager

# How C++, ONNX Runtime, protobuf, PyTorch, Python's threads and the dynamic loader say that memory ran out.
_EXHAUSTED = re.compile(
    r"bad[_ ]alloc|(failed to|can't|cannot) allocate memory|failed to serialize proto|arena alloc failed"
    r"|can't start new thread|failed to map segment",
    re.IGNORECASE,
)


class Error(Exception):
    """The base of every error that ffncc raises on purpose."""


class InputError(Error, ValueError):
    """A spec, checkpoint, array or option is wrong. The message names it and the fix."""


class ShapeError(InputError):
    """Sizes that must agree do not."""


class UnsupportedError(Error):
    """The request is sound, but this machine, backend or release cannot do it exactly."""


class OutOfMemoryError(UnsupportedError, MemoryError):
    """The process needs more memory than it may have."""


class AccuracyError(Error):
    """A compiled block is further from float64 than the tolerance allows."""


class DeviceError(Error):
    """A remote device cannot be reached, or went away."""


def reason(error: BaseException) -> str:
    """Why a call failed, without its path. Libraries raise OSErrors that have no `strerror`."""
    return (isinstance(error, OSError) and error.strerror) or str(error) or type(error).__name__


def raise_if_out_of_memory(
    error: Exception, task: str, advice: str = "free some, or use a larger machine"
) -> None:
    """Raises OutOfMemoryError if `error`, from any library, means that memory ran out."""
    is_exhausted = isinstance(error, MemoryError) or (
        error.errno == errno.ENOMEM if isinstance(error, OSError) else _EXHAUSTED.search(str(error))
    )
    if is_exhausted and not isinstance(error, Error):
        detail = str(error).partition("\n")[0]
        raise OutOfMemoryError(
            f"out of memory while {task}{f' ({detail})' * bool(detail)}; {advice}"
        ) from error


@contextmanager
def needing_memory(task: str) -> Iterator[None]:
    """Makes running out of memory an error of ours. It also serves as a decorator."""
    try:
        yield
    except Exception as error:
        raise_if_out_of_memory(error, task)
        raise
