"""One of two gloo processes: trains under each kind of data parallelism with a monitor attached."""

import math
import sys
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel

from checker import Monitor, snapshot
from tests.monitor.helpers import batch, network

STEPS, MICRO_STEPS = 2, 2
KINDS = ("ddp", "ddp_bucket_view", "fsdp", "fsdp_flat", "fsdp2")


def parallel(kind):
    model = network()
    if kind.startswith("ddp"):
        return DistributedDataParallel(model, gradient_as_bucket_view=kind != "ddp")
    dtypes = {"param_dtype": torch.bfloat16, "reduce_dtype": torch.float32} if kind.endswith("mixed") else {}
    if not kind.startswith("fsdp2"):
        return FullyShardedDataParallel(
            model,
            auto_wrap_policy=ModuleWrapPolicy([torch.nn.Sequential]),
            use_orig_params=kind != "fsdp_flat",
            mixed_precision=MixedPrecision(**dtypes),
            device_id=torch.device("cpu"),
        )
    mesh = init_device_mesh("cpu", (2,))
    for module in (model[0], model[1], model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(**dtypes))
    return model


def train(model, optimizer, steps, defer=True, spoil=None):
    for step in steps:
        for micro in range(MICRO_STEPS):
            waits = defer and micro < MICRO_STEPS - 1
            if hasattr(model, "set_requires_gradient_sync"):
                model.set_requires_gradient_sync(not waits)
            with model.no_sync() if waits and hasattr(model, "no_sync") else nullcontext():
                x = batch(step, micro, dist.get_rank())
                model(x * math.nan if spoil == (step, dist.get_rank()) else x).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def run(kind, out, steps=range(STEPS), config=None, **how):
    model = parallel(kind)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with Monitor(model, optimizer, config, out=out) if out else nullcontext():
        train(model, optimizer, steps, **how)
    return model


def main(rank, out):
    dist.init_process_group("gloo", init_method=f"file://{out}/store", rank=rank, world_size=2)
    everything = {f"{kind}_distribution": True for kind in ("xy", "wg", "param", "mv")} | {
        "recording_l2_features": True
    }
    for kind in KINDS:
        monitored, plain = run(kind, out / kind, config=everything), run(kind, None)
        assert all(map(torch.equal, monitored.parameters(), plain.parameters())), kind
        run(kind, out / f"{kind}_eager", range(1), {"wg_distribution": True}, defer=False)
    dcp.save(plain.state_dict(), checkpoint_id=out / "checkpoint")
    for kind in ("fsdp_mixed", "fsdp2_mixed"):
        run(kind, out / kind)
    run("ddp", out / "nan", range(3), spoil=(1, 1))
    run("fsdp2", out / "one_rank", config={"module_ranks": [1]})

    def editing():  # each rank has a file of its own, and only rank 0's changes
        for step in range(12):
            if step == 3 and rank == 0:
                config.write_text('{"wg_distribution": true}')
            yield step

    (config := out / f"config{rank}.json").write_text('{"enabled": false}')
    run("fsdp2", out / "switched", editing(), config)
    for name in ("a", "b"):
        model = parallel("fsdp2")
        with snapshot(out / f"{name}.json", model):
            model(batch(name == "b" and rank == 1))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
