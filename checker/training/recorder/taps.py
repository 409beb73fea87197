"""Gathers the gradients of each call into its backward record."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from bench_functions.trees import leaves_of, with_leaves
from checker.frameworks.base import Handle, thread
from checker.training.recorder.encoding import EncodedRecord, Encoder, TensorEntry
from checker.training.recorder.gradients import Flow, Flows, Wiring
from checker.training.recorder.instrument import Instrument
from checker.training.recorder.keepers import Keeper


class Tap:
    """Only its hooks hold it, and it holds no node or tensor of the graph, so it never keeps the graph alive."""

    def __init__(
        self, encoder: Encoder, forward: EncodedRecord, name: str, parameters_name: str, inputs: int, outputs: int
    ) -> None:
        self.forward = forward
        self.hooks_left: set[int] = set()
        self._encoder = encoder
        self._record = EncodedRecord(name, forward.parent and ".backward.".join(forward.parent.rsplit(".forward.", 1)))
        self._parameters = EncodedRecord(parameters_name, forward.name)  # named only for a module
        self._first_parameter = inputs - len(forward.body.get("parameters", ()))
        self._incoming: list[TensorEntry | None] = [None] * outputs
        self._outgoing: list[TensorEntry | None] = [None] * inputs
        self._knows_outgoing = False
        self._sums: dict[int, Any] = {}
        self._flows_left: Counter[int] = Counter()

    def expect(self, wiring: Wiring) -> None:
        self._knows_outgoing = wiring.closed
        for number, (_, flows) in enumerate(wiring.nodes):
            flows.outgoing = flows.outgoing if wiring.closed else []
            self._flows_left.update(flow.leaf for flow in flows.outgoing)
            self.hooks_left.add(number)

    def receive(self, flows: Flows, outgoing: Sequence[Any], incoming: Sequence[Any]) -> None:
        for position, leaf, convert in flows.incoming:
            if position < len(incoming) and (gradient := incoming[position]) is not None:
                gradient = convert(gradient) if convert else gradient
                self._incoming[leaf] = entry = self._encoder.tensor(gradient, self._record, f"input.{leaf}")
                self._record.source = gradient, entry.pending
        placeholders = self.forward.inside.placeholders if self.forward.inside else ()
        for position, leaf, convert in flows.outgoing:
            if position < len(outgoing) and (gradient := outgoing[position]) is not None and leaf not in placeholders:
                gradient = convert(gradient) if convert else gradient
                self._sums[leaf] = self._sums[leaf] + gradient if leaf in self._sums else gradient
            self._flows_left[leaf] -= 1
            if not self._flows_left[leaf] and leaf in self._sums:
                self._encode_sum(leaf)
        self._record.source = None

    def _encode_sum(self, leaf: int) -> None:
        if leaf < self._first_parameter:
            record, slot = self._record, f"output.{leaf}"
        else:
            record, slot = self._parameters, list(self.forward.body["parameters"])[leaf - self._first_parameter]
        self._outgoing[leaf] = entry = self._encoder.tensor(self._sums.pop(leaf), record, slot)
        if record is self._parameters:
            record.body[slot] = [entry]

    def finish(self) -> list[EncodedRecord]:
        """The backward records; none if no gradient arrived."""
        self.hooks_left.clear()
        for leaf in list(self._sums):
            self._encode_sum(leaf)
        if not any(self._incoming):
            return []
        body, incoming = self._record.body, iter(self._incoming)
        body["input"] = [with_leaves(TensorEntry, output, incoming) for output in self.forward.body["output"]]
        if self._knows_outgoing:
            outgoing, args = iter(self._outgoing), self.forward.body["input_args"]
            if self.forward.name.startswith("Primitive."):  # msprobe lists gradients for its tensors alone
                args = [value for value in args if leaves_of(TensorEntry, [value])]
            body["output"] = [with_leaves(TensorEntry, value, outgoing) for value in args]
            body["leaf_gradients"] = self._outgoing[: self._first_parameter]
        if self.forward.inside and self.forward.inside.backward_program:
            body["program"] = self.forward.inside.backward_program
        return [self._parameters, self._record] if self._parameters.body else [self._record]


class Taps:
    """The hooks of one step's taps. It hands their records to the keeper."""

    def __init__(self, instrument: Instrument, keeper: Keeper, lock: AbstractContextManager) -> None:
        self.active = True
        self._instrument, self._keeper, self._lock = instrument, keeper, lock
        self._open: dict[Tap, None] = {}  # some of their gradients have come
        self._handles: list[Handle] = []

    def listen(self, tap: Tap, wiring: Wiring) -> None:
        tap.expect(wiring)
        for number, (node, flows) in enumerate(wiring.nodes):
            if flows.incoming and self._instrument.may_overwrite_gradients(node):
                early = self._hook(tap, number, Flows(incoming=flows.incoming), is_last=False)
                self._handles.append(node.register_prehook(partial(early, ())))
                flows = Flows(outgoing=flows.outgoing)
            self._handles.append(node.register_hook(self._hook(tap, number, flows)))

    def listen_to_outputs(self, tap: Tap, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        """Without access to the graph, only the incoming gradients can be seen."""

        def on_gradient(hook: Callable, gradient: Any) -> None:
            hook((), (gradient,))

        framework = self._instrument.framework
        for leaf, output in enumerate(outputs):
            if framework.is_tensor(output) and not any(output is given for given in inputs):
                hook = self._hook(tap, leaf, Flows([Flow(0, leaf, None)]))
                if handle := framework.on_gradient(output, partial(on_gradient, hook)):
                    tap.hooks_left.add(leaf)
                    self._handles.append(handle)

    def finish_open(self) -> None:
        """Gradients that have not come will not come."""
        if self.active:
            with self._lock, self._instrument.framework.quietly(), self._instrument.unobserved():
                for tap in list(self._open):
                    self._finish(tap)

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _hook(self, tap: Tap, number: int, flows: Flows, is_last: bool = True) -> Callable:
        def hook(outgoing: Sequence[Any], incoming: Sequence[Any]) -> None:
            if number not in tap.hooks_left or not self.active:  # a second pass over the graph is not recorded
                return
            before, thread.unobserved = thread.unobserved, True
            try:
                with self._lock, self._instrument.unobserved():
                    if is_last:
                        tap.hooks_left.remove(number)
                    self._open[tap] = None
                    tap.receive(flows, outgoing, incoming)
                    if not tap.hooks_left:
                        self._finish(tap)
            finally:
                thread.unobserved = before

        return hook

    def _finish(self, tap: Tap) -> None:
        del self._open[tap]
        for record in tap.finish():
            self._keeper.add_backward(record, tap.forward)
