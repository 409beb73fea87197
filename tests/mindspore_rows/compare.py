"""Runs a MindSpore call next to its reference."""

import ast

import mindspore as ms
import numpy as np
import torch
from mindspore import mint, ops

from bench_functions.api import Arguments, Recorded
from bench_functions.catalogue import lookup
from bench_functions.trees import leaves, map_leaves


def namespace():
    """What the calls in calls.txt and docs/reference/findings.md may name."""
    random = np.random.default_rng(0)

    def f32(values):
        return ms.Tensor(np.array(values, np.float32))

    def f(*shape):
        return f32(random.standard_normal(shape))

    return {
        "__name__": __name__,
        **{"ms": ms, "mint": mint, "ops": ops, "np": np, "Tensor": ms.Tensor, "nan": np.nan, "inf": np.inf},
        "f32": f32,
        "f16": lambda values: f32(values).half(),
        "f": f,
        "p": lambda *shape: f32(random.uniform(0.05, 0.95, shape)),
        "i": lambda limit, *shape: ms.Tensor(random.integers(limit, size=shape)),
        "boxes": lambda count: f32(np.sort(random.uniform(-1, 18, (count, 2, 2)), 1).reshape(count, 4)),
        **{"x": f(3, 4), "y": f(3, 4), "v": f(4), "t": f(2, 3, 4), "image": f(2, 4, 6, 7)},
        "mask": ms.Tensor(random.random((3, 4)) < 0.5),
    }


def parse(line):
    """The dumped name, the function and the arguments of the outermost call in a line of Python."""
    call, names = ast.parse(line, mode="eval").body, namespace()

    def value(node):
        return eval(ast.unparse(node), names)

    owner, name = value(call.func.value), call.func.attr
    args, kwargs = [value(arg) for arg in call.args], {keyword.arg: value(keyword.value) for keyword in call.keywords}
    if isinstance(owner, ms.Tensor):
        return (
            f"Tensor.{name}",
            lambda self, /, *args, **kwargs: getattr(self, name)(*args, **kwargs),
            [owner, *args],
            kwargs,
        )
    family = {ops: "Functional", mint: "Mint", mint.nn.functional: "MintFunctional"}[owner]
    return f"{family}.{name}", getattr(owner, name), args, kwargs


def to_torch(value):
    """As a dump gives it: lists are tuples."""
    if isinstance(value, (tuple, list)):
        return tuple(map(to_torch, value))
    if isinstance(value, dict):
        return {key: to_torch(item) for key, item in value.items()}
    if isinstance(value, ms.Type):
        return getattr(torch, str(value).lower())
    if isinstance(value, ms.Tensor) and value.dtype == ms.bfloat16:
        return to_torch(value.float()).bfloat16()
    if isinstance(value, (ms.Tensor, np.ndarray)):
        return torch.from_numpy(np.array(value))
    return value


def to_mindspore(value):
    return map_leaves(lambda leaf: ms.Tensor(leaf.detach().numpy()) if torch.is_tensor(leaf) else leaf, value)


def reading(name, arguments, outputs=()):
    """The row and the arguments of the reading that the CPU follows."""
    row = lookup("mindspore", name)
    recorded = [Recorded(tuple(output.shape), output.dtype) for output in outputs if torch.is_tensor(output)]
    first = max(row.readings(arguments, recorded), key=lambda reading: reading.cpu_only)
    return first.api or row, first.arguments


def assert_close(tested, expected, what=""):
    """Loosely: these tests are about meaning, and a few of MindSpore's kernels are approximations."""
    if not torch.is_tensor(expected):
        assert tested == expected, what
        return
    if not (tested.is_floating_point() or tested.is_complex() or expected.is_floating_point()):
        tested, expected = tested.long(), expected.long()  # the width of indices varies by backend
    tolerance = 2e-2 if tested.dtype == torch.float16 else 1e-3
    torch.testing.assert_close(
        tested, expected.detach(), rtol=tolerance, atol=tolerance, equal_nan=True, msg=lambda text: f"{what}: {text}"
    )


def assert_same_outputs(name, arguments, outputs):
    outputs = leaves(outputs)
    row, arguments = reading(name, arguments, outputs)
    expected = leaves(row.reference(*arguments.args, **arguments.kwargs))
    if row.canonical:
        outputs, expected = row.canonical(arguments, outputs), row.canonical(arguments, expected)
    for tested, bench in zip(outputs, expected, strict=True):
        assert_close(tested, bench, name)


def gradients(name, function, args, kwargs, weights=torch.ones_like, dtype=None):
    """MindSpore's and the reference's, of the first output by each floating tensor."""

    def is_floating(leaf):
        return isinstance(leaf, ms.Tensor) and leaf.is_floating_point()

    def first_output(function, variables, convert):
        remaining = iter(variables)
        given = map_leaves(lambda leaf: next(remaining) if is_floating(leaf) else convert(leaf), (args, kwargs))
        return leaves(function(*given[0], **given[1]))[0]

    def reference(*args, **kwargs):
        row, arguments = reading(name, Arguments(list(args), kwargs))
        return row.reference(*arguments.args, **arguments.kwargs)

    theirs = [leaf for leaf in leaves((args, kwargs)) if is_floating(leaf)]
    ours = [leaf.to(dtype or leaf.dtype).requires_grad_() for leaf in to_torch(theirs)]
    output = first_output(reference, ours, to_torch)
    if not (torch.is_tensor(output) and output.requires_grad and output.is_floating_point()):
        return [], []
    incoming = weights(output.detach())
    result, pull = ms.vjp(lambda *variables: first_output(function, variables, lambda leaf: leaf), *theirs)
    tested = to_torch(pull(to_mindspore(incoming).to(result.dtype)))
    return tested, torch.autograd.grad(output, ours, incoming, allow_unused=True)
