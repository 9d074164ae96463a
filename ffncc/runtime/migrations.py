"""Readers of the older formats of .ffn and .ffnplan files."""

import ctypes
import struct
from collections.abc import Callable
from functools import cached_property
from typing import Any

from ffncc.runtime import abi
from ffncc.runtime.block import NativeBlock
from ffncc.runtime.container import Header


def migrated(header: Header, version: int) -> Header:
    """One block's header from a file of that version, in today's form."""
    return _from_version1(header) if version < 2 else header


def _from_version1(header: Header) -> Header:
    sizes = {node["name"]: node["size"] for node in header["graph"]["nodes"] if node["op"] == "input"}
    inputs = {name: sizes[name] for name in ("x", "residual") if name in sizes}
    probes = header["probes"] | {"inputs": [header["probes"][name] for name in inputs]}
    ports = {"inputs": inputs, "outputs": [header["report"]["d_out"]]}
    return header | {"ports": ports, "probes": probes, "builds": list(map(_build, header["builds"]))}


def _build(entry: Header) -> Header:
    return entry | {
        "device": "cpu",
        "convention": 1,
        "cold_weights": [0, 0],
        "settings": [word for row in entry["schedules"] for word in row],
        "description": {key: text for key, text in entry["description"].items() if key != "target"},
        "places": [[index, _place(fields)] for index, fields in entry["places"]],
    }


def _place(fields: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in fields.items() if key != "unsigned"}
    return kept | {"zero": 128 * fields["unsigned"]} if "unsigned" in fields else kept


class Version1Block(NativeBlock):
    """A kernel for version 1 code, which takes x, a residual and y as arguments, and a shorter record."""

    @cached_property
    def _entry(self) -> Callable[..., None]:
        run = self.loaded.function("ffncc_run", 7)
        record = (ctypes.c_int64 * (4 + len(self.build.settings)))(0, 0, 0, 0, *self.build.settings)

        def entry(_: int, ports: bytes, *rest: int) -> None:
            record[:4] = self._record[: abi.BlockField.COLD_WEIGHTS].tolist()
            x, *residual, y = (address for [address] in struct.iter_unpack("P", ports))
            run(record, x, sum(residual), y, *rest)

        return entry
