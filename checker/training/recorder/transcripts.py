"""Writes down the API calls inside a composite call as a program, which the bench can run and differentiate."""

import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from bench_functions.traits import Trait, has_trait, operation
from bench_functions.trees import leaves_of, map_leaves
from checker.dump.composites import MAX_STEPS
from checker.dump.model import Ref, Step
from checker.training.recorder.pytorch_tensors import inner_tensors, is_dense

_UNSEEN_KERNEL = "it runs a kernel that the recorder does not see, such as an extension's or Triton's"
_UNKNOWN_TENSOR = "it uses a tensor that none of its recorded calls made, such as an extension's or Triton's result"
_COMMUNICATES = "it communicates with other ranks"
_ROUNDS = "its forward rounds, as that of a straight-through estimator does"
_READING = frozenset(("item", "tolist", "__float__"))
_ALIASING = frozenset(("detach", "data"))
_FROM_DATA = frozenset(("tensor", "as_tensor", "asarray", "new_tensor"))
_TORCHS_OWN = ("Torch.", "Tensor.", "Aten.")
_LONGEST_CONSTANT = 256  # elements of a tensor that is made from Python's numbers


class _Listening(threading.local):
    transcripts: tuple["Transcript", ...] = ()


listening = _Listening()


@contextmanager
def only(*transcripts: "Transcript") -> Iterator[None]:
    before, listening.transcripts = listening.transcripts, transcripts
    try:
        yield
    finally:
        listening.transcripts = before


def transcribe(api: str | None, name: str, args: tuple, kwargs: dict, run: Callable[[], Any]) -> Any:
    """Runs one call, and tells each transcript that listens. `api` is None for a call that gets no record."""
    transcripts = listening.transcripts
    with torch._C.DisableTorchFunction():
        arguments = [transcript.refer((args, kwargs)) if api else None for transcript in transcripts]
    with only():
        result = run()
    with torch._C.DisableTorchFunction():
        for transcript, referred in zip(transcripts, arguments, strict=True):
            if transcript.gap:
                continue
            if api:
                transcript.add_call(api, referred, args, kwargs, result)
            else:
                transcript.add_silent_call(name, args, result)
    return result


class Transcript:
    """It holds no tensor, so the step frees its memory as early as ever."""

    def __init__(self, follows_autograd: bool) -> None:
        """Unless it `follows_autograd`, the program is the plain mathematics: `detach` and `no_grad` mean nothing."""
        self.follows_autograd = follows_autograd
        # Both are given a tensor that no call made: whether it is surely no unseen kernel's result, and whether it
        # has become an input of the record.
        self.was_there: Callable[[torch.Tensor], bool] = lambda _: False
        self.capture: Callable[[torch.Tensor], bool] = lambda _: False
        self.inputs: list[int | None] = []
        self.steps: list[Step] = []
        self.results: list[int | None] = []
        self.narrowest = torch.float64
        self.has_kinks = self.rounds = False
        self.gap = self.departure = ""
        self.count = 0
        self._by_memory: dict[Hashable, int] = {}
        self._by_id: dict[int, tuple[Hashable, int]] = {}
        self._fed: set[StorageWeakRef] = set()  # the memory whose values depend on the inputs

    def continued(self) -> "Transcript":
        """For the backward pass, which reads tensors of the forward one."""
        following = Transcript(self.follows_autograd)
        following.count, following._by_memory, following._fed = self.count, self._by_memory, self._fed
        following.gap = self.gap
        return following

    def miss(self, reason: str = _UNSEEN_KERNEL) -> None:
        self.gap = self.gap or reason

    def depart(self, reason: str) -> None:
        self.departure = self.departure or reason

    def begin(self, inputs: Sequence[Any]) -> None:
        differentiated = [id(tensor) for tensor in inputs if getattr(tensor, "requires_grad", False)]
        if len(set(differentiated)) < len(differentiated):
            self.depart("it is given one tensor twice")
        self.inputs = [self._bind(tensor, fed=True) if is_dense(tensor) else None for tensor in inputs]

    def end(self, results: Sequence[Any]) -> None:
        tensors = [result for result in results if isinstance(result, torch.Tensor)]
        if not all(map(is_dense, tensors)):
            self.miss("it returns a tensor subclass")
        self.results = [self._number(result) if isinstance(result, torch.Tensor) else None for result in results]
        # An unseen kernel has filled what only `empty` or `zeros` has touched.
        filled = [tensor for tensor in tensors if not self.gap and tensor.is_floating_point() and tensor.numel()]
        if not self.follows_autograd and not all(_storage(tensor) in self._fed for tensor in filled):
            self.miss()

    def capture_parts(self, wrapper: Any) -> None:
        for part in inner_tensors(wrapper):
            if self._known(part) is None and self.capture(part):
                self.inputs.append(self._bind(part, fed=True))

    def refer(self, value: Any) -> Any:
        def convert(leaf: Any) -> Any:
            return Ref(self._number(leaf) or 0) if isinstance(leaf, torch.Tensor) else leaf

        return None if self.gap else map_leaves(convert, value)

    def add_call(self, api: str, referred: Any, args: tuple, kwargs: dict, result: Any) -> None:
        given, made = leaves_of(torch.Tensor, (args, kwargs)), leaves_of(torch.Tensor, [result])
        if not all(map(is_dense, made)):
            self.miss(f"its call of {api} returns a tensor that is not plain memory")
            return
        if not made and api.startswith(_TORCHS_OWN) and not _may_write(api):  # such as `bool(x)`, or a grad mode
            return
        is_cast = api.startswith("Tensor.") and operation(api) == "to" and bool(made)
        if is_cast:
            if made[0] is given[0]:
                return
            api, referred = "Tensor.to", ((referred[0][0], made[0].dtype), {"copy": True})
        takes_shape = has_trait(api, Trait.OVERWRITES) or ".new_" in api
        sources = [x for x in given[takes_shape:] if x is not kwargs.get("out") and _storage(x) in self._fed]
        if any(source.is_floating_point() for source in sources):
            self._note_steps(api, made, is_cast)
        if sources and not made:  # it wrote to its first argument
            self._fed.update(map(_storage, leaves_of(torch.Tensor, args[:1])))
        self._add(api, referred[0], referred[1], made, fed=bool(sources))

    def add_silent_call(self, name: str, args: tuple, result: Any) -> None:
        """Such a call computes nothing, and is written as the API call that does the same."""
        source = args[0] if args and isinstance(args[0], torch.Tensor) and name != "new_tensor" else None
        if name in _READING and source is not None and is_dense(source):
            if source.is_floating_point() and _storage(source) in self._fed:
                self.depart("it reads values into Python, where no derivative follows them")
        elif not is_dense(result):
            return
        elif "empty" in name:  # a NaN shows if a step reads it
            fill = torch.nan if result.is_floating_point() else 0
            self._add("Torch.full", (tuple(result.shape), fill), {"dtype": result.dtype}, [result], fed=False)
        elif source is None:
            if name in _FROM_DATA and result.numel() <= _LONGEST_CONSTANT and type(result) is torch.Tensor:
                self._add("Torch.tensor", (result.tolist(),), {"dtype": result.dtype}, [result], fed=False)
        elif name in ("T", "mT"):
            axes = list(range(source.ndim))
            order = axes[::-1] if name == "T" else axes[:-2] + axes[:-3:-1]
            self._add("Tensor.permute", (self.refer(source), order), {}, [result], fed=False)
        elif name in _ALIASING and self.follows_autograd:
            self._add("Tensor.detach", (self.refer(source),), {}, [result], fed=False)

    def add_collective(self, buffers: Sequence[torch.Tensor], is_finished: bool) -> None:
        """What it received becomes an input, since the other ranks are not there for the bench."""
        self.depart(_COMMUNICATES)
        if not is_finished:
            self.miss("it receives from other ranks while it runs")
        for buffer in buffers:
            target = self.refer(buffer)
            if not self.gap and self.capture(buffer):
                self.count += 1
                self.inputs.append(self.count)
                self._add("Tensor.copy_", (target, Ref(self.count)), {}, [buffer], fed=True)
            else:
                self.miss("it receives from other ranks")

    def add_program(self, inner: "Transcript", given: Sequence[Any], results: Sequence[Any]) -> None:
        """The steps of a compiled graph that ran in it."""
        arguments = self.refer(list(given))
        if inner.gap or self.gap:
            self.miss(inner.gap)
            return
        offset, self.count = self.count, self.count + inner.count
        bound = dict(zip(inner.inputs, arguments, strict=True))

        def moved(leaf: Any) -> Any:
            return bound.get(leaf.number, Ref(offset + leaf.number)) if isinstance(leaf, Ref) else leaf

        for step in inner.steps:
            args, kwargs = map_leaves(moved, (step.args, step.kwargs))
            numbers = tuple(offset + number for number in step.results)
            step = replace(step, args=args, kwargs=kwargs, results=numbers)
            if not self.follows_autograd:
                step = replace(step, api="Aten.alias" if step.api == "Tensor.detach" else step.api, no_grad=False)
            self.steps.append(step)
        for result, number in zip(results, inner.results, strict=False):
            if number is not None and is_dense(result):
                self._bind(result, fed=True, number=moved(Ref(number)).number)
        self.has_kinks |= inner.has_kinks
        self._note_rounding(inner.rounds)
        self._note_dtype(inner.narrowest)
        self.depart(inner.departure)

    def written_out(self, encode: Callable[[Any], Any]) -> dict[str, Any]:
        """As `checker.dump.composites` reads it. `encode` takes any value that holds no tensor."""

        def argument(value: Any) -> Any:
            if isinstance(value, Ref):
                return {"ref": value.number}
            if isinstance(value, (tuple, list)):
                items = [argument(item) for item in value]
                return {"list": items} if isinstance(value, list) else items
            return encode(value)

        def step_entry(step: Step) -> dict[str, Any]:
            kwargs = {name: argument(value) for name, value in step.kwargs.items()}
            members = {"api": step.api, "args": argument(step.args), "kwargs": kwargs, "results": list(step.results)}
            return _set(**members, autocast=step.autocast, no_grad=step.no_grad)

        if self.gap:
            return _set(gap=self.gap, departure=self.departure)
        return _set(
            inputs=self.inputs,
            steps=list(map(step_entry, self.steps)),
            results=self.results,
            narrowest=_name(self.narrowest),
            has_kinks=self.has_kinks,
            departure=self.departure,
        )

    def _add(self, api: str, args: tuple, kwargs: dict, made: Sequence[torch.Tensor], fed: bool) -> None:
        if len(self.steps) >= MAX_STEPS:
            self.miss(f"it makes more than {MAX_STEPS:,} calls")
        device = made[0].device.type if made else "cpu"
        casts = torch._C._is_any_autocast_enabled() and device != "meta" and torch.is_autocast_enabled(device)
        autocast = _name(torch.get_autocast_dtype(device)) if casts else None
        no_grad = self.follows_autograd and not torch.is_grad_enabled()
        self.steps.append(Step(api, args, kwargs, tuple(self._bind(x, fed) for x in made), autocast, no_grad))

    def _note_steps(self, api: str, made: Sequence[torch.Tensor], is_cast: bool) -> None:
        """Of a call on floating-point values that depend on the inputs."""
        is_discrete = any(not (x.is_floating_point() or x.is_complex()) or x.itemsize == 1 for x in made)
        rounds = has_trait(api, Trait.STEPS) or (is_cast and is_discrete)
        self.has_kinks |= rounds or is_discrete or has_trait(api, Trait.STEPS_BACKWARD)
        self._note_rounding(rounds)

    def _note_rounding(self, rounds: bool) -> None:
        self.rounds |= rounds
        if rounds and not self.follows_autograd:
            self.depart(_ROUNDS)

    def _note_dtype(self, dtype: torch.dtype) -> None:
        real = dtype.to_real() if dtype.is_complex else dtype
        if real.is_floating_point and real.itemsize > 1 and torch.finfo(real).eps > torch.finfo(self.narrowest).eps:
            self.narrowest = real

    def _bind(self, tensor: torch.Tensor, fed: bool, number: int | None = None) -> int:
        if number is None:
            number = self.count = self.count + 1
        memory = _memory(tensor)
        self._by_memory[memory], self._by_id[id(tensor)] = number, (memory, number)
        if fed:
            self._fed.add(memory[0])
        if tensor.dtype is not self.narrowest:
            self._note_dtype(tensor.dtype)
        return number

    def _known(self, tensor: torch.Tensor) -> int | None:
        """Another object for the same memory, as `detach` or `saved_tensors` gives, is the same tensor."""
        memory = _memory(tensor)
        of_object = self._by_id.get(id(tensor))
        return of_object[1] if of_object and of_object[0] == memory else self._by_memory.get(memory)

    def _number(self, tensor: torch.Tensor) -> int | None:
        if not is_dense(tensor):
            self.miss("it works on a tensor that is not plain memory")
        elif not self.gap and (number := self._known(tensor)) is not None:
            return number
        elif not self.gap and self.was_there(tensor) and self.capture(tensor):
            self.inputs.append(self._bind(tensor, fed=True))
            return self.count
        self.miss(_UNKNOWN_TENSOR)
        return None


def _may_write(api: str) -> bool:
    return api.endswith("__setitem__") or (api.endswith("_") and not api.endswith("__"))


def _storage(tensor: torch.Tensor) -> StorageWeakRef:
    """While it is held, no other storage gets its address."""
    return StorageWeakRef(tensor.untyped_storage())


def _memory(tensor: torch.Tensor) -> tuple[Any, ...]:
    return _storage(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _set(**members: Any) -> dict[str, Any]:
    return {name: value for name, value in members.items() if value}
