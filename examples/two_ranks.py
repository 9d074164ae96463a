"""Run one layer's block over the ranks of a job. Each reads only its slice of the weights.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/two_ranks.py [SOURCE [LAYER]]
"""

import sys

import torch
import torch.distributed as dist

from ffncc.distributed import ShardedBlock


def main(source="google-bert/bert-base-uncased", layer="0"):
    block = ShardedBlock(source, int(layer))
    x = torch.randn(4, block.reports[0].d_model, generator=torch.Generator().manual_seed(0))
    y = block(x)
    size = sum(report.parameters for report in block.reports)
    print(
        f"rank {block.rank} of {block.ranks}: {size} weights, error {block.error:.0e}, y[0, 0] = {y[0, 0]:f}"
    )
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
