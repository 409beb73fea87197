"""Runs MindSpore's compiled code as plain Python, so that the functions that were replaced see its calls.

GRAPH_MODE is left only for the length of one compiled call. What runs between such calls, as the data set's loop of
`Model.train` does, sees the mode that the user set, and so the replacements can end or begin at any step.
"""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import mindspore as ms

from checker.training.patches import Patches

jit_module = sys.modules[ms.jit.__module__]  # it moved in MindSpore 2.9

# Takes a name such as `Jit.step`, the function that runs the compiled code, and its arguments and keywords.
CompiledCall = Callable[[str, Callable[..., Any], tuple, dict], Any]

# Only the compiler can carry out these: vmap, forward-mode gradients, sharding, and loops that feed themselves data.
_COMPILER_ONLY = ("mindspore.ops.", "mindspore.nn.grad.", "mindspore.parallel.", "mindspore.train.data_sink")
_GRADIENT = "after_grad"  # what `grad` and its kin return in GRAPH_MODE; it lies among those, and runs either way
_SHARDING_MODES = ("semi_auto_parallel", "auto_parallel")
# These run the same kernels on the same values either way. Other code may not: a graph computes with Python's floats
# in single precision, and may fuse kernels.
_ROUNDING_ALIKE = ("mindspore.nn.optim.", "mindspore.amp")
_NOTICE = (
    "apicheck runs compiled MindSpore code one operator at a time, to see its calls. Results may round differently, "
    "and a fault of the compiler does not show; a kernel dump (msprobe's level L2) shows the graph's own kernels."
)
_CAN_BE_KEPT = "In a recording, keep_compiled=True leaves the code compiled and unjudged."
_ALWAYS_OPENED = "keep_compiled has no effect on jit's capture modes bytecode and trace."


def open_compiled_code(patches: Patches, opens: Callable[[], bool], call_compiled: CompiledCall) -> None:
    """Code is opened while `opens()` holds, if it can be. All other goes through `call_compiled`.

    Call this before `Cell.__call__` is replaced for any other purpose.
    """
    cell_type, executor_type, compiler_type = ms.nn.Cell, jit_module._JitExecutor, jit_module._CellGraphExecutor
    call_cell, run_graph, run_jit = cell_type.__call__, cell_type.compile_and_run, executor_type.__call__

    def unpatched(function: Callable[..., Any]) -> Callable[..., Any]:
        """The compiler reads each function that it meets, and knows the framework's own by their identity."""

        def run(*args: Any, **kwargs: Any) -> Any:
            patches.restore()
            try:
                return function(*args, **kwargs)
            finally:
                patches.reapply()

        return run

    def compiled_cell(run: Callable[..., Any], cell: Any, /, *args: Any, **kwargs: Any) -> Any:
        return call_compiled(f"Jit.{type(cell).__name__}", unpatched(partial(run, cell)), args, kwargs)

    def on_cell(cell: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not _in_graph_mode():
            return call_cell(cell, *args, **kwargs)
        if not opens() or _needs_compiler(cell.construct) or cell.get_flags().get("sink_mode"):
            return compiled_cell(call_cell, cell, *args, **kwargs)
        with _uncompiled(cell.construct):
            return call_cell(cell, *args, **kwargs)

    def on_graph(cell: Any, /, *args: Any, **kwargs: Any) -> Any:
        return compiled_cell(run_graph, cell, *args, **kwargs)

    def on_jit(executor: Any, /, *args: Any, **kwargs: Any) -> Any:
        if opens() and not _needs_compiler(executor.fn):
            with _uncompiled(executor.fn):
                return executor.fn(*args, **kwargs)
        if executor.obj is None:
            name = executor.fn.__name__.strip("<>")
            return call_compiled(f"Jit.{name}", unpatched(partial(run_jit, executor)), args, kwargs)
        run = unpatched(partial(run_jit, executor, args[0]))
        return call_compiled(f"Jit.{type(executor.obj).__name__}", run, args[1:], kwargs)

    patches.set(cell_type, "__call__", on_cell)
    patches.set(cell_type, "compile_and_run", on_graph)
    patches.set(executor_type, "__call__", on_jit)
    patches.set(compiler_type, "compile", unpatched(compiler_type.compile))  # `Model.build` and `export` call it
    _stop_capturing(patches)


def _stop_capturing(patches: Patches) -> None:
    """The capture modes `bytecode` and `trace` watch a function while Python runs it, so it just runs unwatched."""

    def inside_another_trace() -> bool:
        """A traced function that believes this makes no graph of its own."""
        _warn(_ALWAYS_OPENED)
        return True

    patches.set(jit_module.PIJitCaptureContext, "__enter__", lambda _: _warn(_ALWAYS_OPENED))
    patches.set(jit_module.PIJitCaptureContext, "__exit__", lambda *_: None)
    patches.set(sys.modules[jit_module._jit_trace.__module__], "jit_context", inside_another_trace)


def _warn(advice: str) -> None:
    warnings.warn(f"{_NOTICE} {advice}", stacklevel=1)  # from one place, so that Python shows it once


def _in_graph_mode() -> bool:
    return ms.context._get_mode() == ms.GRAPH_MODE


def _needs_compiler(function: Any) -> bool:
    if (function.__module__ or "").startswith(_COMPILER_ONLY) and function.__name__ != _GRADIENT:
        return True
    return ms.get_auto_parallel_context("parallel_mode") in _SHARDING_MODES


@contextmanager
def _uncompiled(function: Any) -> Iterator[None]:
    in_graph_mode = _in_graph_mode()
    if in_graph_mode or not (function.__module__ or "").startswith(_ROUNDING_ALIKE):
        _warn(_CAN_BE_KEPT)
    patches = Patches()
    patches.set(ms.nn.Cell, "__setattr__", _assigning_in_place(ms.nn.Cell.__setattr__))
    if in_graph_mode:
        ms.set_context(mode=ms.PYNATIVE_MODE)
    try:
        yield
    finally:
        patches.restore()
        if in_graph_mode:
            ms.set_context(mode=ms.GRAPH_MODE)


def _assigning_in_place(set_attribute: Callable[[Any, str, Any], None]) -> Callable[[Any, str, Any], None]:
    """`self.parameter = tensor` as a graph means it. Python gives the parameter new memory, and a graph that was
    compiled earlier then never updates it again: Adam's powers of beta would stand still."""

    def assign(cell: Any, name: str, value: Any) -> None:
        parameter = vars(cell).get("_params", {}).get(name)
        if parameter is not None and isinstance(value, ms.Tensor) and not isinstance(value, ms.Parameter):
            ms.ops.assign(parameter, value)
        else:
            set_attribute(cell, name, value)

    return assign
