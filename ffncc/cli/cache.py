"""The command `ffncc cache`, which lists or clears builds and tuning records."""

from datetime import datetime
from typing import Annotated, Any

import typer

from ffncc import cache
from ffncc.cli.arguments import Json, print_json
from ffncc.support.errors import InputError
from ffncc.support.text import printable
from ffncc.support.units import format_bytes

_KINDS: tuple[cache.Kind, ...] = ("builds", "tuning")


def command(
    action: Annotated[str, typer.Argument(metavar="[list|clear]")] = "list",
    builds: Annotated[bool, typer.Option("--builds", help="Only the builds.")] = False,
    tuning: Annotated[bool, typer.Option("--tuning", help="Only the tuning records.")] = False,
    as_json: Json = False,
) -> None:
    """List or clear the cache of builds and tuning records."""
    if action not in ("list", "clear"):
        raise InputError(f"the action is {action!r}; set it to list or clear")
    kinds = [kind for kind, chosen in zip(_KINDS, (builds, tuning), strict=True) if chosen] or _KINDS
    folder = str(cache.directory())
    if action == "clear":
        removed = {kind: cache.clear(kind) for kind in kinds}
        data: dict[str, Any] = {"removed": removed}
        lines = [f"{kind}: removed {count}" for kind, count in removed.items()]
    else:
        data = {kind: _describe(kind) for kind in kinds}
        lines = [line for kind in kinds for line in _lines(kind, data[kind])]
    if as_json:
        print_json({"directory": folder, **data})
    else:
        print("\n".join(map(printable, [folder, *lines])))


def _describe(kind: cache.Kind) -> list[dict[str, Any]]:
    from ffncc.tuning.records import read_record

    described = []
    for path, status in cache.entries(kind).items():
        label = None
        if kind == "builds" and (build := cache.read_build(path)):
            label = build[0]
        elif kind == "tuning" and (record := read_record(path)):
            label = f"{record['label']}; tokens {', '.join(record['ranges'])}"
        time = datetime.fromtimestamp(status.st_mtime).isoformat(" ", "minutes")
        described.append({"file": str(path), "bytes": status.st_size, "time": time, "label": label})
    return described


def _lines(kind: str, entries: list[dict[str, Any]]) -> list[str]:
    total = format_bytes(sum(entry["bytes"] for entry in entries))
    labels = ("(damaged or not private; ignored)" if e["label"] is None else e["label"] for e in entries)
    rows = (
        f"  {e['time']}  {format_bytes(e['bytes']):>8}  {label}"
        for e, label in zip(entries, labels, strict=True)
    )
    return [f"{kind}: {len(entries)}, {total}", *rows]
