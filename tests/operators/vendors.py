"""Stand-ins for operators of MindSpeed, ATB and vllm-ascend that write to their arguments.

As a program, it records a call of each in the folder that it is given. `WRONG` in the environment spoils them.
"""

import os
import sys
import types

import torch

LIBRARIES = {space: torch.library.Library(space, "FRAGMENT") for space in ("atb", "_C_ascend")}


def npu_matmul_add_fp32(total_input, grad_output, grad):
    with torch._C.DisableTorchFunction():  # as C++ is, to the recorder
        product = grad_output.float().T @ total_input.float()
        grad.copy_(product if "WRONG" in os.environ else grad + product)


def reshape_and_cache(key, value, key_cache, value_cache, slots):
    key_cache.flatten(0, 1)[slots] = key
    value_cache.flatten(0, 1)[slots[: -1 if "WRONG" in os.environ else None]] = value[
        : -1 if "WRONG" in os.environ else None
    ]


def scatter(var, indices, update):
    var.index_put_(tuple(indices.T), update, accumulate="WRONG" in os.environ)


def install():
    for name in ("mindspeed", "mindspeed.ops", "mindspeed.ops.npu_matmul_add"):
        sys.modules[name] = types.ModuleType(name)
    sys.modules["mindspeed.ops.npu_matmul_add"].npu_matmul_add_fp32 = npu_matmul_add_fp32
    caches = "Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, Tensor slot_indices"
    LIBRARIES["atb"].define(f"_npu_reshape_and_cache({caches}) -> ()")
    LIBRARIES["atb"].impl("_npu_reshape_and_cache", reshape_and_cache, "CPU")
    LIBRARIES["_C_ascend"].define("npu_scatter_nd_update_v2(Tensor(a!) var, Tensor indices, Tensor update) -> ()")
    LIBRARIES["_C_ascend"].impl("npu_scatter_nd_update_v2", scatter, "CPU")


class Linear(torch.autograd.Function):
    """As MindSpeed's, which adds the weight's gradient to `main_grad`."""

    @staticmethod
    def forward(context, x, weight):
        context.x, context.weight = x, weight
        return x @ weight.T

    @staticmethod
    def backward(context, gradient):
        npu_matmul_add_fp32(context.x.detach(), gradient, context.weight.main_grad)
        return gradient @ context.weight, None


install()
if __name__ == "__main__":
    import checker

    x, weight = torch.randn(2, 16, 8, dtype=torch.bfloat16, requires_grad=True)
    weight.main_grad = torch.randn(16, 8)
    rows, caches, table = torch.randn(2, 3, 2, 4), torch.randn(2, 4, 16, 2, 4), torch.randn(6, 4)
    with checker.record(sys.argv[1], framework="pytorch", task=sys.argv[2]):
        Linear.apply(x, weight).backward(torch.randn(16, 16, dtype=torch.bfloat16))
        torch.ops.atb._npu_reshape_and_cache(*rows, *caches, slot_indices=torch.tensor([3, 40, 17]))
        torch.ops._C_ascend.npu_scatter_nd_update_v2(table, torch.tensor([[4], [1]]), torch.randn(2, 4))
