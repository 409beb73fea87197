"""One of two ranks, whose autograd Functions communicate as Megatron's do."""

import sys

import torch
import torch.distributed as dist

import checker


def summed(tensor):
    dist.all_reduce(tensor)
    return tensor


def function(name, forward, backward):
    members = {"forward": lambda _, x: forward(x), "backward": lambda _, gradient: backward(gradient)}
    return type(name, (torch.autograd.Function,), {"__module__": __name__, **members}).apply


def gathered(tensor):
    parts = [torch.empty_like(tensor) for _ in range(2)]
    dist.all_gather(parts, tensor.contiguous())
    return torch.cat(parts, -1)


def own_part(tensor):
    return tensor.chunk(2, -1)[dist.get_rank()].contiguous()


if __name__ == "__main__":
    folder, rank = sys.argv[1], int(sys.argv[2])
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    torch.manual_seed(rank)
    regions = [
        function("Copy", lambda x: x, lambda gradient: summed(gradient.clone())),
        function("Reduce", lambda x: summed(x * 2), lambda gradient: gradient * 2),
        function("Gather", gathered, own_part),
        function("Scatter", own_part, gathered),
    ]
    for task in ("statistics", "tensor"):
        with checker.record(f"{folder}/{task}", framework="pytorch", task=task):
            x = torch.randn(4, 8, requires_grad=True)
            for region in regions:
                x = region(x.tanh())
            x.square().sum().backward()
    dist.barrier()
    dist.destroy_process_group()
