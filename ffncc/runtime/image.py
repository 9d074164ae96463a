"""Position-independent machine code that needs no linker, no library and no file."""

import ctypes
import json
from collections.abc import Callable
from dataclasses import dataclass

from ffncc.runtime.memory import address_of, executable

_PAGE = 4096  # Arm's code finds its constants by page.


@dataclass(frozen=True)
class Image:
    """Machine code that runs from any page-aligned address. `symbols` are its functions' offsets."""

    code: bytes
    symbols: dict[str, int]

    def joined(self, other: "Image") -> "Image":
        """One image with the functions of both."""
        code = self.code + bytes(-len(self.code) % _PAGE)
        moved = {name: len(code) + offset for name, offset in other.symbols.items()}
        return Image(code + other.code, moved | self.symbols)

    def to_bytes(self) -> bytes:
        return json.dumps(self.symbols).encode() + b"\n" + self.code

    @classmethod
    def from_bytes(cls, data: bytes) -> "Image":
        symbols, code = data.split(b"\n", 1)
        return cls(code, json.loads(symbols))


class LoadedImage:
    """An image in executable memory. Its addresses and functions are valid for as long as it lives."""

    def __init__(self, image: Image) -> None:
        self._pages = executable(image.code)
        self._symbols = image.symbols

    def address(self, name: str) -> int:
        return address_of(self._pages) + self._symbols[name]

    def function(self, name: str, arguments: int) -> Callable[..., None]:
        """The named function, which takes addresses and counts, and releases the GIL."""
        return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * arguments)(self.address(name))
