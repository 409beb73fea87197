"""MindSpore's keywords. References and facts use torch's spelling throughout."""

from bench_functions.adapters import respelled
from bench_functions.api import Api

_EVERYWHERE = "*args, x as input, input_x as input, y as other, axis as dim, keep_dims as keepdim, keepdims as keepdim"
# By API. These come later in its signature, so they win.
_EXCEPTIONS = {
    "log_softmax binary_cross_entropy kl_div": "logits as input, labels as target",
    "hinge_embedding_loss nll_loss": "inputs as input, targets as target",
    "cond eig eigvals matrix_norm norm": "A as input",
    "split": "tensor as input, split_size as split_size_or_sections",
    "vstack": "inputs as tensors",
    "true_divide remainder": "dividend as input, divisor as other",
    "multiply": "value as other",
    "matmul": "tensor2 as other",
    "isclose": "x2 as other",
    "float_power": "other as exponent",
    "threshold": "thr as threshold",
    "pad": "padding as pad",
    "permute reverse": "axis as dims",
    "tile": "reps as dims",
    "diagonal trace": "axis1 as dim1, axis2 as dim2",
    "expand_as": "x as other",
    "trapz": "x, y",
    "gather": "input_params as input, input_indices as indices, axis",
    "index_add": "y as source, axis",
    "inplace_index_add": "var as input",
    "ormqr": "input2 as tau, input3 as other",
    "zeros ones expand": "shape as size",
    "max min std std_mean var var_mean": "axis, keepdims",
    "take": "index as indices",
}
_BY_NAME = {name: keywords for names, keywords in _EXCEPTIONS.items() for name in names.split()}


def with_own_keywords(name: str, row: Api) -> Api:
    return respelled(row, f"{_EVERYWHERE}, {_BY_NAME.get(name, '')}")
