"""Links LLVM's ELF object into an image. The code calls nothing outside, so only relocation is needed."""

import struct
from typing import NamedTuple

from ffncc.runtime.image import Image

_PROGBITS, _SYMTAB, _RELA = 1, 2, 4
_WRITE, _ALLOC = 1, 2
_FUNCTION = 2

_RELATIVE = (2, 4, 261)  # R_X86_64_PC32, R_X86_64_PLT32, R_AARCH64_PREL32
_ARM_PAGE = 275  # R_AARCH64_ADR_PREL_PG_HI21
_ARM_BRANCH = (282, 283)  # R_AARCH64_JUMP26, R_AARCH64_CALL26
# R_AARCH64_ADD_ABS_LO12_NC and R_AARCH64_LDST{8,16,32,64,128}_ABS_LO12_NC, with the bits that each drops.
_ARM_PAGE_OFFSET = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


def link(elf: bytes) -> Image:
    """Lays out the code and its constants. An image has no writable data."""
    (table,), (count,) = struct.unpack_from("<Q", elf, 40), struct.unpack_from("<H", elf, 60)
    sections = [_Section(*row) for row in struct.iter_unpack("<IIQQQQIIQQ", elf[table : table + 64 * count])]

    def content(section: _Section) -> bytes:
        return elf[section.offset : section.offset + section.size]

    code, starts = bytearray(), {}
    for index, section in enumerate(sections):
        if section.kind == _PROGBITS and section.flags & (_WRITE | _ALLOC) == _ALLOC:
            code += bytes(-len(code) % max(section.alignment, 1))
            starts[index] = len(code)
            code += content(section)

    table_section = next(section for section in sections if section.kind == _SYMTAB)
    strings = content(sections[table_section.link])
    symbols = [
        (strings[name : strings.index(0, name)].decode(), info & 15, starts[i] + at if i in starts else None)
        for name, info, _, i, at, _ in struct.iter_unpack("<IBBHQQ", content(table_section))
    ]
    for section in sections:
        if section.kind == _RELA and section.info in starts:
            for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", content(section)):
                name, _, target = symbols[symbol]
                if target is None:
                    raise RuntimeError(f"generated code refers to {name!r}, which is outside it")
                place = starts[section.info] + offset
                (word,) = struct.unpack_from("<I", code, place)
                struct.pack_into("<I", code, place, _relocated(kind, word, place, target + addend))
    functions = {name: at for name, kind, at in symbols if kind == _FUNCTION and at is not None}
    return Image(bytes(code), functions)


def _relocated(kind: int, word: int, place: int, target: int) -> int:
    """Applies one relocation to `word`, by the formulas of the x86-64 psABI and of Arm's AAELF64."""
    if kind in _RELATIVE:
        return (target - place) & 0xFFFFFFFF
    if kind in _ARM_BRANCH:
        return word | (target - place) >> 2 & 0x3FFFFFF
    if kind == _ARM_PAGE:
        pages = (target >> 12) - (place >> 12)
        return word | (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5
    if kind in _ARM_PAGE_OFFSET:
        return word | (target & 0xFFF) >> _ARM_PAGE_OFFSET[kind] << 10
    raise RuntimeError(f"generated code has a relocation of unknown type {kind}")
