"""Reads the planned graph out of a saved block. That never runs the block's code."""

import math
import os
from pathlib import Path

from ffncc.ir import Graph
from ffncc.ir.packing import places_from, unpack_weights
from ffncc.ir.record import from_record
from ffncc.runtime.container import reading
from ffncc.runtime.gpu import stored_weights
from ffncc.runtime.load import block_header, is_for_gpu

_MAX_WEIGHTS_OVER_FILE = 4  # Places may overlap, so a false header could ask for any amount of memory.


def load_graph(path: str | os.PathLike[str]) -> Graph:
    with reading(path) as file:
        header = block_header(file)
        described = sum(math.prod(weight["shape"]) for weight in header["graph"]["weights"])
        if described > _MAX_WEIGHTS_OVER_FILE * Path(path).stat().st_size:
            raise ValueError("more weights than the file has room for")
        if is_for_gpu(header):
            weights = stored_weights(file, header)
        else:
            build = next(each for each in header["builds"] if not each.get("repack"))
            memories = file.section(build["weights"]), file.section(build["cold_weights"])
            names, places = list(map(str, header["weight_names"])), places_from(build["places"])
            weights = unpack_weights(header["graph"], names, places, *memories)
        for weight in weights:
            if not weight.is_finite():
                raise ValueError(f"{weight.name} is not finite")
        return from_record(header["graph"], weights, os.fspath(path)).expanded()
