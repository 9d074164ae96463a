import re

import numpy as np

from ffncc.ir import Graph, Input, Weight
from ffncc.passes.driver import rewrite

X = Input("x", 4)


def weight(name, *shape):
    return Weight(name, np.random.default_rng(list(name.encode())).standard_normal(shape, np.float32))


def brief(graph):
    """The IR's text on one line, without shapes, inputs or float32's name."""
    text = re.sub(r": \[tokens.*?\]|: float32|\[[\d, ]+\]|function=|format=", "", str(graph))
    lines = [line.strip() for line in text.splitlines()[:-1] if not line.endswith("= input")]
    return "; ".join(lines).replace("fused {; ", "{").replace("; }", "}")


def after(output, *rules):
    graph = output if isinstance(output, Graph) else Graph(output)
    for rule in rules:
        graph, _ = rewrite(graph, rule)
    return graph
