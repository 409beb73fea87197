"""Trains with Megatron's or DeepSpeed's own optimizers on the CPU, with no word of apicheck; run under torchrun.

    libraries.py megatron|deepspeed VARIANT[,VARIANT...] FOLDER [monitor]

Each rank saves its share of some of the last step's tensors in FOLDER/VARIANT-RANK.pt.
"""

import contextlib
import sys
from pathlib import Path

import torch
import torch.distributed as dist

STEPS, MICRO_BATCHES = 3, 2


def tokens(step, micro):
    generator = torch.Generator().manual_seed(100 * dist.get_rank() + 10 * step + micro)
    return torch.randint(0, 32, (2, 8), generator=generator)


def without_cuda():
    """Megatron names CUDA outright."""
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda *_: None
    plain_type = torch.Tensor.type
    torch.Tensor.type = lambda tensor, *args: (
        plain_type(tensor, *args) if args else plain_type(tensor).replace("torch.", "torch.cuda.")
    )
    for name in ("tensor", "zeros"):
        make = getattr(torch, name)
        setattr(torch, name, lambda *args, make=make, device=None, **kwargs: make(*args, **kwargs))


def megatron(variant):
    from megatron.core import parallel_state
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.module import Float16Module

    if not parallel_state.is_initialized():
        without_cuda()
        CudaRNGStatesTracker.fork = lambda *_: contextlib.nullcontext()
        parallel_state.initialize_model_parallel(1, 1)
    precision = {"bf16": True, "params_dtype": torch.bfloat16}
    config = TransformerConfig(
        num_layers=1,
        hidden_size=16,
        num_attention_heads=2,
        use_cpu_initialization=True,
        hidden_dropout=0,
        attention_dropout=0,
        **precision,
    )
    network = GPTModel(config, get_gpt_layer_local_spec(), 32, 8)
    sharding = {"use_distributed_optimizer": variant == "sharded"}
    reduction = DistributedDataParallelConfig(grad_reduce_in_fp32=True, **sharding)
    model = DistributedDataParallel(config, reduction, Float16Module(config, network))
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=0.01, clip_grad=0, **precision, **sharding), [model])
    positions, mask = torch.arange(8).expand(2, 8), torch.ones(2, 1, 8, 8).triu(1).bool()

    def step(number):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        for micro in range(MICRO_BATCHES):
            batch = tokens(number, micro)
            loss = model(batch, positions, mask, labels=batch).mean()
            loss.backward()
        unreduced = {name: weight.main_grad.clone() for name, weight in network.named_parameters()}
        model.finish_grad_sync()
        optimizer.step()
        masters = {name: getattr(weight, "main_param", None) for name, weight in network.named_parameters()}
        return loss.item(), {"grad_unreduced": unreduced, "param_updated": masters}

    return model, optimizer, step


def deepspeed(variant):
    import deepspeed
    from deepspeed.utils import safe_get_local_fp32_param

    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # it would compile C++
    network = torch.nn.Sequential(torch.nn.Embedding(32, 5), torch.nn.Linear(5, 7), torch.nn.Linear(7, 32))
    groups = [{"params": [one for one in network.parameters() if one.ndim == axes]} for axes in (1, 2)]
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": MICRO_BATCHES,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": int(variant), "reduce_bucket_size": 100},
    }
    engine, optimizer, *_ = deepspeed.initialize(model=network, optimizer=torch.optim.Adam(groups), config=config)

    def share(weight):
        if variant == "3":
            padded = safe_get_local_fp32_param(weight)
            return padded[: weight.ds_numel - dist.get_rank() * len(padded)]
        return weight._hp_mapping and weight._hp_mapping.get_hp_fragment()

    def step(number):
        for micro in range(MICRO_BATCHES):
            loss = engine(tokens(number, micro)).float().square().mean()
            engine.backward(loss)
            engine.step()
        return loss.item(), {"param_updated": {name: share(weight) for name, weight in network.named_parameters()}}

    return engine, optimizer, step


def main(library, variants, folder, is_monitored=False):
    dist.init_process_group("gloo")
    for variant in variants.split(","):
        torch.manual_seed(0)
        model, optimizer, step = {"megatron": megatron, "deepspeed": deepspeed}[library](variant)
        with contextlib.ExitStack() as stack:
            if is_monitored:
                from checker import Monitor

                stack.enter_context(Monitor(model, optimizer, out=Path(folder, variant)))
            losses, tensors = zip(*map(step, range(STEPS)), strict=True)
        print(variant, dist.get_rank(), losses)
        torch.save(tensors[-1], Path(folder, f"{variant}-{dist.get_rank()}.pt"))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
