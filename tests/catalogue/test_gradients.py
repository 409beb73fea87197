"""Holds the gradient of every reference against finite differences of that reference in float64."""

from contextlib import suppress

import pytest
import torch

from bench_functions.api import Kind
from bench_functions.catalogue import table
from checker.devices.autograd import TorchExecution
from checker.devices.base import writes_arguments
from checker.judge.bench import default_dtype, raise_dtype
from checker.scoring.precision import is_inexact
from tests.catalogue.samples import bare, calls_by_bare_name, usual_calls

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("one_thread")]

STEP = 1e-6
CALLS_PER_ROW = 4
LARGEST = 2000  # elements
HERMITIAN = ("cholesky", "choleskyex", "eigh", "eigvalsh")


def is_by_convention(name, arguments):
    """Whether the frameworks define a gradient for this call that is not the derivative."""
    if "embedding" in name.lower():  # `padding_idx`, `max_norm` and `scale_grad_by_freq`
        return len(arguments.args) + len(arguments.kwargs) > len(arguments.tensors)
    if bare(name) == "pinv":  # `hermitian` reads one triangle, and gives a gradient to both
        return bool(arguments.get(2, "hermitian"))
    if bare(name) == "svd":  # nothing flows through the vectors that only complete a basis
        return arguments.tensors[0].shape[-1] != arguments.tensors[0].shape[-2]
    return bare(name) == "assign" or (bare(name) == "xdivy" and not arguments.tensors[0].all())


def direction_for(name, x):
    direction = torch.randn_like(x)
    if "ctc_loss" in name:  # its probabilities must still add up to 1
        return direction - (direction * x.softmax(-1)).sum(-1, keepdim=True)
    return direction + direction.mH if bare(name) in HERMITIAN else direction


def cloned(arguments):
    return arguments.with_tensors([x.clone() for x in arguments.tensors])


def valid_in_float64(row, sample):
    tensors = [x.to(raise_dtype(x.dtype, torch.float64), copy=True).contiguous() for x in sample.tensors]
    arguments = sample.with_tensors(tensors, lambda x: raise_dtype(x, torch.float64) if type(x) is torch.dtype else x)
    if row.constrain:
        row.constrain(arguments, torch.Generator().manual_seed(0))
    return arguments


def slopes(name, row, arguments, at):
    """By one tensor in a random direction: autograd's, and the differences on both sides. None without a gradient."""

    def run(shift, wanted=()):
        tensors = [x + shift if place == at else x.clone() for place, x in enumerate(arguments.tensors)]
        execution = TorchExecution(row.reference, arguments.with_tensors(tensors), wanted, writes)
        return execution, execution.forward()

    def total(outputs):
        return sum((y * g.conj()).real.sum().item() for y, g in zip(outputs, incoming, strict=True) if g is not None)

    writes, direction = writes_arguments(row, arguments), direction_for(name, arguments.tensors[at])
    execution, outputs = run(0, [at])
    flowing = [is_inexact(y) and y.requires_grad and y.dtype.to_real() == torch.float64 for y in execution._results]
    incoming = [torch.randn_like(y) if flows else None for y, flows in zip(outputs, flowing, strict=True)]
    # The largest number, which an empty segment of a maximum holds, would swamp every difference.
    incoming = [g if g is None else g.masked_fill(y.abs() > 1e300, 0) for g, y in zip(incoming, outputs, strict=True)]
    if (gradient := execution.backward(incoming)[at]) is None:
        return None
    before, here, after = total(run(-STEP * direction)[1]), total(outputs), total(run(STEP * direction)[1])
    return (gradient.conj() * direction).real.sum().item(), (here - before) / STEP, (after - here) / STEP


def compared(name, row, arguments):
    """The slopes by each tensor, but at a corner or a step."""
    for at, x in enumerate(arguments.tensors):
        is_setting = row.contiguous_only and x.ndim == 0  # an optimizer rounds these to float32
        if is_inexact(x) and x.numel() and not is_setting:
            with suppress(RuntimeError):  # torch has no gradient for this argument
                if found := slopes(name, row, arguments, at):
                    slope, left, right = found
                    if abs(left - right) <= 1e-4 * (1 + abs(left)) and abs(left) < 1 / STEP:
                        noise = 1e-6 + 1e-14 * x.abs().nan_to_num(0, 0).max().item() / STEP + abs(left - right)
                        yield at, slope, pytest.approx((left + right) / 2, rel=1e-5, abs=noise)


def compared_on(samples, name, row):
    found, calls = [], 0
    for sample in samples:
        if not all(0 < x.numel() <= LARGEST for x in sample.tensors):
            continue
        with suppress(Exception), default_dtype(torch.float64):  # most samples do not fit
            arguments = valid_in_float64(row, sample)
            if is_by_convention(name, arguments) or (row.randomness and row.randomness.applies(arguments)):
                continue
            TorchExecution(row.reference, cloned(arguments), (), True).forward()
            found += compared(name, row, arguments)
            calls += 1
        if calls >= (CALLS_PER_ROW if found else 3 * CALLS_PER_ROW):
            break
    return found


@pytest.mark.parametrize("framework", ["mindspore", "pytorch"])
def test_every_gradient_agrees_with_finite_differences(framework):
    torch.manual_seed(0)
    usual, wrong, walked = usual_calls(), [], 0
    for name, row in table(framework).items():
        if row.kind not in (Kind.SHAPE_ONLY, Kind.RANDOM):
            found = compared_on(calls_by_bare_name()[bare(name)], name, row) or compared_on(usual, name, row)
            wrong += [f"{name} by tensor {at}: {slope} != {right}" for at, slope, right in found if slope != right]
            walked += bool(found)
    assert wrong == []
    assert walked > 1250


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("shape", [(4, 4), (6, 4), (2, 4, 5)])
@pytest.mark.parametrize("values", [(3, 2, 0.5, 0.3), (2, 2, 0.5, 0.5), (3, 2, 0, 0)])
@pytest.mark.parametrize(
    ("name", "args", "kwargs"),
    [
        ("Torch.linalg.pinv", [], {"atol": 1.0}),
        ("Torch.linalg.pinv", [], {"atol": 0.1, "rtol": 0.4}),
        ("Torch.linalg.pinv", [], {"atol": torch.tensor(1.0)}),
        ("Torch.linalg.pinv", [0.4], {}),
        ("Torch.pinverse", [], {"rcond": 0.4}),
        ("Tensor.pinverse", [0.4], {}),
    ],
)
def test_the_gradient_of_a_pseudo_inverse_follows_the_dropped_values(name, args, kwargs, values, shape, dtype):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape, dtype=dtype), full_matrices=False)
    matrix = (left * torch.tensor(values) @ right).requires_grad_()
    reference = table("pytorch")[name].reference
    assert torch.autograd.gradcheck(lambda x: reference(x, *args, **kwargs), matrix)
