"""What is seen inside one composite call of PyTorch: an autograd Function, a subclass's call, a named function."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from bench_functions.trees import leaves_of
from checker.dump.model import CompositeKind
from checker.frameworks.pytorch import bit_sum, has_values
from checker.training.recorder.instrument import Inside, Outside
from checker.training.recorder.pytorch_tensors import is_dense
from checker.training.recorder.transcripts import Transcript, listening, only


class Transcribed(Inside):
    def __init__(self, kind: CompositeKind) -> None:
        self.kind = kind
        self.transcript = Transcript(follows_autograd=kind in (CompositeKind.NAMED, CompositeKind.COMPILED))
        self._states: list[Any] = []

    def watching(self, inputs: Sequence[Any], outside: Outside) -> AbstractContextManager:
        transcript = self.transcript
        transcript.capture = outside.capture
        transcript.was_there = lambda tensor: isinstance(tensor, torch.nn.Parameter) or outside.knows(tensor)
        with torch._C.DisableTorchFunction():
            given = list(inputs)  # a capture adds to them
            self._states = list(map(self._state, given))
            transcript.begin(given)
            for each in (transcript, *listening.transcripts):
                for value in given:
                    each.capture_parts(value)
        return only(*listening.transcripts, transcript)

    def written(self, inputs: Sequence[Any]) -> list[int]:
        pairs = enumerate(zip(inputs, self._states, strict=False))
        return [at for at, (tensor, state) in pairs if state != self._state(tensor)]

    def miss_a_write(self) -> None:
        self.transcript.miss()

    def program(self, outputs: Sequence[Any], encode: Callable[[Any], Any]) -> dict[str, Any]:
        self.transcript.end(outputs)
        self.transcript.capture = self.transcript.was_there = lambda _: False  # they hold the call's inputs
        return self.transcript.written_out(encode)

    def _state(self, tensor: Any) -> Any:
        """A Function returns what it writes. A named kernel may write without a trace."""
        if self.kind is not CompositeKind.NAMED or not is_dense(tensor) or not has_values(tensor):
            return None
        return bit_sum(tensor), tensor.is_inference() or tensor._version


class InsideFunction(Transcribed):
    """It lives as long as the Function's node, and sees its first backward pass too."""

    def __init__(self, args: tuple) -> None:
        super().__init__(CompositeKind.FUNCTION)
        self._outside: Callable[[], AbstractContextManager] = nullcontext
        self._encode: Callable[[Any], Any] = repr
        # By the argument's position: the place among the tensors of each that is one, and Megatron's weights.
        self._places: dict[int, int] = {}
        self._weights = {at: x for at, x in enumerate(args) if isinstance(x, torch.nn.Parameter)}
        self._args: tuple = args

    def watching(self, inputs: Sequence[Any], outside: Outside) -> AbstractContextManager:
        args, self._args, self._outside = self._args, (), outside.in_backward
        places = iter(range(len(inputs)))
        for position, value in enumerate(args):
            if isinstance(value, torch.Tensor):
                self._places[position] = next((at for at in places if inputs[at] is value), -1)
        return super().watching(inputs, outside)

    def program(self, outputs: Sequence[Any], encode: Callable[[Any], Any]) -> dict[str, Any]:
        self._encode, self._outputs = encode, len(outputs)
        return super().program(outputs, encode)

    def run_backward(self, run: Callable[[], Any], incoming: Sequence[Any], recheck: Callable[[Any], None]) -> Any:
        forward = self.transcript
        self.transcript = transcript = forward.continued()
        with torch._C.DisableTorchFunction():
            transcript.begin(incoming)
        with self._outside(), only(transcript):
            result = run()
            for gradient in leaves_of(torch.Tensor, [result]):
                recheck(gradient)
        gradients: list[Any] = [None] * len(forward.inputs)
        for position, gradient in enumerate(result if isinstance(result, tuple) else (result,)):
            if (at := self._places.get(position, -1)) >= 0:
                # Megatron adds a weight's gradient to `main_grad` itself, and returns a placeholder.
                if getattr(self._weights.get(position), "grad_added_to_main_grad", False):
                    self.placeholders |= {at}
                else:
                    gradients[at] = gradient
        if len(incoming) != self._outputs:
            transcript.miss("its outputs are nested")
        with torch._C.DisableTorchFunction():
            transcript.end(gradients)
        self.backward_program = transcript.written_out(self._encode)
        return result
