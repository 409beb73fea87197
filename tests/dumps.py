"""Builds small dumps in msprobe's format."""

import json

import numpy as np


def tensor(shape, low=-2.0, high=2.0, dtype="Float32", **extra):
    """The statistics of a tensor; a dtype such as `torch.float32` makes it a PyTorch one."""
    kind = "torch.Tensor" if dtype.startswith("torch.") else "mindspore.Tensor"
    return {"type": kind, "dtype": dtype, "shape": list(shape), "Max": high, "Min": low, **extra}


def encode(value):
    if isinstance(value, (list, tuple)):
        return [encode(item) for item in value]
    if isinstance(value, (bool, int, float, str)):
        return {"type": type(value).__name__, "value": value}
    return value


def call(name, args, outputs, kwargs=None, grads=None, gradients=()):
    """The records of one call; `grads` are the incoming gradients. NumPy arrays are saved as tensor files."""
    keywords = {key: encode(value) for key, value in (kwargs or {}).items()}
    records = {f"{name}.forward": {"input_args": encode(args), "input_kwargs": keywords, "output": encode(outputs)}}
    if grads is not None:
        records[f"{name}.backward"] = {"input": encode(grads), "output": encode(gradients)}
    return records


def write_dump(folder, *calls, framework="mindspore"):
    folder.mkdir(parents=True, exist_ok=True)
    saved = []

    def save(array):
        (folder / "dump_tensor_data").mkdir(exist_ok=True)
        saved.append(f"{len(saved)}.npy")
        np.save(folder / "dump_tensor_data" / saved[-1], array)
        dtype = array.dtype.name.capitalize() if framework != "pytorch" else f"torch.{array.dtype.name}"
        return tensor(array.shape, array.min().item(), array.max().item(), dtype, data_name=saved[-1])

    data = json.loads(json.dumps({name: record for records in calls for name, record in records.items()}, default=save))
    header = {"task": "tensor" if saved else "statistics", "level": "L1", "framework": framework}
    (folder / "dump.json").write_text(json.dumps({**header, "dump_data_dir": None, "data": data}))
    return folder / "dump.json"
