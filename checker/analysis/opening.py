"""Dumps as the analyses need them: with the statistics of every tensor."""

from collections.abc import Iterator
from contextlib import contextmanager

from checker.dump.model import Dump, tensor_specs
from checker.dump.sources import Source, open_dumps


@contextmanager
def open_measured(source: Source) -> Iterator[list[Dump]]:
    with open_dumps(source) as dumps:
        for dump in dumps:
            if dump.level == "L2":
                _measure(dump)
        yield dumps


def _measure(dump: Dump) -> None:
    """A kernel dump has either files or statistics."""
    from checker.dump.kernels.tensors import stored_array
    from checker.frameworks.statistics import of_array

    for call in dump.calls:
        for spec in tensor_specs((call.args, call.outputs)):
            if spec.data_name and (array := stored_array(dump.path.parent, spec.data_name, spec)) is not None:
                found = of_array(array)
                spec.min, spec.max, spec.mean, spec.norm = found.min, found.max, found.mean, found.norm
                spec.finite_range = found.finite_range
