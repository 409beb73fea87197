"""Records one step of three gloo ranks: `python gloo_ranks.py FOLDER`."""

import os
import sys

import torch
from torch import distributed as dist
from torch import randn

from checker import record

RANKS = 3


def step(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    dist.init_process_group("gloo", f"file://{folder}.store", rank=rank, world_size=RANKS)
    pair = dist.new_group([1, 2])
    torch.manual_seed(rank)

    def several():
        return [randn(2) for _ in range(RANKS)]

    with record(folder, task="tensor"):
        dist.all_reduce(randn(5, 4))
        dist.all_reduce(randn(4000).bfloat16())
        dist.all_reduce(randn(5), dist.ReduceOp.MAX)
        dist.all_reduce(tensor=randn(5), op=dist.ReduceOp.PRODUCT, async_op=True).wait()
        dist.all_reduce(torch.randint(99, (5,)), dist.ReduceOp.BXOR)
        if rank:
            dist.all_reduce(randn(3), group=pair)
            dist.broadcast(randn(3), group=pair, group_src=1)
        dist.broadcast(randn(3), src=1)
        dist.reduce(randn(3), 1)
        dist.all_gather(several(), randn(2))
        dist.all_gather_into_tensor(randn(RANKS * 2, 3), randn(2, 3))
        dist.reduce_scatter_tensor(randn(2), randn(2 * RANKS))
        dist.reduce_scatter(randn(2), several())
        dist.all_to_all_single(randn(RANKS, 2), randn(RANKS, 2))
        dist.all_to_all_single(randn(RANKS * rank, 2), randn(3, 2), [rank] * RANKS, [0, 1, 2])
        dist.gather(randn(2), several() if rank == 0 else None)
        dist.scatter(randn(2), several() if rank == 2 else None, src=2)
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(step, (sys.argv[1],), RANKS, start_method="fork")
