"""Records each graph of `torch.compile` as one call, with the eager code that the graph was made from.

The compiler keeps a graph for the function modes that were on when it was made. So a recording never meets one from
before it began, and wrapping what the compiler makes while it lasts is enough.
"""

import copy
import pkgutil
import re
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial, wraps
from operator import attrgetter
from typing import Any

import torch
from torch import overrides
from torch.utils._python_dispatch import TorchDispatchMode

from bench_functions.traits import Trait, has_trait
from bench_functions.trees import leaves, leaves_of, map_leaves
from checker.devices.messages import gist
from checker.dump.model import CompositeKind
from checker.frameworks.base import thread
from checker.training.patches import Patches
from checker.training.recorder.instrument import NOT_COMPUTING, Inside, Outside
from checker.training.recorder.listener import Listener
from checker.training.recorder.pytorch_names import name_of, never_compiled, opened, silent_name
from checker.training.recorder.pytorch_tensors import is_dense
from checker.training.recorder.transcripts import Transcript, listening, only, transcribe

_MOST_SHAPES = 64  # whose programs a graph with dynamic shapes keeps
# Each lists some of torch's functions when it is first called, and keeps the list.
_COMPILERS_TABLES = (
    "torch._dynamo.variables.builtin:populate_builtin_to_tensor_fn_map",
    "torch._dynamo.variables.torch:get_overridable_functions",
    "torch._dynamo.variables.torch:TorchInGraphFunctionVariable._get_handlers",
)
_NEEDS_TENSORS = "a graph of torch.compile is judged only on recorded tensors; use check=True or the task tensor"
_SCRIPTED = "TorchScript is not opened; PYTORCH_JIT=0 runs it as Python, whose calls are judged"
_CONTAINERS = ("tag_activation_checkpoint", "wrap_activation_checkpoint", "wrap")


class _Current:
    tracer: Listener | None = None  # a graph outlives the step in which it was compiled


def record_compiled_graphs(tracer: Listener, patches: Patches) -> None:
    """Importing the compiler takes a second, so that is left to the step."""
    patches.set(_Current, "tracer", tracer)
    for scripted in (torch._C.ScriptFunction, torch._C.ScriptMethod):
        patches.set(scripted, "__call__", _recording_scripts(tracer, scripted.__call__))
    if "torch._dynamo" in sys.modules:
        _patch_compiler(patches)
        return
    compile_model = torch.compile

    @wraps(compile_model)
    def compile_recorded(*args: Any, **kwargs: Any) -> Any:
        if _Current.tracer is tracer:
            _patch_compiler(patches)
        return compile_model(*args, **kwargs)

    patches.set(torch, "compile", compile_recorded)


def _recording_scripts(tracer: Listener, run: Callable) -> Callable:
    @never_compiled
    def call(script: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not tracer.observes():
            return run(script, *args, **kwargs)
        api, inside = f"Compiled.{script.name}", _InsideGraph(None, _SCRIPTED)
        for transcript in listening.transcripts:
            transcript.miss(_SCRIPTED)
        return tracer.call_composite(api, partial(run, script), args, kwargs, inside)

    return call


def _patch_compiler(patches: Patches) -> None:
    from torch._dynamo.output_graph import OutputGraph

    compile_graph, begin_graph = OutputGraph.call_user_compiler, OutputGraph.__init__
    if compile_graph.__module__ == __name__:
        return

    def call_user_compiler(output: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        if output.export or getattr(output, "package", None):  # these are saved, not run
            return compile_graph(output, module, *args, **kwargs)
        eager = copy.deepcopy(module.graph)  # a backend may rewrite the graph
        return _Graph(_name(output.root_tx), module, eager, compile_graph(output, module, *args, **kwargs)).run

    def begin(*args: Any, **kwargs: Any) -> None:
        _fill_tables(patches)
        begin_graph(*args, **kwargs)

    patches.set(OutputGraph, "call_user_compiler", call_user_compiler)
    patches.set(OutputGraph, "__init__", begin)


def _fill_tables(patches: Patches) -> None:
    """With our stand-ins in them, the compiler would break its graphs there, also after the recording."""
    patches.restore()
    try:
        for path in _COMPILERS_TABLES:
            with suppress(ImportError, AttributeError):
                pkgutil.resolve_name(path)()
    finally:
        patches.reapply()


def _name(frame: Any) -> str:
    """Of the model's class, or else of the function."""
    models = (frame.f_locals.get(name) for name in (*frame.f_code.co_varnames[:1], "self", "fn"))
    model = next((model for model in models if isinstance(model, torch.nn.Module)), None)
    name = type(model).__name__ if model is not None else frame.f_code.co_name
    return "Compiled." + re.sub(r"^(torch_dynamo_resume_in_)+|(_at_\d+)+$|\W", "", name)


class _Graph:
    def __init__(self, api: str, module: Any, eager: Any, compiled: Callable) -> None:
        self._api, self._module, self._eager, self._compiled = api, module, eager, compiled
        self._transcripts: dict[str, Transcript] = {}
        # Tensors at fixed addresses, such as an optimizer's state, are attributes of the graph, not its arguments.
        attributes = {node.target: attrgetter(node.target)(module) for node in eager.nodes if node.op == "get_attr"}
        self._held = {name: value for name, value in attributes.items() if isinstance(value, torch.Tensor)}

    def run(self, *passed: Any) -> Any:
        tracer = _Current.tracer
        if tracer is None or not tracer.observes():
            return self._compiled(*passed)
        args = (*passed, *self._held.values())
        around, given = listening.transcripts, leaves_of(torch.Tensor, args)
        transcript = self._transcript(args) if around or tracer.needs_programs else None
        with only():
            inside = _InsideGraph(transcript)
            result = tracer.call_composite(self._api, lambda *_: self._compiled(*passed), args, {}, inside)
        with torch._C.DisableTorchFunction():
            for outer in around:
                assert transcript is not None
                outer.add_program(transcript, given, leaves([result]))
        return result

    def _transcript(self, args: tuple) -> Transcript:
        """The eager code runs on tensors without memory, so it computes nothing and changes nothing."""
        from torch._subclasses import FakeTensorMode

        transcript = Transcript(follows_autograd=True)
        with torch._C.DisableTorchFunction():
            if not all(map(is_dense, leaves_of(torch.Tensor, args))):
                transcript.miss("its graph takes a tensor subclass")
                return transcript
            forms = map_leaves(lambda x: _Form(x) if isinstance(x, torch.Tensor) else x, args)
        if known := self._transcripts.get(key := repr(forms)):
            return known
        thread.unobserved = True
        try:
            with FakeTensorMode(), torch.set_grad_enabled(torch.is_grad_enabled()):
                fakes = map_leaves(lambda x: x.empty() if isinstance(x, _Form) else x, forms)
                transcript.begin(leaves_of(torch.Tensor, fakes))
                count = len(fakes) - len(self._held)
                held = dict(zip(self._held, fakes[count:], strict=True))
                with only(transcript), _Transcribing(transcript), _UnderTransforms():
                    result = _run_eagerly(transcript, self._module, self._eager, fakes[:count], held)
                transcript.end(leaves([result]))
        except Exception as error:
            transcript.miss(f"its eager code cannot be followed: {gist(error)}")
        finally:
            thread.unobserved = False
        if len(self._transcripts) < _MOST_SHAPES:
            self._transcripts[key] = transcript
        return transcript


class _Form:
    def __init__(self, tensor: torch.Tensor) -> None:
        self._layout, self._type = (tensor.shape, tensor.stride()), {"dtype": tensor.dtype, "device": tensor.device}

    def __repr__(self) -> str:
        return repr((self._layout, self._type))

    def empty(self) -> torch.Tensor:
        return torch.empty_strided(*self._layout, **self._type)  # type: ignore[arg-type]


class _InsideGraph(Inside):
    kind = CompositeKind.COMPILED

    def __init__(self, transcript: Transcript | None, why_none: str = _NEEDS_TENSORS) -> None:
        self._transcript = transcript
        self._versions: list[int | None] = []
        self._written: list[int] = []
        self._gap = "" if transcript else why_none

    def watching(self, inputs: Sequence[Any], outside: Outside) -> AbstractContextManager:
        with torch._C.DisableTorchFunction():
            self._versions = list(map(_version, inputs))
        return only()

    def written(self, inputs: Sequence[Any]) -> list[int]:
        self._written = [at for at, tensor in enumerate(inputs) if _version(tensor) != self._versions[at]]
        if self._written:
            storages = [tensor.untyped_storage()._cdata if is_dense(tensor) else None for tensor in inputs]
            sharing = Counter(storages)
            if any(sharing[storages[at]] > 1 for at in self._written):
                self._gap = "it writes to memory that several of its inputs share"
        return self._written

    def program(self, outputs: Sequence[Any], encode: Callable[[Any], Any]) -> dict[str, Any]:
        if self._gap or self._transcript is None:
            return {"gap": self._gap}
        program = self._transcript.written_out(encode)
        if "gap" not in program:
            program["results"] = self._transcript.results + [self._transcript.inputs[at] for at in self._written]
        return program


def _version(value: Any) -> int | None:
    return value._version if isinstance(value, torch.Tensor) and not value.is_inference() else None


class _Transcribing(overrides.TorchFunctionMode):
    def __init__(self, transcript: Transcript) -> None:
        super().__init__()
        self._transcript = transcript

    def __torch_function__(self, function: Any, kinds: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        api, given = name_of(function), kwargs or {}
        if torch._C._functorch.peek_interpreter_stack() is not None:
            return function(*args, **given)
        if api == "Functional.multi_head_attention_forward":
            with self:
                return opened(function)(*args, **given)
        if api is None and "c10d" in str(getattr(function, "_qualified_op_name", getattr(function, "_name", ""))):
            self._transcript.miss("its graph communicates with other ranks")
        return transcribe(api, silent_name(function), args, given, lambda: function(*args, **given))


class _UnderTransforms(TorchDispatchMode):
    """Under `vmap`, with which transformers makes its masks, only the operators see whole tensors."""

    def __torch_dispatch__(self, function: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        given, name = kwargs or {}, silent_name(function)
        api = f"Aten.{name}" if function.namespace == "aten" and name not in NOT_COMPUTING else None
        return transcribe(api, name, args, given, lambda: function(*args, **given))


def _run_eagerly(transcript: Transcript, module: Any, graph: Any, args: Sequence[Any], held: dict | None = None) -> Any:
    class Eager(torch.fx.Interpreter):
        def fetch_attr(self, target: str) -> Any:
            return held[target] if held and target in held else super().fetch_attr(target)

        def call_function(self, target: Any, args: tuple, kwargs: dict) -> Any:
            if not isinstance(target, torch._ops.HigherOrderOperator):
                return super().call_function(target, args, kwargs)
            if target.name() in _CONTAINERS:
                return _run_eagerly(transcript, args[0], args[0].graph, args[1:])
            if target.name() == "autograd_function_apply":
                return _run_function(transcript, args[0], args[2:])
            raise NotImplementedError(f"it holds {target.name()}")

    interpreter = Eager(module, graph=graph)
    interpreter.extra_traceback = False
    return interpreter.run(*args)


def _run_function(transcript: Transcript, forward: Any, args: Sequence[Any]) -> Any:
    """An autograd Function in a graph. Only a smooth one must have its forward's derivative for a backward."""
    first, had_kinks, followed = len(transcript.steps), transcript.has_kinks, transcript.follows_autograd
    transcript.has_kinks = transcript.follows_autograd = False
    with torch.set_grad_enabled(torch.is_grad_enabled()):
        outputs, _saved = _run_eagerly(transcript, forward, forward.graph, args)
    steps = transcript.steps[first:]
    if transcript.has_kinks or all(has_trait(step.api, Trait.VIEW) or step.api.endswith("clone") for step in steps):
        transcript.depart("it holds an autograd Function that may change the gradient on purpose")
    transcript.has_kinks |= had_kinks
    transcript.follows_autograd = followed
    return outputs
