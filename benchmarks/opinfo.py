"""Builds dumps in msprobe's format from torch's OpInfo samples: many spellings and shapes of each API."""

import json
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import count
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from bench_functions.api import Arguments
from bench_functions.arguments import tensors
from bench_functions.catalogue import lookup

Sample = tuple[str, Arguments]  # a dumped name such as Torch.add, and its arguments
_LARGEST = 20_000
_MINDSPORE_DTYPES = {"bfloat16": "BFloat16", "uint8": "UInt8"}


def copied(sample: Arguments) -> Arguments:
    def copy(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.clone(memory_format=torch.contiguous_format).resolve_conj()

    return Arguments(*tree_map_only(torch.Tensor, copy, [sample.args, sample.kwargs]))


def _variants(op: Any) -> Iterator[tuple[str, Callable[..., Any]]]:
    space, _, name = op.name.rpartition(".")
    if name.startswith("__"):
        yield f"Tensor.{name}", getattr(torch.Tensor, name)
    elif space == "nn.functional" and hasattr(torch.nn.functional, name):
        yield f"Functional.{name}", getattr(torch.nn.functional, name)
    elif space in ("linalg", "fft", "special"):
        yield f"Torch.{name}", attrgetter(op.name)(torch)  # the dumper drops the namespace
    elif not space:
        for prefix, owner, suffix in (
            ("Torch", torch, ""),
            ("Tensor", torch.Tensor, ""),
            ("Tensor", torch.Tensor, "_"),
        ):
            if callable(function := getattr(owner, name + suffix, None)):
                yield f"{prefix}.{name}{suffix}", function


def _dumpable(value: Any) -> bool:
    if isinstance(value, (tuple, list)):
        return all(map(_dumpable, value))
    if isinstance(value, torch.Tensor):
        return value.layout == torch.strided and not value.is_nested and value.numel() <= _LARGEST
    return value is None or isinstance(value, (bool, int, float, str, slice, type(...), torch.dtype, torch.device))


def torch_samples(dtype: torch.dtype, per_api: int, wanted: Callable[[str], Any] = bool) -> Iterator[Sample]:
    """Calls that torch's CPU accepts, evenly spread over each API's samples. Each API has its own picks."""
    from torch.testing._internal.common_methods_invocations import op_db

    warnings.simplefilter("ignore")
    for op in op_db:
        variants = [variant for variant in _variants(op) if wanted(variant[0])]
        if not variants or op.variant_test_name == "singular" or not op.supports_dtype(dtype, "cpu"):
            continue
        torch.manual_seed(0)
        drawn = op.sample_inputs_func(op, "cpu", dtype, False)  # `sample_inputs` walks the stack for each sample
        samples = [Arguments([sample.input, *sample.args], sample.kwargs) for sample in drawn]
        samples = [sample for sample in samples if _dumpable([sample.args, list(sample.kwargs.values())])]
        if op.name.startswith("nn.functional.embedding"):  # OpInfo puts the table first
            samples = [Arguments([*sample.args[1::-1], *sample.args[2:]], sample.kwargs) for sample in samples]
        for offset, (name, function) in enumerate(variants):
            step = max(len(samples) // per_api, 1)
            for sample in samples[::-1][offset % step :: step][:per_api]:
                with suppress(Exception):
                    trial = copied(sample)
                    function(*trial.args, **trial.kwargs)
                    yield name, copied(sample)


class _Encoder:
    def __init__(self, framework: str, folder: Path | None) -> None:
        self.is_torch, self.folder, self.files = framework == "pytorch", folder, count()

    def dtype(self, dtype: torch.dtype) -> str:
        name = str(dtype).removeprefix("torch.")
        return str(dtype) if self.is_torch else _MINDSPORE_DTYPES.get(name, name.capitalize())

    def tensor(self, tensor: torch.Tensor) -> dict[str, Any]:
        kind = "torch.Tensor" if self.is_torch else "mindspore.Tensor"
        record: dict[str, Any] = {"type": kind, "dtype": self.dtype(tensor.dtype), "shape": list(tensor.shape)}
        values = tensor.detach().abs() if tensor.is_complex() else tensor.detach()
        if values.numel():
            record |= {"Max": values.max().item(), "Min": values.min().item()}
            if values.is_floating_point():
                record |= {"Mean": values.double().mean().item(), "Norm": values.double().norm().item()}
        if self.is_torch:
            record["requires_grad"] = tensor.requires_grad
        if self.folder:
            record["data_name"] = f"{next(self.files)}.pt"
            torch.save(tensor.detach().resolve_conj().contiguous().clone(), self.folder / record["data_name"])
        return record

    def __call__(self, value: Any, keyword: str = "") -> Any:
        if isinstance(value, torch.Tensor):
            return self.tensor(value)
        if isinstance(value, (tuple, list)):
            return [self(item) for item in value]
        if isinstance(value, torch.dtype) and (keyword == "dtype" or not self.is_torch):
            return {"type": "torch.dtype" if self.is_torch else "mindspore.dtype", "value": self.dtype(value)}
        if keyword == "device":
            return {"type": "torch.device", "value": str(value)}
        if isinstance(value, (torch.dtype, torch.device)):
            return {}
        if isinstance(value, slice):
            return {"type": "slice", "value": [value.start, value.stop, value.step]}
        if value is None or isinstance(value, complex):
            return None
        return {"type": type(value).__name__, "value": "..." if value is ... else value}


def _run(function: Callable[..., Any], sample: Arguments) -> tuple[Arguments, Any]:
    """Calls with every floating tensor asking for a gradient, failing that the first one, failing that none."""
    for differentiated in (None, 1, 0):
        call = copied(sample)
        leaves = [leaf for leaf in tensors([call.args, list(call.kwargs.values())]) if leaf.is_floating_point()]
        for leaf in leaves[:differentiated]:
            leaf.add_(torch.zeros((), dtype=leaf.dtype, requires_grad=True))  # unlike a leaf, it can be written to
        with suppress(*([RuntimeError, ValueError] if differentiated != 0 else [])):
            before = copied(call)
            result = function(*call.args, **call.kwargs)
            if outputs := [output.real.sum() for output in tensors(result) if output.requires_grad]:
                torch.autograd.grad(outputs, [leaf for leaf in leaves if leaf.requires_grad], allow_unused=True)
            return before, result
    raise AssertionError("unreachable")


def write_dump(folder: Path, framework: str, samples: Iterable[Sample], real: bool = False) -> Path:
    """One call for each sample, with the reference's outputs. `real` saves the tensors. Unknown APIs get no output."""
    files = folder / "dump_tensor_data"
    (files if real else folder).mkdir(parents=True, exist_ok=True)
    encode, data = _Encoder(framework, files if real else None), {}
    for number, (name, sample) in enumerate(samples):
        record: dict[str, Any] = {}
        result = None
        if row := lookup(framework, name):
            with suppress(Exception):  # the check then reports the call as one that cannot be rebuilt
                sample, result = _run((next(iter(row.readings(copied(sample), []))).api or row).reference, sample)
                record["output"] = encode(result if isinstance(result, tuple) else [result])
        record["input_args"] = encode(sample.args)
        record["input_kwargs"] = {key: encode(value, key) for key, value in sample.kwargs.items()}
        data[f"{name}.{number}.forward"] = record
        if any(output.requires_grad for output in tensors(result)):
            incoming = [torch.randn_like(output) if output.requires_grad else None for output in tensors(result)]
            data[f"{name}.{number}.backward"] = {"input": encode(incoming), "output": []}
    header = {"task": "tensor" if real else "statistics", "level": "L1", "framework": framework, "dump_data_dir": None}
    (folder / "dump.json").write_text(json.dumps({**header, "data": data}))
    return folder / "dump.json"
