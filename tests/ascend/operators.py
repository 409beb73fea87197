"""The calls of tests/operators that the rig can run. As a program, it records them: FRAMEWORK FOLDER TASK."""

import sys

import torch

from tests.operators.calls import all_calls, framework_of

# These need Ascend's ATB library, or MindSpore's graph compiler, and the rig has neither.
BEYOND_THE_RIG = (
    *(f"NPU._npu_{name}" for name in ("matmul", "group_topk", "reshape", "paged", "flash", "rotary")),
    *(f"Primitive.{name}" for name in ("FusedAddTopKDiv", "GroupTopk", "LRN", "PagedAttentionMask")),
    *("MindSpeed.", "VllmAscend."),
)


def calls_of(framework):
    named = (item for item in all_calls().items() if not item[0].startswith(BEYOND_THE_RIG))
    found = [(name, call) for name, calls in named if framework_of(name) == framework for call in calls]
    # The rig's chip is a 910B, on which torch_npu does not shape this call's MX results.
    return [(name, call) for name, call in found if "swiglu" not in name or call.kwargs.get("quant_mode") != 2]


def uploaded(framework):
    """Each call's function and arguments."""
    if framework == "pytorch":
        import torch_npu

        from checker.devices.autograd import strided_copy

        for name, call in calls_of(framework):
            home, function = torch_npu if name.startswith("NPU.") else torch, name.partition(".")[2]
            given = call.with_tensors([strided_copy(tensor, "npu") for tensor in call.tensors])
            yield lambda *args, home=home, name=function, **kwargs: getattr(home, name)(*args, **kwargs), given
        return
    import mindspore

    from checker.devices.mindspore import _upload

    mindspore.set_device("Ascend")
    for name, call in calls_of(framework):
        given = call.with_tensors(list(map(_upload, call.tensors)))
        primitive = getattr(mindspore.ops.auto_generate, name.partition(".")[2])(**given.kwargs)
        given.kwargs = {}
        yield primitive, given


if __name__ == "__main__":
    import checker

    framework, folder, task = sys.argv[1:]
    calls = list(uploaded(framework))
    with checker.record(folder, framework=framework, task=task):
        for function, call in calls:
            function(*call.args, **call.kwargs)
