"""Times a compile with its imports. This module must therefore import neither NumPy nor the compiler."""

import pickle
import time

import ffncc


def timed_compile(pickled: bytes) -> float:
    """Seconds to compile a pickled graph with its settings. Unpickling imports NumPy and the IR."""
    start = time.perf_counter()
    graph, settings = pickle.loads(pickled)
    ffncc.compile(graph, **settings)
    return time.perf_counter() - start
