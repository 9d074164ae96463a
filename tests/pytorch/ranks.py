"""One of two ranks: `python -m tests.pytorch.ranks RANK FOLDER`. It prints what it saw, as JSON."""

import json
import os
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

import ffncc
from ffncc.distributed import ShardedBlock
from ffncc.frontends.spec.blueprint import Blueprint
from ffncc.ir import Routing, Weight
from ffncc.ir.block import Block, Dense, Mixture
from ffncc.ir.reference import evaluate
from tests.blocks import Parts, make_graph, make_inputs, worst_error


def failure(action):
    try:
        action()
    except ffncc.Error as error:
        return f"{type(error).__name__}: {error}"
    return None


def error(block, graph):
    x, residual = make_inputs(graph, 6)
    y = block(torch.from_numpy(x).view(2, 3, -1), None if residual is None else residual.reshape(2, 3, -1))
    return float(worst_error(y.view(6, -1).numpy(), evaluate(graph, x, residual)))


class SlightlyWrong:
    """A compiled part whose error only the ranks' joint check can see."""

    def __init__(self, graph, **settings):
        self.compiled = ffncc.compile(graph, **settings)
        self.report = self.compiled.report

    def __call__(self, *rows):
        return 1.001 * self.compiled(*rows)


def main(rank, folder):
    dist.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=2)
    seen = {"errors": {}}
    for form, split in (("parallel", "hidden"), ("deepseek_v3", "hidden"), ("gpt_oss", "experts")):
        graph = make_graph(form)
        seen["errors"][form] = error(ShardedBlock(graph, split=split, backend="numpy"), graph)

    # Every sigmoid is 1 in float32, so that float32 and float64 choose other experts.
    router = Dense(Weight("router", np.zeros((4, 3), np.float32)), Weight("b", np.float32([20, 21, 22, 23])))
    experts = Parts().ffn(3, 6, "silu", stack=(4,))
    tied = Block(3, Mixture(router, Routing(1, "sigmoid"), experts)).graph()
    seen["ties"] = [
        failure(partial(ShardedBlock, tied, split=split, backend="numpy")) for split in ("hidden", "experts")
    ]
    with mock.patch("ffncc.distributed.compile", SlightlyWrong):
        seen["wrong"] = [
            failure(partial(ShardedBlock, tied, split=split, backend="numpy"))
            for split in ("hidden", "experts")
        ]

    graph, read, whole = ffncc.load(folder / "model", layer=1), {}, Blueprint.weight
    Blueprint.weight = lambda self, key, region=(): read.setdefault(key, whole(self, key, region))
    block = ShardedBlock(folder / "model", layer=1)
    Blueprint.weight = whole
    seen["errors"]["checkpoint"] = error(block, graph)
    seen["read"] = {key: weight.shape for key, weight in read.items()}
    seen["empty"] = block(torch.ones(0, graph.d_model)).shape
    x = torch.ones(2, graph.d_model)
    seen["other inputs"] = [failure(partial(block, x + rank * step)) for step in (1e-7, 0.01)]
    seen["bad layer"] = failure(lambda: ShardedBlock(folder / "model", layer=99 * rank, backend="numpy"))

    impatient = ShardedBlock(graph, group=dist.new_group(), backend="numpy")
    impatient.timeout = 0.2
    if rank == 0:
        seen["silence"] = failure(lambda: error(impatient, graph))
    dist.barrier()
    if rank == 0:
        seen["death"] = failure(lambda: error(block, graph))
    print(json.dumps(seen), flush=True)
    os._exit(0)  # Rank 1 goes without a word to its peer.


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
