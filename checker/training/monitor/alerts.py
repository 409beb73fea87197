"""Finds NaN, infinity and spikes in a step's rows."""

import math
import re
from typing import Any, NamedTuple

from checker.training.monitor.config import Config
from checker.training.monitor.measurements import Figures, Key, StepRows

DEFAULT_SPIKE = 9.0  # above the mean by this many times the mean
DEFAULT_WARM_UP = 5
MEAN_STEPS = 100  # older steps fade from the mean
OVERFLOW_STEPS = 20  # a loss scaler needs fewer to come down from 2^16
PER_STEP = 8  # for each rule; what follows them is their consequence

_PHASES = {"actv": 0, "attention": 0, "linear": 0, "actv_grad": 1, "grad_unreduced": 1}
_GRADIENTS = ("actv_grad", "grad_unreduced", "grad_reduced")


class Alert(NamedTuple):
    """Alerts sort from the earliest, also across ranks."""

    step: int
    phase: int  # 0 forward, 1 backward, 2 optimizer
    order: int
    rank: int
    rule: str  # "nan" or "spike"
    kind: str
    vpp_stage: int
    name: str
    micro_step: int | None
    message: str

    def __str__(self) -> str:
        return f"step {self.step}, rank {self.rank}, {self.name} ({self.kind}): {self.message}"


class Watch:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._means: dict[tuple[str, str], tuple[int, float]] = {}
        self._raised: set[tuple[str, str, str]] = set()  # a lasting fault is reported once
        self._overflows = 0

    def scan(self, step: int, rows: StepRows, config: Config, is_loss_scaled: bool) -> list[Alert]:
        thresholds = {rule.rule_name: rule.args.threshold for rule in config.alert.rules}
        faults = [(key, "nan", text) for key, row in rows if (text := _not_finite(key, row, thresholds))]
        self._overflows = self._overflows + 1 if faults else 0
        norms: dict[tuple[str, str], float] = {}
        for key, row in rows:
            if math.isfinite(norm := row.get("norm", math.nan)):
                norms[key.kind, key.name] = max(norm, norms.get((key.kind, key.name), 0.0))
                if text := self._spike(key, norm, thresholds.get("AnomalyTurbulence")):
                    faults.append((key, "spike", text))
        for series, norm in norms.items():
            steps, mean = self._means.get(series, (0, 0.0))
            self._means[series] = steps + 1, mean + (norm - mean) / min(steps + 1, MEAN_STEPS)
        if is_loss_scaled and 0 < self._overflows < OVERFLOW_STEPS:
            faults = [fault for fault in faults if fault[0].kind not in _GRADIENTS]
        alerts: dict[str, list[Alert]] = {"nan": [], "spike": []}
        for key, rule, text in faults:
            if (rule, key.kind, key.name) not in self._raised and len(alerts[rule]) < PER_STEP:
                chunk, _, name = key.name.partition(":")
                place = (step, _PHASES.get(key.kind, 2), key.order, self._rank)
                alerts[rule].append(Alert(*place, rule, key.kind, int(chunk), name, key.micro_step, text))
        self._raised = {(rule, key.kind, key.name) for key, rule, _ in faults}
        return sorted(alerts["nan"] + alerts["spike"], key=lambda alert: alert.order)

    def _spike(self, key: Key, norm: float, threshold: float | None) -> str:
        steps, mean = self._means.get((key.kind, key.name), (0, 0.0))
        if not mean or norm <= mean * (1 + (DEFAULT_SPIKE if threshold is None else threshold)):
            return ""
        # Weights and moments grow from zero, and inputs include masks.
        is_telling = key.kind in _GRADIENTS or (key.kind == "actv" and re.search(r"output(\.\d+)?$", key.name))
        if threshold is None and (steps < DEFAULT_WARM_UP or not is_telling):
            return ""
        return f"the norm is {norm:.4g}, {norm / mean:.3g} times its mean of {mean:.4g}"


def _not_finite(key: Key, row: Figures, thresholds: dict[Any, float | None]) -> str:
    if "min" in row:
        low, high = row["min"], row["max"]
    else:  # features: their sum is finite only if each is
        low = high = sum(row.values())
    if math.isnan(high):
        return "NaN"
    if low == -math.inf and key.kind == "actv":  # masks and masked logits hold it
        low = 0.0
    largest, limit = max(-low, high), thresholds.get("AnomalyNan")
    if largest == math.inf:
        return "infinity"
    return f"a magnitude of {largest:.4g}, over the limit of {limit:g}" if limit and largest > limit else ""
