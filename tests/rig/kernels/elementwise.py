"""Arithmetic, comparisons and activations."""

import math

import numpy as np

from tests.rig.signatures import kernel


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def silu_slope(x):
    return sigmoid(x) * (1 + x * sigmoid(-x))


def gelu(x, tanh_form):
    """Its value and its slope."""
    if tanh_form:
        scale = 2 * math.sqrt(2 / math.pi)
        share = sigmoid(scale * (x + 0.044715 * x**3))
        density = share * (1 - share) * scale * (1 + 3 * 0.044715 * x**2)
    else:
        share = np.vectorize(math.erfc, otypes=[float])(-x / math.sqrt(2)) / 2
        density = np.exp(-x * x / 2) / math.sqrt(2 * math.pi)
    return x * share, share + x * density


_UNARY = {
    **{"Neg": np.negative, "Abs": np.abs, "Exp": np.exp, "Log": np.log, "Sqrt": np.sqrt, "Tanh": np.tanh},
    **{"Sin": np.sin, "Cos": np.cos, "Sign": np.sign, "IsFinite": np.isfinite, "LogicalNot": np.logical_not},
    "Rsqrt": lambda x: x**-0.5,
    "Reciprocal": lambda x: 1 / x,
    "Sigmoid": sigmoid,
    "Silu": lambda x: x * sigmoid(x),
    "Gelu": lambda x: gelu(x, tanh_form=True)[0],  # CANN's first GELU has only this form
}
for name, function in _UNARY.items():
    kernel(name, "tensor out", function)

kernel("Maximum", "tensor tensor out", np.maximum)
kernel("Atan2", "tensor tensor out", np.arctan2)

# The names for a tensor and for a number as the second operand.
_BINARY = {
    ("Add", "Adds"): lambda x, y, alpha: x + alpha * y,
    ("Sub", "Subs"): lambda x, y, alpha: x - alpha * y,
    ("Mul", "Muls"): np.multiply,
    ("Div", "Divs"): np.divide,
    ("PowTensorTensor", "PowTensorScalar"): np.float_power,
    ("EqTensor", "EqScalar"): np.equal,
    ("NeTensor", "NeScalar"): np.not_equal,
    ("LtTensor", "LtScalar"): np.less,
    ("LeTensor", "LeScalar"): np.less_equal,
    ("GtTensor", "GtScalar"): np.greater,
    ("GeTensor", "GeScalar"): np.greater_equal,
}
for names, function in _BINARY.items():
    for name, second in zip(names, ("tensor", "scalar"), strict=True):
        operands = f"{second} scalar" if name.startswith(("Add", "Sub")) else second
        kernel(name, f"tensor {operands} out", function)
        kernel(f"Inplace{name}", f"inout {operands}", function)

kernel("NanToNum", "tensor float float float out", lambda x, *stand_ins: np.nan_to_num(x, True, *stand_ins))
kernel("Hardshrink", "tensor scalar out", lambda x, limit: np.where(np.abs(x) <= limit, 0, x))
kernel("SiluBackward", "tensor tensor out", lambda dy, x: dy * silu_slope(x))
kernel("GeluBackward", "tensor tensor out", lambda dy, x: dy * gelu(x, tanh_form=True)[1])
kernel("GeluV2", "tensor int out", lambda x, form: gelu(x, form == 1)[0])
kernel("GeluBackwardV2", "tensor tensor text out", lambda dy, x, form: dy * gelu(x, form == "tanh")[1])


@kernel("ForeachAddScalarV2", "tensors scalar raws")
def add_to_each(tensors, number, outputs):
    for x, output in zip(tensors, outputs, strict=True):
        output.assign(x + number)
