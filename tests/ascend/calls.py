"""Calls in the vendors' own spelling, for the rows that no call of tests/catalogue/samples.py suits."""

import torch

from bench_functions.api import Arguments
from tests.catalogue.samples import bare


def call(*args, **kwargs):
    return Arguments(list(args), kwargs)


def by_bare_name():
    torch.manual_seed(0)

    def x(*shape):
        return torch.rand(shape) * 0.8 + 0.1

    def ints(*values, dtype=torch.int32):
        return torch.tensor(values, dtype=dtype)

    definite, image, scores = torch.eye(3) * 2, x(1, 2, 6, 6), x(1, 2, 32, 32)
    of_ranks = [image, x(3, 2), x(3, 2), x(2), x(2), 0.1, 1e-5]
    adam = {
        "lr": 0.1,
        "beta1": 0.9,
        "beta2": 0.9,
        "weight_decay": 0.1,
        "eps": 1e-8,
        "amsgrad": False,
        "maximize": False,
    }
    adam_step = call([x(4)], [x(4)], [x(4)], [x(4)], [], [torch.ones(())], **adam)
    sgd = {"weight_decay": 0.1, "momentum": 0.9, "lr": 0.1, "dampening": 0.0, "nesterov": True, "maximize": False}
    calls = {
        "_adaptive_avg_pool2d": call(image, (2, 3)),
        "addmv": call(x(3), x(3, 4), x(4)),
        "batch_norm_gather_stats": call(*of_ranks, 36),
        "batch_norm_gather_stats_with_counts": call(*of_ranks, torch.full((3,), 36.0)),
        "cholesky": call(definite),
        "col2im": call(x(1, 2, 4, 9), ints(4, 4), (2, 2), (1, 1), (0, 0), (1, 1)),
        "_convolution": call(image, x(4, 2, 3, 3), None, (1, 1), (0, 0), (1, 1), False, (0, 0), 1, *[False] * 4),
        "float_power": call(x(4).double(), 2),
        "fold": call(x(1, 8, 9), (4, 4), 2),
        "_fused_adam_": adam_step,
        "_fused_adamw_": adam_step,
        "_fused_sgd_": call([x(4)], [x(4)], [x(4)], is_first_step=False, **sgd),
        "index": call(x(4, 4), [ints(1, 0, dtype=torch.int64)]),
        "istft": call(x(3, 4).cfloat(), 4),
        "_pad_packed_sequence": call(x(6, 4), ints(2, 2, 1, dtype=torch.int64), False, 0.0, 3),
        "poisson_nll_loss": call(x(4), x(4), True, False, 1e-8, 1),
        "solve_triangular": call(definite, x(3, 2), upper=True),
        "uniform_candidate_sampler": call(ints([1], [3], dtype=torch.int64), 1, 3, False, 5),
        "npu_bmmV2": call(x(2, 3, 4), x(2, 4, 5), ()),
        "npu_conv2d": call(image, x(4, 2, 3, 3), None, (1, 1), (0, 0), (1, 1), 1),
        "npu_conv3d": call(x(1, 2, 4, 4, 4), x(4, 2, 3, 3, 3), None, (1, 1, 1), (0, 0, 0), (1, 1, 1), 1),
        "npu_group_norm_swish": call(image, 2, x(2), x(2)),
        "npu_grouped_matmul": call(
            [x(4, 3)], [x(2, 3, 5)], group_list=torch.tensor([1, 4]), split_item=3, group_type=0
        ),
        "npu_moe_init_routing": call(x(2, 4), ints([0, 2], [1, 3]), ints([1, 0], [0, 1]), 2),
        "npu_scaled_masked_softmax_backward": call(scores, scores, scores > 0.8, 0.5, False),
        "Conv2DBackpropInput": call(x(1, 4, 4, 4), x(4, 2, 3, 3), (1, 2, 6, 6), out_channel=4, kernel_size=3),
        "DropoutExt": call(x(4, 32), 0.5, torch.tensor(1), torch.tensor(0)),
        "DropoutGenMask": call((4, 32), torch.tensor(0.5)),
        "LayerNormExt": call(x(3, 4), (4,), x(4), x(4), 1e-5),
        "addmm_": call(x(2, 3), x(2, 4), x(4, 3)),
        "Fill": call(torch.float32, (2, 3), 1.5),
        "MoeTokenUnpermute": call(x(4, 8).bfloat16(), ints(2, 0, 3, 1)),
        "OneHotExt": call(ints(0, 2, dtype=torch.int64), 3, torch.tensor(1), torch.tensor(0)),
        "Roll": call(x(3, 4), shifts=(1,), dims=(0,)),
        "SliceExt": call(x(4, 6), 1, 1, 5, 2),
    }
    return {bare(name): arguments for name, arguments in calls.items()}
