"""One live call on the bench: its results come back in the form that the caller expects of the device."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from bench_functions.api import Api, Arguments, Kind, Recorded, Unsupported
from bench_functions.trees import leaves_of, map_leaves
from checker.devices.base import Gradients, writes_arguments
from checker.inputs.files import torch_dtype
from checker.scoring.blocks import identical
from checker.training.substitution.bridge import Bridge, on_bench, unseen
from checker.training.substitution.reference import Computed, compute

_MOST_FORMS = 4096  # a job with ever new shapes must not fill the memory
_LEAVES_ON_DEVICE = ("requires_grad", "pin_memory")


@dataclass
class LiveCall:
    name: str  # in the catalogue
    row: Api
    function: Callable[..., Any]
    args: tuple
    kwargs: dict
    attributes: Mapping[str, Any]


@dataclass
class _Form:
    """Of a call's results."""

    dtypes: list[torch.dtype | None]  # flat
    # The rest is known only where the device was asked.
    recorded: Sequence[Recorded] = ()
    structure: TreeSpec | None = None
    device: Any = None


@dataclass
class _Copies:
    """A call's distinct tensors, and their copies on the host."""

    tensors: list[Any]
    hosts: list[torch.Tensor]
    arguments: Arguments
    places: dict[int, int] = field(init=False)  # by a copy's id

    def __post_init__(self) -> None:
        self.places = {id(host): at for at, host in enumerate(self.hosts)}


class Replacer:
    def __init__(self, bridge: Bridge) -> None:
        self._bridge, self._framework = bridge, bridge.framework
        self._forms: dict[Hashable, _Form] = {}

    def prepare(self, call: LiveCall) -> Callable[[], Any]:
        """Computes the call, and gives the function that delivers it. Until that runs, nothing has been changed."""
        if call.row.reads_layout and call.row.kind is Kind.EXACT:
            raise Unsupported("its result depends on how its input lies in memory")
        if any(call.kwargs.get(keyword) for keyword in _LEAVES_ON_DEVICE) or call.row.kind is Kind.SHAPE_ONLY:
            raise Unsupported("it only allocates")
        bridge = self._bridge
        with unseen():
            gradients = bridge.records_gradients()
            tensors = list({id(x): x for x in self._tensors_in(call)}.values())
            if not all(map(bridge.has_values, tensors)):
                raise Unsupported("a tensor is sharded, quantised, sparse or without values")
            is_mixed = bridge.mixes_precision(tensors)
        with on_bench(gradients):
            copies = self._copied(call, tensors, gradients)
            if call.row.randomness and call.row.randomness.applies(copies.arguments):
                raise Unsupported("it is random")
        form = self._form(call, copies, is_mixed)
        with on_bench(gradients):
            computed = compute(self._framework.name, call.name, call.row, copies.arguments, form.recorded, raised=True)
            values = self._rounded(computed, copies, form, call.row)
        return partial(self._deliver, call, copies, computed, values, form)

    def _tensors_in(self, call: LiveCall) -> list[Any]:
        return leaves_of(self._framework.tensor_type, (call.args, call.kwargs, dict(call.attributes)))

    def _copied(self, call: LiveCall, tensors: list[Any], gradients: bool) -> _Copies:
        hosts = {id(tensor): self._bridge.to_host(tensor, gradients) for tensor in tensors}

        def convert(value: Any) -> Any:
            if isinstance(value, slice):
                return slice(*(convert(bound) for bound in (value.start, value.stop, value.step)))
            if self._framework.is_tensor(value):
                return hosts[id(value)] if id(value) in hosts else self._bridge.to_host(value, False)
            return self._bridge.plain_to_bench(value)

        args = [value for value in call.args if not isinstance(value, torch.device)]
        kwargs = {name: value for name, value in {**call.attributes, **call.kwargs}.items() if name != "device"}
        args, kwargs = map_leaves(convert, (args, kwargs))
        if not call.name.endswith("item__"):  # references are written for dumps, whose lists are tuples
            args, kwargs = list(_with_tuples(args)), {name: _with_tuples(value) for name, value in kwargs.items()}
        return _Copies(tensors, list(hosts.values()), Arguments(args, kwargs))

    def _form(self, call: LiveCall, copies: _Copies, is_mixed: bool) -> _Form:
        """The device's kernel may be one that crashes, so it runs only where the reference cannot tell."""
        moves = call.name.startswith("Tensor.") and call.row.casts
        chooses_device = self._framework.name == "pytorch" and (moves or "device" in call.kwargs or not copies.tensors)
        attempts = [self._form_of_reference, self._form_on_device]
        if is_mixed or chooses_device or call.row.statistics or call.row.any_integer_width:
            attempts.reverse()
        key = call.name, repr(map_leaves(self._outline, (call.args, call.kwargs, dict(call.attributes))))
        if key in self._forms and not is_mixed:  # the lists of mixed precision may differ from one module to the next
            return self._forms[key]
        try:
            form = attempts[0](call, copies)
        except Exception:
            form = attempts[1](call, copies)
        if form.structure is None and self._bridge.leaves_open(copies.hosts, form.dtypes):
            with suppress(Exception):
                form = self._form_on_device(call, copies)
        if len(self._forms) >= _MOST_FORMS:
            self._forms.clear()
        if not is_mixed:
            self._forms[key] = form
        return form

    def _outline(self, value: Any) -> Any:
        if self._framework.is_tensor(value):
            return str(value.dtype), tuple(value.shape), self._bridge.device_of([value])
        return float if isinstance(value, float) else value

    def _form_of_reference(self, call: LiveCall, copies: _Copies) -> _Form:
        with on_bench(gradients=False):
            computed = compute(self._framework.name, call.name, call.row, copies.arguments, (), raised=False)
        return _Form([result.dtype if torch.is_tensor(result) else None for result in computed.results])

    def _form_on_device(self, call: LiveCall, copies: _Copies) -> _Form:
        framework, bridge = self._framework, self._bridge
        with unseen(), framework.no_grad():
            spares = {}
            if writes_arguments(call.row, copies.arguments):
                pairs = zip(copies.tensors, copies.hosts, strict=True)
                spares = {id(x): bridge.to_device(host.detach().clone(), bridge.device_of([x])) for x, host in pairs}
            results, structure = tree_flatten(self._run_on_device(call, spares))
            tensors = [result for result in results if framework.is_tensor(result)]
            dtypes = [torch_dtype(framework.dtype_name(y)) if framework.is_tensor(y) else None for y in results]
            recorded = [Recorded(tuple(y.shape), torch_dtype(framework.dtype_name(y))) for y in tensors]
            return _Form(dtypes, recorded, structure, bridge.device_of(tensors))

    def _run_on_device(self, call: LiveCall, stand_ins: Mapping[int, Any]) -> Any:
        args, kwargs = call.args, call.kwargs
        if stand_ins:
            args, kwargs = map_leaves(lambda leaf: stand_ins.get(id(leaf), leaf), (args, kwargs))
        return call.function(*args, **kwargs)

    def _rounded(self, computed: Computed, copies: _Copies, form: _Form, row: Api) -> list[torch.Tensor]:
        """The new tensors among the results, then the new values of the arguments that were written to."""
        if len(form.dtypes) != len(computed.results):
            if not row.data_shaped:
                raise Unsupported("the reference has other outputs than the device")
            form.dtypes = form.dtypes[:1] * len(computed.results)
        shapes = iter(form.recorded)
        values = []
        for at, (result, dtype) in enumerate(zip(computed.results, form.dtypes, strict=True)):
            asked = None if dtype is None else next(shapes, None)
            if torch.is_tensor(result) and id(result) not in copies.places:
                is_reshaped = asked and at in row.statistics and torch.Size(asked.shape).numel() == result.numel()
                values.append((result.reshape(asked.shape) if asked and is_reshaped else result).to(dtype))
        values += [new.to(old.dtype) for old, new in computed.written]
        return values

    def _deliver(
        self, call: LiveCall, copies: _Copies, computed: Computed, values: list[torch.Tensor], form: _Form
    ) -> Any:
        bridge = self._bridge
        with unseen():
            if computed.is_view:
                with suppress(Exception):
                    return self._as_view(call, copies, values)
            if any(value.requires_grad for value in values):
                values = bridge.joined(copies.tensors, copies.hosts, values, partial(self._pull, copies.hosts, values))
            fresh, device = iter(values), form.device or bridge.device_of(copies.tensors)
            results = []
            for result in computed.results:
                if id(result) in copies.places:
                    results.append(copies.tensors[copies.places[id(result)]])
                elif torch.is_tensor(result):
                    results.append(bridge.to_device(next(fresh), device))
                else:
                    results.append(bridge.plain_from_bench(result))
            for (old, _), new in zip(computed.written, fresh, strict=True):
                target = copies.tensors[copies.places[id(old)]]
                bridge.write(target, bridge.to_device(new, bridge.device_of([target])))
            return tree_unflatten(results, form.structure or computed.structure)

    def _pull(self, hosts: list[torch.Tensor], values: list[torch.Tensor], incoming: Gradients) -> Gradients:
        keeps, twice = self._bridge.keeps_graph(), self._bridge.differentiates_twice()
        with on_bench(gradients=twice):
            pairs = [
                (y, g.to(y.dtype)) for y, g in zip(values, incoming, strict=True) if g is not None and y.requires_grad
            ]
            wanted = [host for host in hosts if host.requires_grad]
            if not pairs:
                return [None] * len(hosts)
            outputs, seeds = zip(*pairs, strict=True)
            found = iter(torch.autograd.grad(outputs, wanted, seeds, keeps or twice, twice, allow_unused=True))
            return [next(found) if host.requires_grad else None for host in hosts]

    def _as_view(self, call: LiveCall, copies: _Copies, values: list[torch.Tensor]) -> Any:
        """A write through a view must reach its base, so the device's own view is kept where it has the right values.

        The gradient that flows back through it is still the bench's.
        """
        bridge, framework = self._bridge, self._framework
        pairs = zip(copies.tensors, copies.hosts, strict=True)
        aliases = {id(tensor): bridge.alias(tensor) for tensor, host in pairs if host.requires_grad}
        result = self._run_on_device(call, aliases)
        views = leaves_of(framework.tensor_type, result)
        with on_bench(gradients=False):
            if not identical([bridge.to_host(view, False) for view in views], [value.detach() for value in values]):
                raise Unsupported("the device's view is wrong")
        incoming: Gradients = [None] * len(views)
        waiting: dict[int, torch.Tensor | None] = {}

        def arrives(at: int, gradient: Any) -> None:
            with on_bench(gradients=bridge.differentiates_twice()):
                incoming[at] = None if gradient is None else bridge.to_host(gradient, bridge.differentiates_twice())

        def leaves(at: int, gradient: Any) -> Any:
            if at not in waiting:
                waiting.update(enumerate(self._pull(copies.hosts, values, incoming)))
                incoming[:] = [None] * len(views)
            if (ours := waiting.pop(at)) is None or gradient is None:
                return gradient
            with unseen():
                dtype = torch_dtype(framework.dtype_name(gradient))
                return bridge.to_device(ours.to(dtype), bridge.device_of([gradient]))

        for at, (view, value) in enumerate(zip(views, values, strict=True)):
            if value.requires_grad:
                view.register_hook(partial(arrives, at))
        for at, tensor in enumerate(copies.tensors):
            if id(tensor) in aliases:
                aliases[id(tensor)].register_hook(partial(leaves, at))
        return result


def _with_tuples(value: Any) -> Any:
    return tuple(map(_with_tuples, value)) if isinstance(value, (list, tuple)) else value
