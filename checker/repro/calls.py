"""A trial's call on the device, and its reference, as the lines of a script's functions."""

import pkgutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch

from bench_functions.api import Arguments
from bench_functions.counterparts import to_mindspore
from bench_functions.written import OPTIMIZER_KERNELS, written_arguments
from checker.devices.base import writes_arguments
from checker.devices.resolve import LOADERS, NAMESPACES, candidate_paths
from checker.inputs.layouts import axis_order
from checker.judge.trial import Trial
from checker.repro.source import Unwritable, argument_list, literal, tensor_source, traced
from checker.scoring.precision import dtype_name

_PROPERTIES = ("T", "mT", "H", "mH", "data", "shape", "dtype", "ndim")


def named(values: Iterable[Any], letter: str = "x") -> dict[str, Any]:
    return {f"{letter}{at}": value for at, value in enumerate(values)}


def torch_lines(function: Callable[..., Any], arguments: Arguments, writes: bool) -> list[str]:
    copies = arguments.with_tensors([tensor.clone() for tensor in arguments.tensors])

    def call() -> Any:
        result = function(*copies.args, **copies.kwargs)
        return copies.args[0] if result is None and writes and copies.args else result

    return traced(call, named(copies.tensors))


def placing_lines(trial: Trial) -> list[str]:
    """They move the tensors that did not simply lie in the device's memory."""
    lines = []
    for at, placement in trial.placements.items():
        if placement.on_host:
            lines.append(f"x{at} = x{at}.cpu()")
        else:
            order = axis_order(placement.strides) if placement.strides else None
            lines.append(f"x{at} = in_format(x{at}, {placement.npu_format}, {order})")
    return lines


def tested_lines(trial: Trial, framework: str, installed: bool) -> tuple[list[str], str]:
    """With the module that they need. `installed` says that the framework is loaded here."""
    name, api, arguments = trial.name, trial.api, trial.arguments
    path, writes = api.path, writes_arguments(api, arguments)
    names = {id(tensor): name for name, tensor in named(arguments.tensors).items()}
    if framework == "pytorch" and trial.framework == "mindspore":
        path = api.reference
    elif framework == "mindspore" and trial.framework != "mindspore":
        if not (counterpart := to_mindspore(name, arguments)):
            raise Unwritable(f"MindSpore has no counterpart of {name}")
        (name, arguments), path = counterpart, None
    if callable(path):
        if framework != "pytorch":
            raise Unwritable("the `path` of its reference is a function, not a name that a script could import")
        return torch_lines(path, arguments, writes), ""

    def tensor(value: torch.Tensor) -> str:
        return names.get(id(value)) or f"upload({tensor_source(value)})"

    def write(value: Any) -> str:
        return literal(value, tensor, str if framework == "pytorch" else _mindspore_dtype)

    words, keywords = argument_list(arguments.args, {}, write), argument_list((), arguments.kwargs, write)
    module = ""
    if name.startswith("Tensor.") and not path:
        member = name.removeprefix("Tensor.")
        call = f"{words[0]}.{member}" + ("" if member in _PROPERTIES else f"({', '.join(words[1:] + keywords)})")
    else:
        paths = [path] if path else candidate_paths(name, None, NAMESPACES[framework])
        module, function = _importable(paths, installed)
        if name.startswith("Primitive.") and function.rpartition(".")[2][0].isupper():
            function, words = "call_primitive", [function, *words]
        call = f"{function}({', '.join(words + keywords)})"
    if name == "Tensor.__setitem__" and not path:
        return [call, f"return {words[0]}"], module
    loading = []
    if loader := LOADERS.get(name.partition(".")[0]):
        loading = [f"from {loader[0]} import {loader[1]}", f"{loader[1]}()"]
    if state := ", ".join(map(write, written_arguments(name, arguments.args, arguments.kwargs))):
        if name in OPTIMIZER_KERNELS:
            return [*loading, call, f"return [{state}]"], module
        return [*loading, f"result = {call}", f"return [{state}] if result is None else [result, {state}]"], module
    if writes and words:
        return [*loading, f"result = {call}", f"return {words[0]} if result is None else result"], module
    return [*loading, f"return {call}"], module


def _mindspore_dtype(dtype: torch.dtype) -> str:
    return "mindspore.bool_" if dtype == torch.bool else f"mindspore.{dtype_name(dtype)}"


def _importable(paths: list[str], installed: bool) -> tuple[str, str]:
    """The module to import, if it is no framework, and the first of the paths that exists."""
    if not paths:
        raise Unwritable("its reference gives no `path` to the device's function")
    chosen = paths[0]
    for path in reversed(paths) if installed and len(paths) > 1 else ():
        with suppress(ImportError, AttributeError):
            chosen = pkgutil.resolve_name(path) and path
    module = chosen.partition(":")[0] if ":" in chosen else chosen.rpartition(".")[0]
    return "" if module.partition(".")[0] in ("torch", "mindspore") else module, chosen.replace(":", ".")
