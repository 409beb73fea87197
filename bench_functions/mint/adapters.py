"""Turns a call with MindSpore's spelling into one that torch takes."""

from collections.abc import Callable
from typing import Any

import torch

from bench_functions.api import Api, Arguments
from bench_functions.arguments import Arg, is_integer
from bench_functions.pytorch.rows import derive

Step = Callable[[Arguments], None]


def adapted(row: Api, *steps: Step, **changes: Any) -> Api:
    """A row whose reference first applies the steps to its arguments."""

    def reference(*args: Any, **kwargs: Any) -> Any:
        arguments = Arguments(list(args), kwargs)
        for step in steps:
            step(arguments)
        return row.reference(*arguments.args, **arguments.kwargs)

    return derive(row, reference=reference, **changes)


def converted(convert: Callable[[Any], Any], *which: Arg) -> Step:
    def step(arguments: Arguments) -> None:
        for argument in which:
            if (value := argument(arguments)) is not None:
                argument.set(arguments, convert(value))

    return step


def wide(*indices: Arg) -> Step:
    """MindSpore takes int32 indices and targets where torch wants int64."""
    return converted(lambda index: index.long() if is_integer(index) else index, *indices)


def constant(*which: Arg) -> Step:
    """Running statistics and class weights have no gradient, and torch refuses them if they ask for one."""
    return converted(torch.Tensor.detach, *which)


def renamed(**names: str) -> Step:
    def step(arguments: Arguments) -> None:
        arguments.kwargs = {names.get(name, name): value for name, value in arguments.kwargs.items()}

    return step


def by_keyword(start: int, names: str) -> Step:
    """Passes the arguments from a position on by name, and leaves out those that are None."""

    def step(arguments: Arguments) -> None:
        if len(arguments.args) > start + len(names.split()):
            raise TypeError(f"takes at most {start + len(names.split())} positional arguments")
        named = dict(zip(names.split(), arguments.args[start:], strict=False)) | arguments.kwargs
        arguments.kwargs = {name: value for name, value in named.items() if value is not None}
        del arguments.args[start:]

    return step


def tensor_operands(first: Arg, second: Arg, both: bool = False) -> Step:
    """Makes a tensor of a number in the first place, and with `both` in the second, keeping the promoted dtype."""

    def step(arguments: Arguments) -> None:
        operands = first(arguments), second(arguments)
        device = next((operand.device for operand in operands if torch.is_tensor(operand)), None)
        for argument, operand in zip((first, second)[: 1 + both], operands, strict=False):
            if not torch.is_tensor(operand):
                argument.set(arguments, torch.tensor(operand, dtype=torch.result_type(*operands), device=device))

    return step
