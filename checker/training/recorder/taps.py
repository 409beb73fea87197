"""Gathers the gradients of one call into its backward record."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from checker.training.frameworks.base import Handle, thread
from checker.training.recorder.encoding import EncodedRecord, TensorEntry, with_tensors
from checker.training.recorder.gradients import Flows, Wiring

if TYPE_CHECKING:
    from checker.training.recorder.tracer import StepTracer


class Tap:
    """Only its hooks hold it, and it holds no node or tensor of the graph, so it never keeps the graph alive."""

    def __init__(
        self, tracer: "StepTracer", forward: EncodedRecord, name: str, parameters_name: str, inputs: int, outputs: int
    ) -> None:
        self._tracer = tracer
        self._forward = forward
        self._record = EncodedRecord(name, forward.parent and ".backward.".join(forward.parent.rsplit(".forward.", 1)))
        self._parameters = EncodedRecord(parameters_name, forward.name)  # named only for a module
        self._first_parameter = inputs - len(forward.body.get("parameters", ()))
        self._incoming: list[TensorEntry | None] = [None] * outputs
        self._outgoing: list[TensorEntry | None] | None = None  # None: they cannot be known
        self._inputs = inputs
        self._sums: dict[int, Any] = {}
        self._flows_left: Counter[int] = Counter()
        self._hooks_left: set[int] = set()

    def listen(self, wiring: Wiring) -> list[Handle]:
        if wiring.closed:
            self._outgoing = [None] * self._inputs
        handles = []
        for number, (node, flows) in enumerate(wiring.nodes):
            flows.outgoing = flows.outgoing if wiring.closed else []
            self._flows_left.update(flow.leaf for flow in flows.outgoing)
            self._hooks_left.add(number)
            handles.append(node.register_hook(self._hook(number, flows)))
        return handles

    def listen_to_outputs(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> list[Handle]:
        """Without access to the graph, only the incoming gradients can be seen."""
        framework, handles = self._tracer.instrument.framework, []
        for leaf, output in enumerate(outputs):
            if framework.is_tensor(output) and not any(output is given for given in inputs):
                hook = partial(self._hook(leaf, Flows.of_output(leaf)), ())
                if handle := framework.on_gradient(output, lambda gradient, hook=hook: hook((gradient,))):  # type: ignore[misc]
                    self._hooks_left.add(leaf)
                    handles.append(handle)
        return handles

    def _hook(self, number: int, flows: Flows) -> Any:
        def hook(outgoing: Sequence[Any], incoming: Sequence[Any]) -> None:
            tracer = self._tracer
            if number not in self._hooks_left or not tracer.active:  # a second pass over the graph is not recorded
                return
            before, thread.unobserved = thread.unobserved, True
            try:
                with tracer.lock, tracer.instrument.unobserved():
                    self._hooks_left.remove(number)
                    tracer.open_taps[self] = None
                    self._receive(flows, outgoing, incoming)
                    if not self._hooks_left:
                        self.close()
            finally:
                thread.unobserved = before

        return hook

    def _receive(self, flows: Flows, outgoing: Sequence[Any], incoming: Sequence[Any]) -> None:
        for position, leaf, convert in flows.incoming:
            if position < len(incoming) and (gradient := incoming[position]) is not None:
                gradient = convert(gradient) if convert else gradient
                self._incoming[leaf] = entry = self._tracer.encoder.tensor(gradient, self._record, f"input.{leaf}")
                self._record.source = gradient, entry.pending
        for position, leaf, convert in flows.outgoing:
            if position < len(outgoing) and (gradient := outgoing[position]) is not None:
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
            record, slot = self._parameters, list(self._forward.body["parameters"])[leaf - self._first_parameter]
        assert self._outgoing is not None
        self._outgoing[leaf] = entry = self._tracer.encoder.tensor(self._sums.pop(leaf), record, slot)
        if record is self._parameters:
            record.body[slot] = [entry]

    def close(self) -> None:
        del self._tracer.open_taps[self]
        self._hooks_left.clear()
        for leaf in list(self._sums):
            self._encode_sum(leaf)
        forward, body, keeper = self._forward, self._record.body, self._tracer.keeper
        if not any(self._incoming):
            return
        incoming = iter(self._incoming)
        body["input"] = [with_tensors(output, incoming) for output in forward.body["output"]]
        if self._outgoing is not None:
            outgoing, args = iter(self._outgoing), forward.body["input_args"]
            if forward.name.startswith("Primitive."):
                args = [value for value in args if with_tensors(value, iter(int, 1)) is not None]
            body["output"] = [with_tensors(value, outgoing) for value in args]
            body["leaf_gradients"] = self._outgoing[: self._first_parameter]
        if self._parameters.body:
            keeper.add_backward(self._parameters, forward)
        keeper.add_backward(self._record, forward)
