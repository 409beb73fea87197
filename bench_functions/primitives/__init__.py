"""MindSpore's Primitives, by class name. A Primitive's attributes are the keyword arguments of its reference."""

from bench_functions.api import Table
from bench_functions.primitives import (
    ascend,
    axes,
    gradients,
    layers,
    norm_gradients,
    optimizers,
    padding,
    plain,
    windows,
)

TABLE: Table = {
    f"Primitive.{name}": row
    for module in (plain, axes, windows, padding, layers, optimizers, gradients, norm_gradients, ascend)
    for name, row in module.TABLE.items()
}
