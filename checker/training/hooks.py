"""A module hook that may stay on a model for a whole job."""

from collections.abc import Callable
from typing import Any

from checker.training.frameworks.base import Framework


class Hook:
    """Calls `observe` with all but the module, outside compiled graphs. On a copied or pickled model it does nothing."""

    def __init__(self, observe: Callable[..., object] | None = None, framework: Framework | None = None) -> None:
        self._observe = framework.outside_graphs(observe) if observe and framework else None

    def __call__(self, _module: Any, *values: Any) -> None:
        if self._observe:
            self._observe(*values)

    def __reduce__(self) -> tuple[type, tuple]:
        return Hook, ()
