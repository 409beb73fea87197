"""Dtypes under torch's bare spelling, and what is known of each without a framework."""

import sys

# Dtypes of fewer than eight bits are counted as one byte.
ITEM_SIZES = {
    **{f"{kind}{bits}": bits // 8 for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **dict.fromkeys(("bool", "int4", "uint4", "qint8", "quint8", "quint4x2", "float4_e2m1fn_x2", "hifloat8"), 1),
    **{f"float8_{form}": 1 for form in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")},
    **{"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8, "qint32": 4},
    **{"complex32": 4, "complex64": 8, "complex128": 16},
}

# The largest finite value, and the spacing of values at 1.
_FLOATS = {
    "float8_e4m3fn": (448.0, 2.0**-3),
    "float8_e4m3fnuz": (240.0, 2.0**-3),
    "float8_e5m2": (57344.0, 2.0**-2),
    "float8_e5m2fnuz": (57344.0, 2.0**-2),
    "hifloat8": (32768.0, 2.0**-3),
    "float16": (65504.0, 2.0**-10),
    "bfloat16": ((2 - 2.0**-7) * 2.0**127, 2.0**-7),
    "float32": ((2 - 2.0**-23) * 2.0**127, 2.0**-23),
    "float64": (sys.float_info.max, 2.0**-52),
}
FLOAT_MAXIMA = {name: maximum for name, (maximum, _) in _FLOATS.items()}
EPSILONS = {name: epsilon for name, (_, epsilon) in _FLOATS.items()}

INTEGER_RANGES = {
    **{f"int{bits}": (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (4, 8, 16, 32, 64)},
    **{f"uint{bits}": (0, 2**bits - 1) for bits in (4, 8, 16, 32, 64)},
}

MINDSPORE_SPELLINGS = {
    **{name: name.capitalize().replace("Uint", "UInt") for name in (*INTEGER_RANGES, "bool")},
    **{name: name.capitalize() for name in ("float16", "float32", "float64", "complex64", "complex128")},
    **{"bfloat16": "BFloat16", "float8_e4m3fn": "Float8E4M3FN", "float8_e5m2": "Float8E5M2", "hifloat8": "HiFloat8"},
}

_BY_LETTERS = {
    **{name.replace("_", ""): name for name in ITEM_SIZES},
    **{"half": "float16", "float": "float32", "double": "float64", "short": "int16", "int": "int32", "long": "int64"},
    **{"hifloat8tensor": "hifloat8"},
}


def parse_dtype(spelling: str) -> str | None:
    """`BFloat16`, `torch.bfloat16` and `bfloat16` are all `bfloat16`; None for an unknown dtype."""
    return _BY_LETTERS.get(spelling.rpartition(".")[2].lower().replace("_", ""))


def spell_dtype(dtype: str, framework: str) -> str:
    """The dtype as a dump of that framework writes it."""
    return f"torch.{dtype}" if framework == "pytorch" else MINDSPORE_SPELLINGS.get(dtype, dtype)


def is_floating(dtype: str) -> bool:
    return "float" in dtype


def is_complex(dtype: str) -> bool:
    return dtype.startswith("complex")
