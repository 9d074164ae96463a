"""A CUDA block as a folder, which a machine without TVM or ffncc can build, check, tune and call."""

from ffncc.emit.files import BLOCK, PROGRAM
from ffncc.emit.reading import load
from ffncc.emit.writing import emit

__all__ = ["BLOCK", "PROGRAM", "emit", "load"]
