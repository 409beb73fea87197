"""One dump.json, read into calls."""

import gc
import os
import re
import sys
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from checker.dump.composites import add_backward_program, read_composite
from checker.dump.files import tensor_path
from checker.dump.limits import MAX_JSON_BYTES, MAX_RECORDS
from checker.dump.model import Call, Dump, TensorSpec, tensor_specs
from checker.dump.names import parse_name, printable
from checker.dump.stream import JsonStream, open_json
from checker.dump.values import Decoder, OddValue
from checker.errors import InputError, LimitError

FORMAT_VERSION = 1  # of the keys that `checker.record` adds
FRAMEWORKS = ("mindspore", "mindtorch", "pytorch")
_HEADER = ("task", "level", "framework", "apicheck_format")
_WHAT_TO_PASS = "Pass a dump.json that msprobe or checker.record wrote, or the folder that holds it."


def read_dump(path: str | Path, label: str = "", max_bytes: int = MAX_JSON_BYTES) -> Dump:
    path = Path(path)
    with open_json(path, min(max_bytes, MAX_JSON_BYTES)) as stream:
        return read_stream(stream, path, label)


def read_stream(stream: JsonStream, path: Path, label: str) -> Dump:
    records = Records()
    with collector_paused():
        header = _read_top_level(stream, records, path)
    if records.count and not records.named:
        raise InputError(f"{path} is not a dump: no record has a name like Mint.add.0.forward. {_WHAT_TO_PASS}")
    for call in records.calls:
        if call.forward_position is None:
            call.problem = "the dump has a backward record of this call but no forward record"
    task = header.get("task") or ("tensor" if records.decoder.saved else "statistics")
    if task not in ("tensor", "overflow_check"):
        _forget_missing_files(records.decoder.saved, path.parent)
    framework = header.get("framework")
    if framework not in FRAMEWORKS:
        prefixes = {call.api.partition(".")[0] for call in (*records.calls, *records.modules)}
        framework = infer_framework(records.decoder.tensor_types, prefixes)
    step, rank = (_folder_number(kind, path) for kind in ("step", "rank"))
    digest = stream.hash.hexdigest()
    level, is_own = header.get("level"), "apicheck_format" in header
    return Dump(path, label, framework, task, level, step, rank, digest, records.calls, records.modules, is_own)


def infer_framework(tensor_types: Collection[str], prefixes: Collection[str]) -> str:
    """For older and hand-written files, which do not name it."""
    torch_names = any(prefix in prefixes for prefix in ("Torch", "NPU", "VF", "Aten", "Module"))
    if any(name.startswith("mindspore.") for name in tensor_types):
        return "mindtorch" if torch_names else "mindspore"
    return "pytorch" if torch_names or any(name.startswith("torch.") for name in tensor_types) else "mindspore"


@contextmanager
def collector_paused() -> Iterator[None]:
    """Millions of small objects without cycles would make the cyclic collector scan them over and over."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _read_top_level(stream: JsonStream, records: "Records", path: Path) -> dict[str, str]:
    first = stream.peek()
    if not first:
        raise InputError(f"{path} is cut short: it is empty. Copy it again, or dump again and let the step finish.")
    if first != "{":
        raise InputError(f"{path} is not a dump: it is not a JSON object. {_WHAT_TO_PASS}")
    header, has_data = {}, False
    for count, key in enumerate(stream.members()):
        if key == "data" and stream.peek() == "{":
            has_data = True
            for name in stream.members():
                records.add(name, stream.value())
                if records.count > MAX_RECORDS:
                    raise LimitError(f"{path} has more than the limit of {MAX_RECORDS:,} records. Dump fewer layers.")
            continue
        value = stream.value()
        if key == "apicheck_format" and value != FORMAT_VERSION:
            raise InputError(f"{path} was recorded in a newer format than version {FORMAT_VERSION}. Upgrade apicheck.")
        if key in _HEADER and isinstance(value, (str, int)):
            text = printable(str(value).strip(), 40).lower()
            header[key] = text.upper() if text in ("l0", "l1", "l2") else text
        if count > 1000 and not has_data:
            break
    if not has_data:
        raise InputError(f"{path} is not a dump: it has no `data` object. {_WHAT_TO_PASS}")
    stream.finish()
    return header


class Records:
    """Pairs forward and backward records into calls."""

    def __init__(self) -> None:
        self.decoder = Decoder()
        self.calls: list[Call] = []
        self.modules: list[Call] = []
        self.count = 0
        self.named = 0  # records whose names are in the grammar
        self._by_name: dict[str, Call] = {}
        self._repeats: Counter[tuple[str, bool]] = Counter()

    def add(self, key: str, record: Any) -> None:
        position = self.count
        self.count += 1
        parsed = parse_name(key)
        if parsed is None:
            call = self._call(printable(key), printable(key), False, self.calls)
            call.forward_position = position
            call.problem = "the record's name is not of the form Prefix.api.N.forward or .backward"
            return
        self.named += 1
        name, api, kind, is_module = parsed
        backward = kind in ("backward", "parameters_grad")
        call = self._call(name, api, backward, self.modules if is_module else self.calls)
        if backward:
            call.backward_position, call.grad_outputs = position, ()
        else:
            call.forward_position = position
        if type(record) is dict and (record.get("is_nan") or _has_flagged_result(record)):
            call.flagged += (kind,)
        try:
            if kind == "debug":
                call.outputs = (self.decoder.value(record),)
            elif type(record) is not dict:
                raise OddValue("it is not a JSON object")
            elif kind == "forward":
                self._forward(call, record)
            elif kind == "backward":
                self._backward(call, record)
            else:
                call.parameters = self.decoder.mapping({k: v for k, v in record.items() if type(v) is list})
        except OddValue as error:
            setattr(call, "backward_problem" if backward else "problem", f"the {kind} record is malformed: {error}")

    def _call(self, name: str, api: str, backward: bool, calls: list[Call]) -> Call:
        """A repeated key makes a call of its own, `Mint.add.0#2`, so that no record is lost."""
        call = self._by_name.get(unique := name)
        while call and (call.backward_position if backward else call.forward_position) is not None:
            self._repeats[name, backward] += 1
            call = self._by_name.get(unique := f"{name}#{self._repeats[name, backward] + 1}")
        if call is None:
            call = self._by_name[unique] = Call(unique, sys.intern(api))
            calls.append(call)
        return call

    def _forward(self, call: Call, record: dict[str, Any]) -> None:
        decoder = self.decoder
        args, kwargs = record.get("input_args"), record.get("input_kwargs")
        if "output" in record:
            call.outputs = decoder.sequence(_as_list(record["output"]))
        if args is not None:
            call.args = decoder.sequence(args)
        if kwargs:
            call.kwargs = decoder.mapping(kwargs)
        if attributes := record.get("attributes"):
            call.kwargs |= {key: item for key, item in decoder.mapping(attributes).items() if key not in call.kwargs}
        if parameters := record.get("parameters"):
            call.parameters = decoder.mapping(parameters)
        if "composite" in record:
            call.composite = read_composite(decoder, record["composite"], call)
        if type(within := record.get("within")) is str:
            call.within = sys.intern(printable(within))
        if args is None and not kwargs:
            call.problem = "the dump holds no inputs of this call; dump with `input` in data_mode"

    def _backward(self, call: Call, record: dict[str, Any]) -> None:
        if "output" in record:
            call.grad_inputs = self.decoder.sequence(_as_list(record["output"]))
        if (leaves := record.get("leaf_gradients")) is not None:
            gradients = self.decoder.sequence(leaves)
            if not all(gradient is None or isinstance(gradient, TensorSpec) for gradient in gradients):
                raise OddValue("leaf_gradients holds something other than tensors")
            tensors = len(tensor_specs((call.args, call.kwargs)))
            if call.forward_position is not None and call.problem is None and tensors != len(gradients):
                raise OddValue(f"leaf_gradients has {len(gradients)} entries for {tensors} tensors")
            call.leaf_gradients = gradients
        if "program" in record:
            add_backward_program(self.decoder, record["program"], call)
        if record.get("input") is None:
            call.backward_problem = "the dump holds no incoming gradients of this call; dump with `input` in data_mode"
        else:
            call.grad_outputs = self.decoder.sequence(_as_list(record["input"]))


def _has_flagged_result(record: dict[str, Any]) -> bool:
    """Newer msprobe writes `is_nan` on each tensor, not on the record."""
    results = [record.get("output")]
    for result in results:
        if type(result) is list:
            results += result
        elif type(result) is dict and result.get("is_nan"):
            return True
    return False


def _as_list(value: Any) -> list[Any]:
    return value if type(value) is list else [value]


def _forget_missing_files(specs: list[TensorSpec], folder: Path) -> None:
    """A statistics dump may name files that were never meant to travel with it."""
    for spec in specs:
        try:
            tensor_path(folder, spec)
        except InputError:
            spec.data_name = None


def _folder_number(kind: str, path: Path) -> int | None:
    rank_folder = Path(os.path.abspath(path)).parent
    for folder in (rank_folder.name, rank_folder.parent.name):
        if number := re.fullmatch(kind + "_?([0-9]{1,9})", folder, re.IGNORECASE):
            return int(number[1])
    return None
