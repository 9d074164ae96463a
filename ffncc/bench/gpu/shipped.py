"""A backend for a machine without TVM: it builds the graphs whose kernels' source came in the archive."""

import json
from collections.abc import Iterable
from importlib.resources import files

from ffncc.backend import Abilities, GpuCode, Kernel, find_backend, source_backend
from ffncc.cache import digest
from ffncc.compiler.planner import plans
from ffncc.ir import Graph
from ffncc.ir.record import to_record
from ffncc.support.errors import UnsupportedError
from ffncc.support.options import Options

NAME = "shipped"
_FOLDER = "sources"


def archive_files(graphs: Iterable[Graph], options: Options) -> dict[str, str]:
    """Returns the files that compiling these with `options` needs: the source of each plan they may get."""
    folder = f"{__package__}/{_FOLDER}".replace(".", "/")
    planned = (plan.graph for graph in graphs for plan in plans(graph, options))
    return {
        f"{folder}/{_file(graph)}": json.dumps(source_backend().unbuilt(graph, options).code.sources)
        for graph in planned
    }


def build(graph: Graph, options: Options) -> Kernel:
    path = files(__package__) / _FOLDER / _file(graph)
    if not path.is_file():
        raise UnsupportedError(f"{graph.name}: its kernels are not in this folder; write the folder again")
    return source_backend().from_code(graph, GpuCode(json.loads(path.read_bytes())))


def abilities(options: Options) -> Abilities:
    return find_backend("tvm").abilities(options)


def _file(graph: Graph) -> str:
    return f"{digest(to_record(graph))}.json"
