"""Turns the calls that an instrument intercepts into records."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from bench_functions.trees import leaves, leaves_of
from bench_functions.written import WRITTEN, with_written
from checker.dump.composites import CAPTURED
from checker.dump.model import CompositeKind
from checker.dump.names import catalogued
from checker.frameworks.base import thread
from checker.training.recorder.encoding import Change, EncodedRecord, Encoder
from checker.training.recorder.gradients import find_wiring
from checker.training.recorder.instrument import OPERATORS, RECEIVE_BUFFERS, Inside, Instrument, Outside
from checker.training.recorder.keepers import Keeper
from checker.training.recorder.listener import Listener
from checker.training.recorder.overwrites import OVERWRITTEN, overwrite_record
from checker.training.recorder.taps import Tap, Taps
from checker.training.sites import call_stack

_WRITING_OPERATORS = {"__setitem__", *(name for name in OPERATORS if name.startswith("__i"))} - {"__invert__"}
_PREDICATES = ("equal", "allclose", "is_nonzero", "__bool__")


class _OpenComposites(threading.local):
    def __init__(self) -> None:
        self.open: list[tuple[str, Inside]] = []  # with the name of each one's record, outermost first


class StepTracer(Listener):
    """Records one step."""

    def __init__(self, instrument: Instrument, keeper: Keeper, level: str, modules: Sequence[tuple[Any, str]]) -> None:
        super().__init__([module for module, _ in modules])
        self.instrument = instrument
        self.keeper = keeper
        self.encoder = Encoder(instrument, keeper.take if keeper.saves else None, self._changed, keeper.checksums)
        self.needs_programs = keeper.saves  # a compiled graph is judged on its recorded tensors alone
        self._lock = threading.RLock()  # backward passes run in a thread per device
        self._taps = Taps(instrument, keeper, self._lock)
        self._level = level
        self._composites = _OpenComposites()
        self._module_names = {id(module): path for module, path in modules}
        self._counts: Counter[str] = Counter()
        self._awaited: dict[int, tuple[Any, EncodedRecord, Callable[[], None]]] = {}

    def call(self, api: str, function: Callable, args: tuple, kwargs: dict, attributes: Mapping | None = None) -> Any:
        thread.unobserved = True
        try:
            if record_name := self._name_if_wanted(api):
                return self._call(record_name, api, function, args, kwargs, attributes)
            self.encoder.forget_statistics()
            thread.in_users_call = True
            return function(*args, **kwargs)
        finally:
            thread.unobserved = thread.in_users_call = False

    def _name_if_wanted(self, api: str) -> str | None:
        """The name of the next forward record of this API. Calls that are left out are numbered too."""
        number = self._next(api)
        return f"{api}.{number}.forward" if self._level != "L0" and self.keeper.wants(api, number) else None

    def _call(
        self, record_name: str, api: str, function: Callable, args: tuple, kwargs: dict, attributes: Mapping | None
    ) -> Any:
        name, row_name = api.rpartition(".")[2], catalogued(api)
        writes = name in _WRITING_OPERATORS or (name.endswith("_") and not name.endswith("__")) or row_name in WRITTEN
        record, inputs = self._begin(record_name, args, kwargs, "attributes", attributes)
        for entry in record.tensors:
            if "subclass" in entry and not self._is_in_subclass():
                gap = f"it takes a tensor that is {entry['subclass']}, for which no dense one stands in"
                record.body["composite"] = {"kind": CompositeKind.SUBCLASS.value, "program": {"gap": gap}}
        before = self._edges_before(inputs)
        result = self._run(record, function, args, kwargs)
        if writes or "out" in kwargs or kwargs.get("inplace"):
            self.encoder.forget_statistics()
        elif inputs:
            record.source = inputs[0], record.tensors[0].pending
        # What a call wrote is its result, even if it returns nothing.
        results = with_written(row_name, result, args, kwargs)
        outputs = self._end(record, args[0] if writes and args and results is None else results, new=True)
        if outputs or api.startswith("Jit.") or (name in _PREDICATES and isinstance(result, bool)):
            self._keep(record, f"{record.name.removesuffix('forward')}backward", inputs, before, outputs)
        else:
            self.keeper.discard(record)
        return result

    def call_composite(self, api: str, function: Callable, args: tuple, kwargs: dict, inside: Inside) -> Any:
        """The calls that it makes are recorded too, and come before it."""
        quietly, unobserved = partial(self.instrument.framework.quietly, gradients=True), self.instrument.unobserved
        if not (name := self._name_if_wanted(api)):
            try:
                with self._within("", inside):
                    return function(*args, **kwargs)
            finally:
                self.encoder.forget_statistics()
        with quietly():
            record, inputs = self._begin(name, args, kwargs)
            before = self._edges_before(inputs)
        record.inside, inside.is_recorded = inside, True
        composite: dict[str, Any] = {"kind": inside.kind.value, "program": {"gap": "it raised"}}
        record.body["composite"] = composite
        backward = f"{name.removesuffix('forward')}backward"

        def capture(tensor: Any) -> bool:
            captured = record.body["input_kwargs"].setdefault(CAPTURED, [])
            with quietly(), unobserved():
                captured.append(self.encoder.encode(tensor, record, f"kwargs.{CAPTURED}.{len(captured)}", inputs))
            if before is not None:
                before.append(None)
            return True

        outside = Outside(self.encoder.knows, capture, partial(self._within, backward, inside))
        with self._within(name, inside), inside.watching(inputs, outside):
            result = self._run(record, function, args, kwargs)
        with quietly():
            with unobserved():
                returned = leaves([result]) if leaves_of(self.instrument.framework.tensor_type, [result]) else []
                written = inside.written(inputs)
                results = (*returned, *(inputs[at] for at in written))
                with self._within(name, inside):
                    for value in results:
                        self.recheck(value)
                program = inside.program(results, lambda value: self.encoder.encode(value, EncodedRecord(""), "", []))
            if "gap" in program or inside.kind is CompositeKind.COMPILED:
                self.encoder.forget_statistics()
            outputs = self._end(record, results, new=False)
            composite.update(program=program, written=written)
            self._keep(record, backward, inputs, before, outputs)
        return result

    def recheck(self, value: Any) -> None:
        with self.instrument.unobserved():
            if self.encoder.has_changed(value):
                self._miss_a_write()

    def _miss_a_write(self) -> None:
        for _, inside in self._composites.open:
            inside.miss_a_write()

    def _is_in_subclass(self) -> bool:
        return any(inside.kind is CompositeKind.SUBCLASS for _, inside in self._composites.open)

    def _changed(self, change: Change) -> None:
        if self._composites.open:
            self._miss_a_write()
        elif (record := overwrite_record(self.instrument, change)) and (name := self._name_if_wanted(OVERWRITTEN)):
            record.name, record.parent, record.stack = name, self._parent(), call_stack()
            with self._lock:
                self.keeper.add_forward(record, None)

    @contextmanager
    def _within(self, name: str, inside: Inside) -> Iterator[None]:
        self._composites.open.append((name, inside))
        try:
            yield
        finally:
            self._composites.open.pop()

    def call_module(self, function: Callable, module: Any, args: tuple, kwargs: dict) -> Any:
        """Modules have a parent in construct.json at every level, and records of their own above L1."""
        path = self._module_names.get(id(module))
        if path is None:
            return function(module, *args, **kwargs)
        count = self._next(path)
        name = f"{path}.forward.{count}"
        if self._level == "L1":
            self.keeper.add_parent(name, self._parent())
            with self._inside(name, module):
                return function(module, *args, **kwargs)
        framework = self.instrument.framework
        with framework.quietly(gradients=True):
            parameters = dict(framework.named_parameters(module, recurse=False))
            record, inputs = self._begin(name, args, kwargs, "parameters", parameters)
            before = self._edges_before(inputs)
        with self._inside(name, module):
            result = self._run(record, function, (module, *args), kwargs)
        with framework.quietly(gradients=True):
            outputs = self._end(record, result, new=False)
            self._keep(record, f"{path}.backward.{count}", inputs, before, outputs, f"{path}.parameters_grad.{count}")
        return result

    def call_collective(self, api: str, function: Callable, args: tuple, kwargs: dict) -> Any:
        """Its output is its arguments once it has run: for an asynchronous one, once it has been waited for."""

        def finish() -> None:
            self.encoder.forget_statistics()
            self._end(record, (*args, *kwargs.values()), new=True)
            with self._lock:
                self.keeper.add_forward(record, None)

        buffer = RECEIVE_BUFFERS[api.rpartition(".")[2]]
        with self.instrument.framework.quietly(gradients=True):
            if not (record_name := self._name_if_wanted(api)):
                self.encoder.forget_statistics()
                return function(*args, **kwargs)
            sent = tuple(None if position == buffer else value for position, value in enumerate(args))
            record, _ = self._begin(record_name, sent, kwargs)
            result = self._run(record, function, args, kwargs)
            work = result[-1] if isinstance(result, list) and result else result
            if hasattr(work, "wait"):
                self._awaited[id(work)] = (work, record, finish)
            else:
                finish()
        return result

    def wrap_wait(self, wait: Callable) -> Callable:
        def recorded(work: Any, *args: Any, **kwargs: Any) -> Any:
            result = wait(work, *args, **kwargs)
            if awaited := self._awaited.pop(id(work), None):
                _, _, finish = awaited
                with self.instrument.framework.quietly(gradients=True):
                    finish()
            return result

        return recorded

    @contextmanager
    def backward_pass(self) -> Iterator[None]:
        try:
            with super().backward_pass():
                yield
        finally:
            self.encoder.forget_statistics()  # an optimizer's own kernels may follow
            if not self._passes:
                self._taps.finish_open()

    def note_unseen_writes(self) -> None:
        self.encoder.forget_statistics()

    def deactivate(self) -> None:
        super().deactivate()
        self._taps.active = False

    def close(self) -> None:
        try:
            self._taps.finish_open()
            with self.instrument.framework.quietly():
                for _, record, _ in self._awaited.values():  # its buffers may have been used again since
                    self.keeper.add_forward(record, None)
        finally:
            self.deactivate()
            self._taps.remove()

    def _next(self, name: str) -> int:
        with self._lock:
            self._counts[name] += 1
            return self._counts[name] - 1

    def _parent(self) -> str | None:
        return self._modules.open[-1][0] if self._modules.open else None

    def _run(self, record: EncodedRecord, function: Callable, args: tuple, kwargs: dict) -> Any:
        """The call that raised has a record without an output."""
        try:
            thread.in_users_call = thread.unobserved
            try:
                return function(*args, **kwargs)
            finally:
                thread.in_users_call = False
        except BaseException as error:
            # Activation checkpointing ends a recomputation with an exception.
            if type(error).__name__ == "_StopRecomputationError":
                self.keeper.discard(record)
            else:
                with self._lock, self.instrument.framework.quietly():
                    self.keeper.add_forward(record, None)
            raise

    def _begin(
        self, name: str, args: tuple, kwargs: dict, key: str = "", members: Mapping | None = None
    ) -> tuple[EncodedRecord, list[Any]]:
        record = EncodedRecord(name, self._parent(), call_stack())
        inputs: list[Any] = []
        encode, body = self.encoder.encode, record.body
        if (around := self._composites.open) and around[-1][0]:
            body["within"] = around[-1][0]
        with self.instrument.unobserved():
            body["input_args"] = [encode(value, record, f"input.{i}", inputs) for i, value in enumerate(args)]
            body["input_kwargs"] = {k: encode(value, record, f"kwargs.{k}", inputs) for k, value in kwargs.items()}
            if members:
                body[key] = {k: encode(value, record, f"{key}.{k}", inputs) for k, value in members.items()}
        return record, inputs

    def _end(self, record: EncodedRecord, result: Any, new: bool) -> list[Any]:
        outputs: list[Any] = []
        with self.instrument.unobserved():
            record.body["output"] = [
                self.encoder.encode(value, record, f"output.{i}", outputs, new)
                for i, value in enumerate(result if isinstance(result, tuple) else (result,))
            ]
        record.source = None
        return outputs

    def _edges_before(self, inputs: Sequence[Any]) -> list[Any] | None:
        return self.instrument.edges_before(inputs) if self.instrument.records_gradients() else None

    def _keep(
        self,
        record: EncodedRecord,
        backward: str,
        inputs: list,
        before: list | None,
        outputs: list,
        parameters: str = "",
    ) -> None:
        """Hands the forward record over, and listens for the call's gradients."""
        instrument, tap = self.instrument, None
        if before is not None and instrument.has_graph:
            wiring = find_wiring(instrument, *instrument.edges_after(inputs, before, outputs), bool(parameters))
            if wiring.nodes:
                tap = Tap(self.encoder, record, backward, parameters, len(inputs), len(outputs))
                self._taps.listen(tap, wiring)
        elif before is not None:
            tap = Tap(self.encoder, record, backward, parameters, len(inputs), len(outputs))
            self._taps.listen_to_outputs(tap, inputs, outputs)
        with self._lock:
            self.keeper.add_forward(record, tap)
