"""Calls for the tests that walk the catalogue. A new row that no usual call fits gets one in `special_calls`."""

import re
from collections import defaultdict
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from unittest import mock

import pytest
import torch

from bench_functions.api import Arguments
from bench_functions.trees import map_leaves
from benchmarks.opinfo import copied, torch_samples
from checker.devices.autograd import TorchExecution
from checker.devices.base import writes_arguments
from checker.dump.model import Call, DType, TensorSpec
from checker.plan.case import Case
from checker.scoring.precision import dtype_name, is_inexact


def bare(name):
    if name.startswith("VllmAscend."):  # their arguments differ from those of their namesakes in torch_npu
        return name
    return re.sub(r"^_foreach|Ext$|View$|^npu_|_", "", name.rpartition(".")[2]).lower()


def usual_calls():
    def x(*shape):
        return torch.rand(shape or (4, 4)) * 0.8 + 0.1

    index, mask, heads = torch.tensor([2, 0, 3, 1]), x() > 0.5, [x(1, 2, 4, 8) for _ in range(3)]
    whole, image = torch.randint(1, 9, (4, 4)), x(2, 4, 6, 6)
    calls = [[x()], [x(), x()], [x(), 1], [x(), 0.5], [x(), x(), x()], [x(), (1, 0)], [x(), (2, 8)], [x(), 0, 1]]
    calls += [[whole], [whole, whole], [mask], [mask, mask], [x(), mask], [x(), mask, 2.0], [mask, x(), x()]]
    calls += [[x(), index], [x(), index, 0], [x(), 0, index], [x(), index, x()], [x(), index[:, None], x()]]
    calls += [[x(), x(4)], [x(), x(4), x(4)], [x(), x(), x(4)], [x(), x(), x(4), x(4)], [x(4)], [x(4), x(4)]]
    calls += [[[x(), x()]], [[x(), x()], [x(), x()]], [[x(), x()], 0.5], [[x()], [x()], [x()]], [(3, 4)], [4]]
    calls += [[image], [image, 2], [image, x(4, 4, 3, 3)], [x(2, 4, 6), 2], [x(1, 2, 4, 4, 4), 2], [x(), torch.half]]
    calls += [heads, [*heads, 2], [*heads, 2, "BNSD"], [x(2, 4, 4), x(2, 4, 4)], [x(), 0, 1, 2], [x(), 0, index, x()]]
    calls += [[x(), 1, False], [x(), 2, 2], [x(2, 4, 6), 2, 2], [x(1, 2, 4, 4, 4), 2, 2], [1, x()], [4, 4], [x(1)]]
    calls += [
        [x(), (4,)],
        [x(), (4, 4)],
        [x(), [2, 2]],
        [x().cfloat()],
        [x(4, 2)],
        [index],
        [index[:1]],
        [x(), x(4), x()],
    ]
    calls += [
        [x(), whole[0] % 4, x(4)],
        [x(), whole % 4],
        [x(), 1, whole % 4],
        [x(), 1, whole % 4, x()],
        [x(), 0.2, 0.6],
    ]
    calls += [[x(2, 4, 6), x(4, 4, 3)], [x(1, 2, 4, 4, 4), x(2, 2, 3, 3, 3)], [x(), 0.5, False], [x(), x(), 0.5]]
    calls += [[x(), x(), x(), x()], [whole.char(), whole.char()], [x(), index, 4], [index, 4], [(3, 4), 2.0]]
    return [Arguments(args) for args in calls]


def special_calls():
    """By bare name, for what no usual call fits."""

    def x(*shape):
        return torch.rand(shape) * 0.8 + 0.1

    image, channels, heads = x(2, 4, 6, 6), [x(4) for _ in range(4)], [x(1, 2, 4, 8) for _ in range(3)]
    convolution = [image, x(4, 4, 3, 3), None, (1, 1), (0, 0), (1, 1), False, (0, 0), 1]
    calls = {
        "scaledmaskedsoftmax": [heads[0], torch.eye(4, 8).bool()[None, None]],
        "convolution": convolution,
        "batchnorm": [image, *channels, True, 0.1, 1e-5, False],
        "instancenorm": [image, *channels, True, 0.1, 1e-5, False],
        "batchnormimplindex": [image, *channels, True, 0.1, 1e-5, False],
        "nativebatchnormlegitfunctional": [image, *channels, True, 0.1, 1e-5],
        "nativebatchnormlegitnotraining": [image, *channels, 0.1, 1e-5],
        "nlllossforward": [x(4, 3), torch.tensor([2, 0, 1, 1]), None, 1, -100],
        "unsafeindex": [image, [None, torch.tensor([2, 0])]],
        "batchnormelemt": [image, *channels, 1e-5],
        "batchnormupdatestats": [image, *channels[:2], 0.1],
        "batchnormbackwardreduce": [image, image, *channels[:3], True, True, True],
        "batchnormbackwardelemt": [image, image, *channels, x(4), torch.tensor([72])],
        "affinegrid": [x(1, 2, 3), (1, 1, 4, 4), True],
        "affinegridgenerator": [x(1, 2, 3), (1, 1, 4, 4), True],
        "gridsampler": [image, x(2, 3, 3, 2), 0, 0, True],
        "addmv": [x(4), x(4, 3), x(3)],
        "bidense": [x(2, 3), x(2, 4), x(5, 3, 4), x(5)],
        "cholesky": [x(3, 3).tril() @ x(3, 3).tril().T + 3 * torch.eye(3)],
        "confusiontranspose": [x(2, 6), (1, 0), (3, 4), True],
        "groupnormsilu": [image, x(4), x(4), 2],
        "poissonnllloss": [x(4), x(4), True, False, 1e-8, 1],
        "weightnorm": [x(4, 3), x(4, 1), 0],
        "convtbc": [x(5, 2, 4), x(3, 4, 4), x(4)],
        "embeddingbag": [x(4, 4), torch.tensor([1, 3, 2]), torch.tensor([0, 2])],
        "embeddingrenorm": [x(4, 4), torch.tensor([1, 3]), 0.5, 2.0],
        "packpaddedsequence": [x(3, 2, 4), torch.tensor([3, 2]), False],
        "padpackedsequence": [x(5, 4), torch.tensor([2, 2, 1]), False, 0.0, 3],
    }
    for name, gates in {"rnnrelu": 1, "rnntanh": 1, "gru": 3, "lstm": 4}.items():
        weights, state = [x(4 * gates, 4), x(4 * gates, 4)], [x(1, 2, 4), x(1, 2, 4)]
        calls[name] = [x(3, 2, 4), state if gates == 4 else state[0], weights, False, 1, 0.0, True, False, False]
        calls[f"{name}cell"] = [x(2, 4), [h[0] for h in state] if gates == 4 else state[0][0], *weights]
    return {name: [Arguments(args)] for name, args in calls.items()}


@cache
def calls_by_bare_name():
    from tests.fusion.test_primitives import CASES
    from tests.mindspore_rows import compare
    from tests.mindspore_rows.test_meanings import CALLS
    from tests.operators.calls import all_calls, older_rows

    pytest.importorskip("expecttest")
    torch.manual_seed(0)
    found = defaultdict(list, special_calls())
    for name, calls in (all_calls() | older_rows()).items():
        found[bare(name)] += calls
    for name, attributes, args in CASES:
        found[bare(name)].append(Arguments(list(args), attributes))
    for name, _, args, kwargs in map(compare.parse, CALLS):
        found[bare(name)].append(Arguments(list(compare.to_torch(args)), compare.to_torch(kwargs)))
    for name, sample in torch_samples(torch.float32, 4):
        found[bare(name)].append(sample)
    return found


def record_of(row, arguments):
    """The outputs, the incoming gradients and the gradients; none of the latter where torch has none."""
    first = [at for at, tensor in enumerate(arguments.tensors) if tensor.is_floating_point() and tensor.itemsize > 1]
    for wanted in (first, first[:1], []):
        with suppress(*([Exception] if wanted else [])):
            execution = TorchExecution(row.reference, copied(arguments), wanted, writes_arguments(row, arguments))
            outputs = execution.forward()
            incoming = [torch.randn_like(y) if is_inexact(y) and y.itemsize > 1 else None for y in outputs]
            gradients = execution.backward(incoming) if wanted else []
            return outputs, incoming, gradients if any(g is not None for g in gradients) else []


@contextmanager
def cases_in_memory():
    """Gives a function from a record to its case. No cause or picture is made, since they take most of the time."""
    files = {}

    def dumped(value):
        if isinstance(value, torch.dtype):
            return DType(dtype_name(value))
        if not torch.is_tensor(value):
            return value
        files[name := str(len(files))] = value.detach().contiguous()
        return TensorSpec(dtype_name(value.dtype), tuple(value.shape), data_name=name)

    def case_of(framework, name, arguments, outputs, incoming, gradients):
        files.clear()
        call = Call(f"{name}.0", name, *map_leaves(dumped, (tuple(arguments.args), arguments.kwargs, tuple(outputs))))
        if gradients:
            call.grad_outputs, call.leaf_gradients = map_leaves(dumped, (tuple(incoming), tuple(gradients)))
        return Case(call.name, call, framework, Path(), 0, replay=False, all_real=True)

    with (
        mock.patch("checker.judge.trial.load_tensor", lambda _, spec: files[spec.data_name].clone()),
        mock.patch("checker.scoring.score.likely_cause", lambda *_: None),
        mock.patch("checker.scoring.score.draw_picture", lambda _: None),
    ):
        yield case_of
