"""What each elementwise function is, in mpmath's numbers. torch computes none of it."""

import math
import operator
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import mpmath
import torch
from mpmath import mp, mpf

NEAR, FAR = mpf(2) ** 1200 * 1.1, mpf(2) ** 1800 * 1.7  # stand-ins for infinity; their inverses stand for zero
BITS = 200


@dataclass(frozen=True, eq=False)
class Oracle:
    function: Callable
    arity: int = 1
    points: tuple | None = None  # for each argument, where the usual ones do not suit
    call: Callable = lambda reference, *tensors: reference(*tensors)
    accuracy: float = 0  # where docs/internals/development.md says that the reference has fewer digits than float64

    def at(self, *point, bits=BITS):
        """None at a pole, and NaN outside the real domain."""
        with mp.workprec(bits):
            try:
                y = mpmath.mpmathify(self.function(*map(mpf, point)))
            except (ZeroDivisionError, ValueError):
                return None
            return y.real if y.imag == 0 else mpmath.nan

    def limit(self, point):
        """As infinite and zero arguments are approached, at different speeds; None if there is no such limit."""

        def approach(sizes):
            sizes = (s if math.isinf(x) else 1 / s if x == 0 else abs(x) for x, s in zip(point, sizes, strict=False))
            return self.at(*(math.copysign(1, x) * size for x, size in zip(point, sizes, strict=True)))

        ys = [approach(sizes) for sizes in ((NEAR, FAR, NEAR), (FAR, NEAR, FAR), (NEAR,) * 3, (FAR,) * 3)]
        if None in ys:
            return None
        if all(map(mpmath.isnan, ys)) or all(math.isclose(rounded(y), rounded(ys[0]), rel_tol=1e-15) for y in ys):
            return rounded(ys[3])
        grows = abs(ys[3]) > 1.2 * abs(ys[2]) and all(y * mpmath.sign(ys[3]) > 200 for y in ys)  # as a logarithm does
        return math.copysign(math.inf, mpmath.sign(ys[3])) if grows else None

    def value(self, point):
        """None where mathematics leaves it open."""
        if any(map(math.isnan, point)):
            return math.nan if len(point) == 1 or not {0, 1, math.inf} & set(map(abs, point)) else None
        if any(map(math.isinf, point)):
            return self.limit(point)
        y = self.at(*point)
        if 0 in point and (y is None or not mpmath.isfinite(y)):
            y = self.limit(point)
            # At the edge of a domain, -0 counts as 0.
            return None if y != y and any(math.copysign(1, x) < 0 for x in point if x == 0) else y
        return None if y is None else rounded(y)

    def slope(self, which, point):
        """None at corners, steps and the edges of the domain."""
        if not all(map(math.isfinite, point)) or (y := self.value(point)) is None or not math.isfinite(y):
            return None
        x = point[which]
        for bits in (BITS, 6 * BITS):  # the latter where the function is nearly flat
            with mp.workprec(bits):
                step = mpmath.ldexp(min(abs(x), 1) or mpmath.ldexp(1, -200), -60)
                ys = [self.at(*point[:which], x + k * step, *point[which + 1 :], bits=bits) for k in (-1, 0, 1)]
                if None in ys or not all(map(mpmath.isfinite, ys)):
                    return None
                left, right = (ys[1] - ys[0]) / step, (ys[2] - ys[1]) / step
                if abs(ys[2] - ys[0]) > mpmath.ldexp(abs(ys[1]), 60 - bits):
                    break
        if max(abs(left), abs(right)) < (1e-130 if x == 0 else 0) or abs(left + right) < 1e-9 * abs(left) < 1e-20:
            return 0.0
        return rounded((left + right) / 2) if abs(left - right) <= 1e-9 * abs(left) < 1e60 else None


@dataclass(frozen=True, eq=False)
class PlainOracle(Oracle):
    """In Python's own floats and integers, which know NaN and the sign of zero. Its slopes are not looked at."""

    def value(self, point):
        try:
            return self.function(*point)
        except (ArithmeticError, ValueError):
            return None

    def slope(self, which, point):
        return None


def rounded(y):
    return math.copysign(float(y), -1 if y < 0 else 1)


def sigmoid(x):
    return 1 / (1 + mp.exp(-x))


def softplus(x):
    return mp.log1p(mp.exp(x))


def gelu_tanh(x):
    return x * sigmoid(2 * mp.sqrt(2 / mp.pi) * (x + mpf("0.044715") * x**3))


def erfc(x):
    """mpmath's overflows beyond float64's range."""
    return mp.erfc(x) if abs(x) < 1e100 else 2 if x < 0 else mp.exp(-x * x) / x / mp.sqrt(mp.pi) * (1 - 1 / (2 * x * x))


def ndtr(x):
    return erfc(-x / mp.sqrt(2)) / 2


def ndtri(p):
    if not 0 < p < 1:
        return {0: -mp.inf, 1: mp.inf}.get(p, mp.nan)
    if p > 0.5:
        return -ndtri(1 - p)
    if p > 1e-3:
        return mp.sqrt(2) * mp.erfinv(2 * p - 1)
    return mp.findroot(lambda x: mp.log(ndtr(x) / p), -mp.sqrt(-2 * mp.log(p)))


def clamp(x, low, high):
    return min(max(x, low), high)


def trunc(x):
    return mp.sign(x) * mp.floor(abs(x))


def elu(x, alpha=1):
    return x if x > 0 else alpha * mp.expm1(x)


def power(x, y):
    is_limit = x and not 1 / NEAR < abs(x) < NEAR
    if x < 0 and ((y and not 1 / NEAR < abs(y) < NEAR) or (is_limit and y != mp.floor(y))):
        raise ValueError("C defines these by convention")
    return x ** mp.sign(y) if is_limit and 1 / NEAR < abs(y) < 1 else x**y


def binary(function, **how):
    return Oracle(function, 2, **how)


def given(*args, **kwargs):
    return lambda reference, *tensors: reference(*tensors, *args, **kwargs)


def halves(reference, first, second):
    return reference(torch.cat([first, second]))


def polygamma(n, x):
    """mpmath's own steps through every integer up from a negative x."""
    if x > 0:
        return mp.psi(n, x)
    if x == mp.floor(x) or (n > 1 and x > -2 / NEAR):  # torch and SciPy take -0 for 0 there
        raise ValueError("a pole")
    cot = mp.cospi(x) / mp.sinpi(x)
    reflected = (cot, -(1 + cot**2), 2 * cot * (1 + cot**2))[n] * mp.pi ** (n + 1)
    return (-1) ** n * mp.psi(n, 1 - x) - reflected


def lgamma(x):
    return mp.loggamma(x).real


def lower_gamma(a, x):
    return x**a * mp.exp(-x) * mp.hyp1f1(1, a + 1, x) / mp.gamma(a + 1)


def real_only(function):
    """Spares mpmath the complex values."""
    return lambda x: function(x) if x >= 0 else mp.nan


def backward_of(function):
    return binary(lambda grad, x: grad * mp.diff(function, x, h=mpmath.ldexp(1, -50)), points=(FEW, MODERATE))


NOT_ZERO = (-40.0, -1.5, -(2.0**-30), 0.25, 3.0, 2.0**90)
FEW = (-1.5, 0.0, 0.25, 3.0)
MODERATE = (-40.0, -15.0, -9.0, -3.0, -0.5, 0.0, 0.25, 1.0, 5.0, 25.0)
STEPS = ((0.0, -0.0, -7.0, -1.5, 0.3125, 6.0, 2.0**30), (-3.0, -0.5, 2.0**-10, 1.0, 2.0, 2.0**90))
GATES = (*MODERATE, 40.0)
POSITIVE = (2.0**-20, 0.25, 1.0, 2.5, 19.0, 25.0, 100.0)
POLYNOMIAL = ((-3.0, -1.0, -0.75, 0.0, 0.125, 0.5, 0.96875, 1.0, 2.5), (0.0, 1.0, 2.0, 3.0, 7.0, 12.0))
SELU = mpf("1.0507009873554804934193349852946"), mpf("1.6732632423543772848170429916717")
CHEBYSHEV = {
    "t": lambda x, n: mp.chebyt(n, x),
    "u": lambda x, n: mp.chebyu(n, x),
    "v": lambda x, n: mp.chebyu(n, x) - (mp.chebyu(n - 1, x) if n else 0),
    "w": lambda x, n: mp.chebyu(n, x) + (mp.chebyu(n - 1, x) if n else 0),
}


def polynomial(function):
    """Its degree is a whole number, and has no slope."""
    return Oracle(lambda x, n: function(x, int(n)) if n == int(n) else mp.nan, 2, points=POLYNOMIAL)


def gelu(x):
    return x * ndtr(x)


def mish(x):
    return x * mp.tanh(softplus(x))


def fast_gelu(x):
    return x * sigmoid(mpf("1.702") * x)


# By the names of one function, in lower case and without underscores. A full dumped name goes before those.
_ORACLES = {
    **{
        f"{name} arc{name[1:]}": Oracle(getattr(mp, name))
        for name in ("acos", "acosh", "asin", "asinh", "atan", "atanh")
    },
    **{name: Oracle(getattr(mp, name)) for name in ("cos", "cosh", "exp", "expm1", "log1p", "sin", "sinh", "sqrt")},
    **{name: Oracle(getattr(mp, name)) for name in ("ceil", "erf", "floor", "log", "log10", "tan", "tanh")},
    "abs absolute": Oracle(abs),
    "angle": Oracle(lambda x: mp.pi if x < 0 else 0),
    "deg2rad": Oracle(mp.radians),
    "rad2deg": Oracle(mp.degrees),
    "exp2": Oracle(lambda x: mp.exp(x * mp.ln2)),
    "log2": Oracle(lambda x: mp.log(x) / mp.ln2),
    "fix trunc": Oracle(trunc),
    "frac": Oracle(lambda x: x - trunc(x) if abs(x) < NEAR else mp.nan),
    "round": Oracle(mp.nint),
    "sgn sign": Oracle(mp.sign, points=((*MODERATE, -0.0, math.inf, -math.inf),)),
    "neg negative": Oracle(operator.neg),
    "inv reciprocal": Oracle(lambda x: 1 / x),
    "rsqrt": Oracle(lambda x: 1 / mp.sqrt(x)),
    "square": Oracle(lambda x: x * x),
    "sinc": Oracle(mp.sincpi),
    "logit": Oracle(lambda x: mp.log(x) - mp.log1p(-x) if 0 <= x <= 1 else mp.nan),
    # Activations
    "expit sigmoid": Oracle(sigmoid),
    "logsigmoid": Oracle(lambda x: -softplus(-x)),
    "softplus": Oracle(lambda x: x if x > 20 else softplus(x)),  # the documented threshold
    "softsign": Oracle(lambda x: x / (1 + abs(x))),
    "tanhshrink": Oracle(lambda x: x - mp.tanh(x) if abs(x) > 1e-15 else x**3 / 3),
    "relu": Oracle(lambda x: max(x, 0)),
    "relu6": Oracle(lambda x: clamp(x, 0, 6)),
    "hardtanh": Oracle(lambda x: clamp(x, -1, 1)),
    "hardsigmoid hsigmoid": Oracle(lambda x: clamp(x + 3, 0, 6) / mpf(6)),
    "hardswish hswish": Oracle(lambda x: x * clamp(x + 3, 0, 6) / 6),
    "hardshrink hshrink": Oracle(lambda x: x if abs(x) > 0.5 else 0),
    "softshrink": Oracle(lambda x: x - clamp(x, -0.5, 0.5)),
    "threshold": Oracle(lambda x: x if x > 0.25 else 7, call=given(0.25, 7)),
    "leakyrelu": Oracle(lambda x: x if x > 0 else x / 8, call=given(0.125)),
    "prelu": binary(
        lambda x, weight: x if x > 0 else x * weight,
        points=(MODERATE, FEW),
        call=lambda f, x, weight: f(x[None], weight)[0],
    ),
    "celu elu": Oracle(elu),
    "selu": Oracle(lambda x: SELU[0] * elu(x, SELU[1])),
    "silu": Oracle(lambda x: x * sigmoid(x)),
    "mish": Oracle(mish),
    "gelu": [Oracle(gelu), Oracle(gelu_tanh, call=given(approximate="tanh"))],
    "Primitive.GeLU": Oracle(gelu_tanh),
    "fastgelu": Oracle(fast_gelu),
    "gelubackward": backward_of(gelu),
    "fastgelubackward": backward_of(fast_gelu),
    "mishbackward": backward_of(mish),
    # Special functions
    "erfc": Oracle(erfc),
    "erfcx": Oracle(lambda x: mp.exp(x * x) * erfc(x) if x < 1e20 else 1 / x / mp.sqrt(mp.pi)),
    "erfinv": Oracle(lambda x: mp.erfinv(x) if abs(x) <= 1 else mp.nan),
    "ndtr": Oracle(ndtr),
    "logndtr": Oracle(lambda x: mp.log(ndtr(x)) if x < 0 else mp.log1p(-ndtr(-x))),
    "ndtri": Oracle(ndtri),
    "entr": Oracle(lambda x: -x * mp.log(x) if x > 0 else 0 if x == 0 else -mp.inf),
    "gammaln lgamma": Oracle(lgamma),
    "polygamma": [Oracle(partial(polygamma, n), call=lambda f, x, n=n: f(n, x)) for n in range(3)],
    "Tensor.polygamma Tensor.polygamma_": [Oracle(partial(polygamma, n), call=given(n)) for n in range(3)],
    "digamma psi": Oracle(partial(polygamma, 0)),
    "mvlgamma multigammaln": Oracle(
        lambda x: lgamma(x) + lgamma(x - 0.5) + mp.log(mp.pi) / 2, points=(POSITIVE[2:],), call=given(2)
    ),
    "besseli0 i0 modifiedbesseli0": Oracle(partial(mp.besseli, 0)),
    "besseli1 i1 modifiedbesseli1": Oracle(lambda x: mp.sign(x) * mp.besseli(1, abs(x))),
    "besseli0e i0e": Oracle(lambda x: mp.besseli(0, abs(x)) * mp.exp(-abs(x))),
    "besseli1e i1e": Oracle(lambda x: mp.sign(x) * mp.besseli(1, abs(x)) * mp.exp(-abs(x))),
    "besselj0": Oracle(partial(mp.besselj, 0), accuracy=1e-9),
    "besselj1": Oracle(partial(mp.besselj, 1), accuracy=1e-9),
    "bessely0": Oracle(real_only(partial(mp.bessely, 0)), accuracy=1e-9),
    "bessely1": Oracle(real_only(partial(mp.bessely, 1)), accuracy=1e-9),
    "besselk0 modifiedbesselk0": Oracle(real_only(partial(mp.besselk, 0))),
    "besselk1 modifiedbesselk1": Oracle(real_only(partial(mp.besselk, 1))),
    "besselk0e scaledmodifiedbesselk0": Oracle(real_only(lambda x: mp.besselk(0, x) * mp.exp(x))),
    "besselk1e scaledmodifiedbesselk1": Oracle(real_only(lambda x: mp.besselk(1, x) * mp.exp(x))),
    "sphericalbesselj0": Oracle(mp.sinc),
    "airyai": Oracle(mp.airyai, points=((*MODERATE, 80.0, 500.0, math.inf),), accuracy=1e-7),
    "gammainc igamma": Oracle(lower_gamma, 2, (POSITIVE, POSITIVE), accuracy=1e-6),
    "gammaincc igammac": Oracle(lambda a, x: 1 - lower_gamma(a, x), 2, (POSITIVE, POSITIVE[:-1]), accuracy=1e-6),
    "zeta": Oracle(mp.zeta, 2, points=((1.0625, 2.0, 3.5, 19.0), POSITIVE)),
    **{f"chebyshevpolynomial{kind}": polynomial(function) for kind, function in CHEBYSHEV.items()},
    **{
        f"shiftedchebyshevpolynomial{kind}": polynomial(lambda x, n, function=function: function(2 * x - 1, n))
        for kind, function in CHEBYSHEV.items()
    },
    "hermitepolynomialh": polynomial(lambda x, n: mp.hermite(n, x)),
    "hermitepolynomialhe": polynomial(lambda x, n: mp.hermite(n, x / mp.sqrt(2)) / mp.sqrt(2) ** n),
    "laguerrepolynomiall": polynomial(lambda x, n: mp.laguerre(n, 0, x, zeroprec=400)),
    "legendrepolynomialp": polynomial(lambda x, n: mp.legendre(n, x)),
    # Of two or three arguments
    "add assignadd biasadd": binary(operator.add),
    "sub subtract assignsub": binary(operator.sub),
    "rsub": binary(lambda x, y: y - x),
    "mul muls multiply": binary(operator.mul),
    "div divide divmod divs realdiv truediv truedivide": binary(operator.truediv),
    "divnonan": binary(lambda x, y: x / y if y else 0, points=(FEW, FEW)),
    "xdivy": binary(lambda x, y: x / y, points=(NOT_ZERO, FEW)),
    "floordiv floordivide": binary(lambda x, y: mp.floor(x / y), points=STEPS),
    "truncatediv": binary(lambda x, y: trunc(x / y), points=STEPS),
    "floormod remainder mod": binary(lambda x, y: x - y * mp.floor(x / y), points=STEPS),
    "fmod truncatemod Primitive.Mod": binary(lambda x, y: x - y * trunc(x / y), points=STEPS),
    "pow floatpower": binary(power),
    "arctan2 atan2": binary(mp.atan2, points=(NOT_ZERO, NOT_ZERO)),
    "copysign": binary(lambda x, y: abs(x) * mp.sign(y), points=(NOT_ZERO, NOT_ZERO)),
    "ldexp": [
        binary(lambda x, y: x * 2**y, points=(NOT_ZERO, FEW)),
        binary(lambda x, y: x * 2**y, points=((2.0**-100, *NOT_ZERO), (-200, -2, -1, 0, 3, 140))),
    ],
    "hypot": binary(mp.hypot),
    "logaddexp": binary(lambda x, y: max(x, y) + softplus(-abs(x - y))),
    "logaddexp2": binary(lambda x, y: max(x, y) + softplus(-abs(x - y) * mp.ln2) / mp.ln2),
    "xlogy": binary(lambda x, y: x * mp.log(y) if x else 0, points=(FEW, (0.0, *POSITIVE, math.inf))),
    "xlog1py": binary(lambda x, y: x * mp.log1p(y) if x else 0, points=(FEW, (-1.0, 0.0, *POSITIVE, math.inf))),
    "max maximum clampmin": binary(max),
    "min minimum clampmax": binary(min),
    "addrelu": binary(lambda x, y: max(x + y, 0)),
    "squareddifference": binary(lambda x, y: (x - y) ** 2),
    "clamp clip clipbyvalue": Oracle(lambda x: clamp(x, -0.5, 2), call=given(-0.5, 2)),
    "glu": binary(lambda x, gate: x * sigmoid(gate), points=(FEW, GATES), call=halves),
    "swiglu": binary(lambda gate, x: x * gate * sigmoid(gate), points=(GATES, FEW), call=halves),
    "geglu": binary(lambda x, gate: x * gelu_tanh(gate), points=(FEW, GATES), call=halves),
    "gelumul": binary(lambda gate, x: x * gelu(gate), points=(GATES, FEW), call=halves),
    "addcmul": Oracle(lambda x, y, z: x + y * z, 3, (FEW,) * 3),
    "addcdiv": Oracle(lambda x, y, z: x + y / z, 3, (FEW,) * 3),
    "lerp": Oracle(lambda x, y, weight: x + weight * (y - x), 3, (FEW, (*FEW, math.inf), (0.25, 0.75))),
}


def plain(function, arity=1, **how):
    return PlainOracle(function, arity, **how)


def whole(function, arity=2, right=(-(2**40), -7, -1, 0, 1, 6, 2**53 + 1)):
    return plain(function, arity, points=((-(2**53) - 1, -9, -1, 0, 1, 12, 2**31 + 5), right)[:arity])


def ignoring_nan(pick):
    return plain(lambda x, y: pick((number for number in (x, y) if number == number), default=math.nan), 2)


SHIFTS = (0, 1, 5, 9)
_PLAIN_ORACLES = {
    **{name: plain(getattr(math, name)) for name in ("isfinite", "isinf", "isnan")},
    "arctan2 atan2": plain(math.atan2, 2),
    "copysign": plain(math.copysign, 2),
    "ldexp": plain(math.ldexp, 2, points=((0.0, *NOT_ZERO), (-2000, -2, 0, 3))),
    "isneginf": plain(lambda x: x == -math.inf),
    "isposinf": plain(lambda x: x == math.inf),
    "signbit": plain(lambda x: math.copysign(1, x) < 0),
    "frexp": plain(lambda x: math.frexp(x)[0]),
    "nextafter": plain(
        lambda x, y: (y > x) - (y < x), 2, points=(FEW, FEW), call=lambda f, x, y: f(x.clone(), y).sub(x).sign()
    ),
    "nantonum": plain(lambda x: 1 if x != x else {math.inf: 2, -math.inf: 3}.get(x, x), call=given(1.0, 2.0, 3.0)),
    "heaviside": plain(lambda x, y: y if x == 0 else x > 0, 2, points=((*FEW, -0.0, math.inf), FEW)),
    "polar": plain(lambda r, angle: r * math.sin(angle), 2, points=(FEW, MODERATE), call=lambda f, *xs: f(*xs).imag),
    "xdivy": plain(lambda x, y: 0, 2, points=((0.0,), FEW)),
    "fmax": ignoring_nan(max),
    "fmin": ignoring_nan(min),
    "eq Functional.equal Primitive.Equal Tensor.equal": plain(operator.eq, 2),
    "ne notequal": plain(operator.ne, 2),
    "ge greaterequal": plain(operator.ge, 2),
    "gt greater": plain(operator.gt, 2),
    "le lessequal": plain(operator.le, 2),
    "lt less": plain(operator.lt, 2),
    "isclose": plain(lambda x, y: x == y or abs(x - y) <= 1e-8 + 1e-5 * abs(y) < math.inf, 2),
    "approximateequal": plain(lambda x, y: abs(x - y) < 1e-5, 2),
    "logicalnot Tensor.__invert__": plain(operator.not_),
    "logicaland": plain(lambda x, y: bool(x and y), 2),
    "logicalor": plain(lambda x, y: bool(x or y), 2),
    "logicalxor": plain(lambda x, y: bool(x) != bool(y), 2),
    "and bitwiseand": whole(operator.and_),
    "or bitwiseor": whole(operator.or_),
    "xor bitwisexor": whole(operator.xor),
    "invert bitwisenot": whole(operator.invert, 1),
    "lshift bitwiseleftshift": whole(operator.lshift, right=SHIFTS),
    "rshift bitwiserightshift": whole(operator.rshift, right=SHIFTS),
    "populationcount": whole(lambda x: (x % 2**64).bit_count(), 1),
    "pow": plain(operator.pow, 2, points=((-3, -1, 0, 1, 2, 7), (0, 1, 2, 21))),
    "gcd": whole(math.gcd),
    "lcm": whole(math.lcm, right=(-7, 0, 1, 6)),
    "floordiv floordivide": whole(operator.floordiv, right=(-7, -1, 1, 6)),
    "floormod remainder mod": whole(operator.mod, right=(-7, -1, 1, 6)),
    "fmod truncatemod Primitive.Mod": whole(lambda x, y: abs(x) % abs(y) * (-1 if x < 0 else 1), right=(-7, 1, 6)),
}
ORACLES = defaultdict(list)
for names, oracle in (*_ORACLES.items(), *_PLAIN_ORACLES.items()):
    for name in names.split():
        ORACLES[name] += oracle if isinstance(oracle, list) else [oracle]
