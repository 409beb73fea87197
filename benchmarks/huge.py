"""Writes statistics dumps of calls that are too large to record on a small machine."""

import json
import math
from pathlib import Path
from typing import Any


def _tensor(dtype: str, shape: tuple[int, ...], deviation: float = 1.0, **facts: Any) -> dict[str, Any]:
    statistics = {"Max": 6 * deviation, "Min": -6 * deviation, "Mean": 0.0}
    statistics["Norm"] = deviation * math.sqrt(math.prod(shape))
    return {"type": "torch.Tensor", "dtype": f"torch.{dtype}", "shape": shape, **statistics, **facts}


def _unmeasured(tensor: dict[str, Any]) -> dict[str, Any]:
    return {key: tensor[key] for key in ("type", "dtype", "shape")}


def _call(name: str, args: list[Any], output: dict[str, Any], incoming: dict[str, Any] | None = None) -> dict[str, Any]:
    records = {f"{name}.0.forward": {"input_args": args, "input_kwargs": {}, "output": [_unmeasured(output)]}}
    return records | ({f"{name}.0.backward": {"input": [incoming]}} if incoming else {})


def softmax(rows: int = 2**16) -> dict[str, Any]:
    """4 GiB of float16."""
    scores = _tensor("float16", (rows, 2**15))
    return _call("Functional.softmax", [scores, {"type": "int", "value": -1}], scores)


def logits(tokens: int = 4096, vocabulary: int = 152_000, hidden: int = 896) -> dict[str, Any]:
    """A language model's head and its loss, forward and backward."""
    x = _tensor("bfloat16", (tokens, hidden), requires_grad=True)
    weight = _tensor("bfloat16", (vocabulary, hidden), 0.02, requires_grad=True)
    narrow, wide = (_tensor(dtype, (tokens, vocabulary), requires_grad=True) for dtype in ("bfloat16", "float32"))
    targets = _unmeasured(_tensor("int64", (tokens,))) | {"Min": 0, "Max": vocabulary - 1}
    one = _tensor("float32", (), Max=1.0, Min=1.0, Mean=1.0)
    return (
        _call("Functional.linear", [x, weight], narrow, _tensor("bfloat16", (tokens, vocabulary), 1e-6))
        | _call("Tensor.float", [narrow], wide, _tensor("float32", (tokens, vocabulary), 1e-6))
        | _call("Functional.cross_entropy", [wide, targets], one, one)
    )


HUGE = {"huge-softmax": softmax, "huge-logits": logits}


def write_dump(records: dict[str, Any], folder: Path) -> None:
    dump = {"task": "statistics", "level": "L1", "framework": "pytorch", "data": records}
    (folder / "dump.json").write_text(json.dumps(dump))
