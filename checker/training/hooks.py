"""A module hook that may stay on a model for a whole job."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from checker.frameworks.base import Framework
from checker.training.loop import loop_of


def _ignore(self: Any, *values: Any) -> None:
    return None


class Hook:
    """Calls `observe` with all but the module, outside compiled graphs. A copied or pickled hook does nothing."""

    def __init__(self, observe: Callable[..., object] | None = None, framework: Framework | None = None) -> None:
        self._observe = framework.outside_graphs(observe) if observe and framework else None
        self._is_in_whole_graph = loop_of(framework).whole_graph_test() if framework else bool

    @wraps(_ignore, assigned=())  # MindSpore's compiler unwraps a hook, and so compiles nothing of it
    def __call__(self, _module: Any, *values: Any) -> None:
        if self._observe and not self._is_in_whole_graph():
            self._observe(*values)

    def __reduce__(self) -> tuple[type, tuple]:
        return Hook, ()
