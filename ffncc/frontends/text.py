"""YAML and JSON files as plain data, at a cost bounded by their size."""

import json
import re
import reprlib
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import yaml

from ffncc.frontends.formats import reading
from ffncc.support.errors import InputError

MAX_SPEC_BYTES = 16 << 20  # about a million weights written out in full
MAX_DEPTH = 16  # A spec needs 5: the top, `weights`, and the three axes of stacked experts.
MAX_ALIASED_VALUES = 1 << 20
_QUOTED = 60  # characters of a line that does not parse
_ODD_SPACE = re.compile("[\u00a0\u2000-\u200b\u202f\u3000]")

# YAML 1.2's numbers, so 1e-5 is one and 010 is ten, with YAML 1.1's underscores and words for booleans.
_INTEGER = re.compile(r"[-+]?\d{1,30}(_\d{1,30}){0,9}")
_FLOAT = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?")
_WORDS = {
    **dict.fromkeys(("", "~", "null"), None),
    **dict.fromkeys(("true", "yes", "on"), True),
    **dict.fromkeys(("false", "no", "off"), False),
    **{word: float(word.replace(".", "")) for word in (".nan", ".inf", "+.inf", "-.inf")},
}
_PLAIN_TAGS = {f"tag:yaml.org,2002:{kind}" for kind in ("str", "int", "float", "bool", "null", "seq", "map")}


def read_json(path: Path, limit: int) -> Any:
    with reading(path, "valid JSON"):
        contents = _contents(path, limit)
        if not contents.strip():
            raise InputError(f"{path} is empty")
        try:
            return json.loads(contents, object_pairs_hook=_unique)
        except RecursionError as error:
            raise InputError(f"{path} is nested past the limit of {MAX_DEPTH} levels") from error
        except json.JSONDecodeError as error:
            near = error.doc[max(0, error.pos - _QUOTED // 2) :][:_QUOTED]
            raise InputError(
                f"{path}: line {error.lineno} is not valid JSON: {error.msg}, in {near!r}"
                + _odd_space(contents)
            ) from error


def read_yaml(path: Path, limit: int) -> Any:
    with reading(path, "valid YAML"):
        contents = _contents(path, limit)
        try:
            return _Document(yaml.parse(contents, yaml.CSafeLoader)).read()
        except yaml.reader.ReaderError as error:
            raise InputError(
                f"byte {error.position} is not text ({error.reason}); save it as UTF-8"
            ) from error
        except yaml.MarkedYAMLError as error:
            # Quoted, so that a tab or another invisible character shows.
            number = error.problem_mark.line if error.problem_mark else 0
            line = b"".join(contents.splitlines()[number : number + 1]).decode(errors="replace")[:_QUOTED]
            raise InputError(
                f"line {number + 1} is not valid YAML: {error.problem}, in {line!r}" + _odd_space(contents)
            ) from error


def _odd_space(contents: bytes) -> str:
    """Describes an unusual space, as text pasted from a web page has, at which a parser trips later."""
    for number, line in enumerate(contents.decode(errors="replace").split("\n"), 1):
        if found := _ODD_SPACE.search(line.partition("#")[0]):
            return f"; line {number} has a {unicodedata.name(found[0]).lower()}, so type a plain one there"
    return ""


def _contents(path: Path, limit: int) -> bytes:
    if path.stat().st_size > limit:
        raise InputError(
            f"{path} is past the limit of {limit >> 20} MiB; weights belong in a .safetensors file"
        )
    return path.read_bytes()


def _unique(pairs: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    mapping = {}
    for key, value in pairs:
        if not isinstance(key, str):
            raise InputError(f"the key {reprlib.repr(key)} is not a name")
        if key in mapping:
            raise InputError(f"the key {reprlib.repr(key)} is a duplicate; keep one")
        mapping[key] = value
    return mapping


class _Document:
    """Builds data from the parser's events. PyYAML's loader has no bound on depth or on aliases."""

    def __init__(self, events: Iterator[yaml.Event]) -> None:
        self.events = events
        self.anchors: dict[str | None, tuple[Any, int]] = {}
        self.values = self.aliased = 0

    def read(self) -> Any:
        starts = (event for event in self.events if isinstance(event, yaml.DocumentStartEvent))
        documents = (self._value(next(self.events), 1) for _ in starts)
        filled = (document for document in documents if document is not None)
        first = next(filled, None)
        if next(filled, None) is not None:
            raise InputError("holds several YAML documents; a spec describes one block")
        return first

    def _value(self, event: Any, depth: int) -> Any:
        line = event.start_mark.line + 1
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event.anchor, line)
        if event.tag and event.tag not in _PLAIN_TAGS:
            raise InputError(f"line {line}: has the tag {reprlib.repr(event.tag)}; a spec is plain data")
        if depth > MAX_DEPTH:
            raise InputError(f"line {line}: is nested past the limit of {MAX_DEPTH} levels")
        before = self.values
        self.values += 1
        if isinstance(event, yaml.ScalarEvent):
            value = _scalar(event)
        else:
            value = []
            while not isinstance(item := next(self.events), yaml.CollectionEndEvent):
                value.append(self._value(item, depth + 1))
            if isinstance(event, yaml.MappingStartEvent):
                value = _unique(zip(value[::2], value[1::2], strict=True))
        if event.anchor:
            self.anchors[event.anchor] = value, self.values - before
        return value

    def _alias(self, anchor: str | None, line: int) -> Any:
        if anchor not in self.anchors:
            raise InputError(f"line {line}: the alias {reprlib.repr(anchor)} names no finished value")
        value, size = self.anchors[anchor]
        self.values += size
        self.aliased += size
        if self.aliased > MAX_ALIASED_VALUES:
            raise InputError(
                f"line {line}: aliases repeat more than the limit of {MAX_ALIASED_VALUES:,} values"
            )
        return value


def _scalar(event: yaml.ScalarEvent) -> Any:
    text = event.value
    if event.style:
        return text
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _FLOAT.fullmatch(text) else _WORDS.get(text.lower(), text)
