"""`mindspore.ops`, which dumps call `Functional`. `ROWS`, by bare name, is also what the Tensor methods derive from."""

from bench_functions.api import Table
from bench_functions.mindspore_ops import elementwise, indexing, layers, linalg, losses, reductions, shapes, vision
from bench_functions.mindspore_ops.spelling import respelled

ROWS: Table = {
    name: row
    for module in (elementwise, indexing, layers, linalg, losses, reductions, shapes, vision)
    for name, row in module.TABLE.items()
}
TABLE: Table = {f"Functional.{name}": respelled(name, row) for name, row in ROWS.items()}
# These run the same kernels under `mint`, where they differ from torch's in the same way.
TABLE |= {f"MintFunctional.{name}": ROWS[name] for name in ("binary_cross_entropy", "hardswish")}
