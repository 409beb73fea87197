"""Functions that cast to their `dtype` argument in Python, and then call a Primitive.

A cell under `to_float`, as amp O2 and O3 make them, casts that Primitive's input once more, to its own dtype.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from bench_functions.api import Api, Arguments, Reading, Recorded, Table
from bench_functions.guesses import Guess
from bench_functions.trees import leaves_of

_CELL_DTYPES = {torch.float16, torch.bfloat16, torch.float32}
_NOTE = "the cell's dtype takes the place of the one asked for, as under to_float"


def _following_the_cell(row: Api) -> Api:
    def restore(arguments: Arguments, recorded: Sequence[Recorded]) -> Iterator[Reading]:
        asked = set(leaves_of(torch.dtype, (arguments.args, arguments.kwargs)))
        given = recorded[0].dtype if recorded else None
        if not asked or given in asked or not {*asked, given} <= _CELL_DTYPES:
            yield from row.readings(arguments, recorded)
            return
        recast = arguments.with_tensors(arguments.tensors, lambda x: given if isinstance(x, torch.dtype) else x)
        for reading in row.readings(recast, recorded):
            note = "; ".join(filter(None, (_NOTE, reading.note)))
            yield replace(reading, note=note, guess=reading.guess or Guess(complete=True))

    return row.derive(restore=restore)


def following_the_cell(table: Table, names: str) -> Table:
    return {name: _following_the_cell(table[name]) for name in names.split()}
