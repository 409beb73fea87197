"""`mindspore.ops`, which dumps call `Functional`. `OPS`, by bare name, is also what the Tensor methods derive from."""

from bench_functions.api import Table
from bench_functions.cell_dtype import following_the_cell
from bench_functions.mindspore_ops import elementwise, indexing, layers, linalg, losses, reductions, shapes, vision
from bench_functions.mindspore_ops.spelling import with_own_keywords

OPS: Table = {
    name: row
    for module in (elementwise, indexing, layers, linalg, losses, reductions, shapes, vision)
    for name, row in module.TABLE.items()
}
OPS |= following_the_cell(OPS, "fill full full_like cumsum cumprod softmax softmin norm")
OPS |= following_the_cell(OPS, "bartlett_window blackman_window hamming_window hann_window kaiser_window")
TABLE: Table = {f"Functional.{name}": with_own_keywords(name, row) for name, row in OPS.items()}
# These run the same kernels under `mint`, where they differ from torch's in the same way.
TABLE |= {f"MintFunctional.{name}": OPS[name] for name in ("binary_cross_entropy", "hardswish")}
