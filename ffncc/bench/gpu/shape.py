"""The suite's blocks as files, which leave out the weights to stay small."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from ffncc.emit.files import reading_part
from ffncc.emit.migrations import drawn_weights
from ffncc.ir import Graph
from ffncc.ir.record import Record, from_record

FILE = "shape.json"
SAVED = "saved.ffn"  # a small block beside the shapes' folders, for `load_compiled`
MODEL_DTYPES = ("float32", "bfloat16")  # of the small model for `accelerate`


@dataclass(frozen=True)
class SuiteBlock:
    """A graph whose weights are drawn where it runs. Lower ranks go first, and some are only checked."""

    rank: int
    name: str
    is_raced: bool
    record: Record

    @classmethod
    def read(cls, folder: Path) -> "SuiteBlock":
        with reading_part(folder / FILE) as path:
            return cls(**json.loads(path.read_bytes()))

    def to_bytes(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    def graph(self) -> Graph:
        return from_record(self.record, drawn_weights(self.record), self.name)
