"""msprobe's encoded values, decoded."""

import math
import re
import reprlib
import sys
from typing import Any

from checker.dump.dtypes import parse_dtype
from checker.dump.limits import MAX_NESTING, MAX_RANK
from checker.dump.model import DeviceName, DType, MemoryFormat, Omitted, Opaque, ProcessGroup, TensorSpec, Value
from checker.dump.names import printable

_OMITTED = Omitted()
_LAST_NPU_FORMAT = 255  # CANN 9 has numbers up to 54
_PLAIN_TENSORS = ("mindspore.Tensor", "torch.Tensor")
_SCALAR = re.compile(r"(?:numpy\.)?(bool|u?int|(?:u?long)+|b?float|str)(?:_|[0-9]*)")


class OddValue(Exception):
    """A value that no dumper writes; the text says what is wrong with it."""


class Decoder:
    """Decodes the values of one file. Equal shapes become one object."""

    def __init__(self) -> None:
        self.tensor_types: set[str] = set()
        self.saved: list[TensorSpec] = []  # the tensors that name a file
        self._dtypes: dict[str, str] = {}
        self._shapes: dict[tuple[int, ...], tuple[int, ...]] = {}

    def sequence(self, items: Any, depth: int = 0) -> tuple[Value, ...]:
        if type(items) is not list:
            raise OddValue(f"expected a list, not {_show(items)}")
        return tuple([self.value(item, depth + 1) for item in items])

    def mapping(self, items: Any, depth: int = 0) -> dict[str, Value]:
        if type(items) is not dict:
            raise OddValue(f"expected an object, not {_show(items)}")
        return {printable(key): self.value(item, depth + 1) for key, item in items.items()}

    def value(self, encoded: Any, depth: int = 0) -> Value:
        if depth > MAX_NESTING:
            raise OddValue(f"values are nested more than {MAX_NESTING} deep")
        if not isinstance(encoded, dict):
            return self.sequence(encoded, depth) if type(encoded) is list else encoded
        tag = encoded.get("type")
        if type(tag) is not str:
            return self.mapping(encoded, depth) if encoded else _OMITTED
        if "shape" in encoded or "dtype" in encoded or tag.endswith((".Tensor", ".Parameter")):
            return self._tensor(tag, encoded)
        return _tagged(tag, encoded)

    def _tensor(self, tag: str, encoded: dict[str, Any]) -> TensorSpec:
        get = encoded.get
        try:
            dtype, shape = self._dtypes[encoded["dtype"]], self._shapes[tuple(encoded["shape"])]
            if not shape and encoded["shape"] != []:
                raise KeyError
        except (KeyError, TypeError):
            dtype, shape = self._dtype(get("dtype")), self._shape(get("shape"))
        self.tensor_types.add(tag)
        low, high, mean, norm = get("Min"), get("Max"), get("Mean"), get("Norm")
        if not (type(low) is type(high) is type(mean) is type(norm) is float):
            low, high, mean, norm = _statistic(low), _statistic(high), _statistic(mean), _statistic(norm)
        spec = TensorSpec(dtype, shape, low, high, mean, norm)
        if type(requires_grad := get("requires_grad")) is bool:
            spec.requires_grad = requires_grad
        if tag not in _PLAIN_TENSORS or "Norm" not in encoded or "layout" in encoded:
            spec.is_array, spec.is_measured = tag == "numpy.ndarray", False
        if "md5" in encoded and type(encoded["md5"]) is str:
            spec.checksum = printable(encoded["md5"]) or None
        if type(identity := get("tensor_id")) is int or (type(identity) is float and identity.is_integer()):
            spec.identity = int(identity)
        if type(device := get("device")) is str:
            spec.device = sys.intern(printable(device, 40))
        if "npu_format" in encoded:
            spec.npu_format = _npu_format(encoded["npu_format"])
        if "strides" in encoded:
            spec.strides = self._strides(encoded["strides"], shape)
        if "Max_except_inf_nan" in encoded or "Min_except_inf_nan" in encoded:
            spec.finite_range = _finite_range(get("Min_except_inf_nan", low), get("Max_except_inf_nan", high))
        if "data_name" in encoded or "datapath" in encoded:
            name = get("data_name") or get("datapath")
            if name and type(name) is not str:
                raise OddValue(f"a tensor's file name is {_show(name)}")
            if name:
                # The older key holds a path on the dumping machine.
                spec.data_name = printable(name if get("data_name") else name.rpartition("/")[2])
                self.saved.append(spec)
        if low is not None and high is not None and low > high and spec.data_name is None:
            raise OddValue(f"a tensor's Min ({low}) is above its Max ({high})")
        return spec

    def _dtype(self, spelling: Any) -> str:
        dtype = parse_dtype(spelling) if type(spelling) is str else None
        if dtype is None:
            raise OddValue("a tensor has no dtype" if spelling is None else f"unknown dtype {_show(spelling)}")
        self._dtypes[spelling] = dtype
        return dtype

    def _shape(self, sizes: Any) -> tuple[int, ...]:
        if type(sizes) is list:  # some tools rewrite 2 as 2.0
            sizes = [int(size) if type(size) is float and size.is_integer() else size for size in sizes]
        if type(sizes) is not list or not all(type(size) is int and 0 <= size < 2**63 for size in sizes):
            raise OddValue("a tensor has no shape" if sizes is None else f"a tensor's shape is {_show(sizes)}")
        if len(sizes) > MAX_RANK:
            raise OddValue(f"a tensor has {len(sizes)} dimensions; the limit is {MAX_RANK}")
        return self._shapes.setdefault(tuple(sizes), tuple(sizes))

    def _strides(self, strides: Any, shape: tuple[int, ...]) -> tuple[int, ...] | None:
        if strides is None:
            return None
        try:
            strides = self._shape(strides)
            steps = list(zip(shape, strides, strict=True))
        except (OddValue, ValueError):
            raise OddValue(f"the strides {_show(strides)} do not fit the shape {list(shape)}") from None
        dense = all(size == 1 or stride == math.prod(shape[axis + 1 :]) for axis, (size, stride) in enumerate(steps))
        return None if dense or 0 in shape else strides


def _npu_format(number: Any) -> int:
    if type(number) is not int or not 0 <= number <= _LAST_NPU_FORMAT:
        raise OddValue(f"a tensor's npu_format is {_show(number)}")
    return number


def _tagged(tag: str, encoded: dict[str, Any]) -> Value:
    value = encoded.get("value")
    if type(value).__name__ == tag and tag in ("int", "float", "bool", "str"):
        return value
    if scalar := _SCALAR.fullmatch(tag):
        return _scalar(scalar[1], value)
    match tag.rpartition(".")[2], value:
        case "slice", [start, stop, step] if all(part is None or type(part) is int for part in value):
            return slice(start, stop, step)
        case "ellipsis", _:
            return ...
        case "NoneType", None:
            return None
        case "Size", list() if all(type(size) is int for size in value):
            return tuple(value)
        case "dtype", str() if dtype := parse_dtype(value):
            return DType(dtype)
        case "device", _:
            return DeviceName(printable(str(value).removesuffix(":None")) if type(value) in (str, int) else "cpu")
        case "memory_format", _ if type(name := encoded.get("format", value)) is str:
            return MemoryFormat(printable(name.removeprefix("torch.")))
        case "ProcessGroup", _:
            ranks = encoded.get("group_ranks")
            return ProcessGroup(tuple(ranks) if type(ranks) is list and all(type(r) is int for r in ranks) else None)
        case "ReduceOp", str():
            return value
    return Opaque(printable(tag))


def _scalar(kind: str, value: Any) -> Value:
    if kind.endswith("float") and (number := _statistic(value)) is not None:
        return float(number)
    if kind in ("bool", "str"):
        if type(value).__name__ == kind:
            return value
    elif type(value) in (int, bool) or (type(value) is float and value.is_integer()):
        return int(value)
    raise OddValue(f"an argument of type {kind} has the value {_show(value)}")


def _statistic(value: Any) -> Any:
    """Integers stay exact. Tools that insist on strict JSON write non-finite numbers as text."""
    if value is None or (type(value) is int and abs(value) <= 2**64):
        return value
    try:
        return int(value) if type(value) is bool else float(value)
    except (TypeError, ValueError, OverflowError):
        raise OddValue(f"expected a number, not {_show(value)}") from None


def _finite_range(low: Any, high: Any) -> tuple[float, float] | None:
    low, high = _statistic(low), _statistic(high)
    return (low, high) if low is not None and high is not None and -math.inf < low <= high < math.inf else None


def _show(value: Any) -> str:
    return printable(reprlib.repr(value), 80)
