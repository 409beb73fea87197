"""PyTorch's APIs. Other frameworks' rows derive from `TORCH`, which has them by bare name."""

from bench_functions.api import Function, Table
from bench_functions.pytorch import core, histograms, indexing, linalg, nn

TORCH = nn.TABLE | core.TABLE | histograms.TABLE | indexing.TABLE | linalg.TABLE

OPERATORS = {
    **{name: name for name in ("abs", "add", "div", "eq", "ge", "gt", "le", "lt", "matmul", "mul", "ne", "neg")},
    **{name: f"bitwise_{name}" for name in ("and", "or", "xor")},
    "floordiv": "floor_divide",
    "invert": "bitwise_not",
    "lshift": "bitwise_left_shift",
    "mod": "remainder",
    "pos": "positive",
    "pow": "pow",
    "rshift": "bitwise_right_shift",
    "sub": "sub",
    "truediv": "div",
}


def same(names: str, table: Table = TORCH) -> Table:
    """APIs that differ from their namesakes in a table in their keywords at most."""
    return {name: table[name] for name in names.split()}


def redefined(**references: Function) -> Table:
    """APIs that share their name and facts with torch's, but not their signature or meaning."""
    return {name: TORCH[name].derive(reference) for name, reference in references.items()}
