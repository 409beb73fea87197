"""The listener of one run of the step. It notes the step's dtypes, and repeats the random draws of the first run."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from bench_functions.catalogue import lookup
from bench_functions.traits import operation
from bench_functions.trees import leaves_of, map_leaves
from checker.dump.names import catalogued
from checker.training.substitution.bridge import unseen
from checker.training.substitution.choice import Tally
from checker.training.substitution.substituter import Substituter

# MindSpore's older random kernels keep a state that cannot be put back. `mint` draws from a generator, which can.
_OLDER = ("Primitive.", "Functional.")

Draws = dict[tuple[str, int], Any]  # by the API and the number of its call


class RunListener(Substituter):
    def __init__(self, framework: Any, tally: Tally, draws: Draws, **narrowing: Any) -> None:
        super().__init__(framework, tally, **narrowing)
        self._draws = draws
        self._drawn: Counter[str] = Counter()
        self.dtypes: set[str] = set()  # of the results that need a gradient

    def call(self, api: str, function: Callable, args: tuple, kwargs: dict, attributes: Mapping | None = None) -> Any:
        result, framework = super().call(api, function, args, kwargs, attributes), self.framework
        with unseen():
            tensors = leaves_of(framework.tensor_type, [result])
            self.dtypes.update(map(framework.dtype_name, filter(framework.requires_grad, tensors)))
        return result

    def _on_device(self, api: str, function: Callable, args: tuple, kwargs: dict, attributes: Mapping) -> Any:
        row = lookup("mindspore", catalogued(api)) if self.framework.name == "mindspore" else None
        if not (row and row.randomness and api.startswith(_OLDER)) or row.mutates or "attention" in operation(api):
            return super()._on_device(api, function, args, kwargs, attributes)
        key = api, self._drawn[api]
        self._drawn[api] += 1
        is_dropout = operation(api).startswith("dropout") and bool(args) and self.framework.is_tensor(args[0])
        if key not in self._draws:
            with self.framework.no_grad():
                given = (args[0].new_ones(args[0].shape), *args[1:]) if is_dropout else args
                self._draws[key] = function(*given, **kwargs)
        drawn = self._draws[key]
        if not is_dropout:
            return map_leaves(lambda leaf: leaf.copy() if self.framework.is_tensor(leaf) else leaf, drawn)
        # What dropout makes of ones is the factor for any other input.
        return (args[0] * drawn[0], *drawn[1:]) if isinstance(drawn, tuple) else args[0] * drawn
