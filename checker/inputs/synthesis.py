"""Makes a tensor that has the statistics of a dumped one."""

import math

import numpy as np
import torch

from checker.dump.masks import MASK_LEVEL
from checker.dump.model import TensorSpec
from checker.inputs.files import torch_dtype
from checker.scoring.blocks import bits

POOL = 1 << 16  # a larger tensor picks its elements from this many values, which is far quicker than drawing each

Steps = list[float]  # as shares of the range


def synthesise(spec: TensorSpec, seed: tuple[int, ...]) -> torch.Tensor:
    dtype, count = torch_dtype(spec.dtype), math.prod(spec.shape)
    random = np.random.Generator(np.random.SFC64(seed))
    if count == 0:
        return torch.empty(spec.shape, dtype=dtype)
    if dtype.is_complex:  # the statistics are those of the modulus
        modulus = _floats(spec, torch.float64, count, random).abs()
        return torch.polar(modulus, torch.from_numpy(random.uniform(-math.pi, math.pi, spec.shape))).to(dtype)
    return (_floats if dtype.is_floating_point else _integers)(spec, dtype, count, random)


def _integers(spec: TensorSpec, dtype: torch.dtype, count: int, random: np.random.Generator) -> torch.Tensor:
    least, most = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, min(torch.iinfo(dtype).max, 2**63 - 1))
    low, high = sorted(
        default if bound is None or not math.isfinite(bound) else max(least, min(most, int(bound)))
        for bound, default in ((spec.min, 0), (spec.max, 1))
    )
    if high == low + 1 and spec.mean is not None:
        pool = np.where(random.random(min(count, POOL)) < spec.mean - low, high, low)
    else:
        pool = random.integers(low, high, min(count, POOL), endpoint=True)
    values = _fill(torch.from_numpy(pool).to(dtype), count, random)
    return _plant(values, bits(torch.tensor([high, low]).to(dtype)), random).reshape(spec.shape)


def _floats(spec: TensorSpec, dtype: torch.dtype, count: int, random: np.random.Generator) -> torch.Tensor:
    largest = torch.finfo(dtype).max
    low, high = (default if bound is None else float(bound) for bound, default in ((spec.min, -1.0), (spec.max, 1.0)))
    if low == high or (count == 1 and math.isnan(high)):
        return torch.full(spec.shape, high, dtype=torch.float64).to(dtype)
    masked = _is_masked(spec, low, high, largest, count)
    specials = [] if masked else [bound for bound in (low, high) if not math.isfinite(bound)]
    if math.isnan(low) and math.isnan(high):  # a kernel that loses one NaN may well keep a second
        specials = [math.nan]
    fill, mean, deviation = low, *_moments(spec, count)
    if masked or specials:
        low, high = _finite_range(spec, -math.inf if masked else low, high)
        mean = deviation = math.nan
    low, high = sorted(max(-largest, min(largest, bound)) for bound in (low, high))
    steps = _steps(min(count // 256, 32))
    size = max(abs(low), abs(high)) or 1.0  # work at unit size, where nothing overflows
    span, drawn = high / size - low / size, min(count, POOL)
    unit = np.zeros(drawn)
    if span:
        unit, steps = _unit_values((mean / size - low / size) / span, deviation / size / span, steps, count, random)
    shares = np.concatenate([unit, [0.0] * len(specials) + steps])
    values = shares * high
    values += np.subtract(1, shares, out=shares) * low
    np.minimum(np.maximum(values, low, out=values), high, out=values)
    values[drawn : drawn + len(specials)] = specials
    pool = torch.from_numpy(values).to(dtype)
    if masked:
        return _mask(_fill(pool, count, random).reshape(spec.shape), fill, high)
    return _plant(_fill(pool, count, random), bits(pool)[drawn:], random).reshape(spec.shape)


def _steps(between: int) -> Steps:
    """The extremes and a few steps between them, so that no part of the range goes untried."""
    return [1.0, 0.0, *(step / (between + 1) for step in range(1, between + 1))]


def _moments(spec: TensorSpec, count: int) -> tuple[float, float]:
    """The mean and standard deviation; NaN where they are unknown."""
    mean = spec.mean if spec.mean is not None and math.isfinite(spec.mean) else math.nan
    if spec.norm is None or not math.isfinite(spec.norm):
        return mean, math.nan
    rms = abs(spec.norm) / math.sqrt(count)
    return mean, math.sqrt(rms - abs(mean)) * math.sqrt(rms + abs(mean)) if rms > abs(mean) else math.nan


def _unit_values(
    mean: float, deviation: float, steps: Steps, count: int, random: np.random.Generator
) -> tuple[np.ndarray, Steps]:
    """Values near [0, 1] that have these moments once the steps are planted among them, and those steps."""
    size = min(count, POOL)
    if not 0 < mean < 1 or count <= len(steps):
        return random.random(size), steps
    if math.isnan(deviation):
        deviation = min(mean, 1 - mean) / 2
    if deviation**2 >= 0.995 * mean * (1 - mean):  # only the two extremes occur
        return (random.random(size) < mean).astype(np.float64), steps[:2]
    if sum((step - mean) ** 2 for step in steps) > deviation**2 * count / 2:
        steps = steps[:2]
    rest = count - len(steps)
    rest_mean = min(max((mean * count - sum(steps)) / rest, 1e-12), 1 - 1e-12)
    variance = ((deviation**2 + mean**2) * count - sum(step**2 for step in steps)) / rest - rest_mean**2
    widest = rest_mean * (1 - rest_mean)
    variance = min(max(variance, deviation**2 / 100, 1e-30), 0.99 * widest)
    if 3 * math.sqrt(variance) < min(rest_mean, 1 - rest_mean):
        values = random.standard_normal(size)
    else:
        concentration = widest / variance - 1
        values = random.beta(rest_mean * concentration, (1 - rest_mean) * concentration, size)
    values -= values.sum() / size
    if squares := np.einsum("i,i", values, values):
        values *= math.sqrt(variance * size / squares)
        values += rest_mean
        return values, steps
    return np.full(size, rest_mean), steps


def _is_masked(spec: TensorSpec, low: float, high: float, largest: float, count: int) -> bool:
    """Whether the minimum is a fill value, as in an attention mask or in masked scores."""
    if not math.isfinite(high) or count == 1:
        return False
    if low <= -0.99 * largest:
        return high < 0.5 * largest
    mean, deviation = _moments(spec, count)
    return (
        low <= MASK_LEVEL
        and abs(high) < -low / 100
        and math.hypot(mean, deviation) >= 0.99 * math.sqrt(abs(low * mean))
    )


def _finite_range(spec: TensorSpec, low: float, high: float) -> tuple[float, float]:
    if spec.finite_range and all(map(math.isfinite, spec.finite_range)):
        return spec.finite_range
    if math.isfinite(high):
        return -high if high >= 0 else 2 * high, high
    if math.isfinite(low):
        return low, -low if low < 0 else 2 * low + 1
    return -1.0, 1.0


def _mask(values: torch.Tensor, fill: float, high: float) -> torch.Tensor:
    """A causal pattern, so that every row keeps an element."""
    rows, width = (1, *values.shape)[-2:]
    if width == 1:
        hidden = torch.arange(values.numel()).reshape(values.shape) >= (values.numel() + 1) // 2
    else:
        last_kept = torch.arange(rows)[:, None] * width // rows if rows > 1 else torch.tensor((width - 1) * 3 // 4)
        hidden = torch.arange(width) > last_kept
    values.view(-1)[0] = high
    return values.where(~hidden, torch.tensor(fill, dtype=torch.float64).to(values.dtype))


def _fill(pool: torch.Tensor, count: int, random: np.random.Generator) -> torch.Tensor:
    """From the start of the pool."""
    if count <= POOL:
        return pool[:count].clone()
    values = torch.empty(count, dtype=pool.dtype)
    source, target = bits(pool), bits(values)
    for start in range(0, count, POOL):
        piece = target[start : start + POOL]
        picks = random.bit_generator.random_raw(POOL // 4).view(np.uint16)[: len(piece)]
        np.take(source, picks, out=piece, mode="wrap")
    return values


def _plant(values: torch.Tensor, planted: np.ndarray, random: np.random.Generator) -> torch.Tensor:
    target = bits(values)
    planted = planted[: len(target)]
    target[random.choice(len(target), len(planted), replace=False)] = planted
    return values
