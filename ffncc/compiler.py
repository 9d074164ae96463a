"""Graph in, checked callable out."""

from typing import Any

import numpy as np

from ffncc.backend import find_backend
from ffncc.ir import Graph
from ffncc.options import Options
from ffncc.passes import pipeline
from ffncc.passes.driver import run_passes


def compile(graph: Graph, **settings: Any) -> Any:
    options = Options(**settings)
    kernel = find_backend(options.backend).build(run_passes(graph, pipeline())[-1].graph, options)
    return lambda x, residual=None: kernel(np.ascontiguousarray(x, np.float32), residual)
