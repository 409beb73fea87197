"""What to monitor, in the keys of msprobe's monitor configuration."""

import os
import re
import warnings
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from checker.dump.files import read_json
from checker.errors import InputError, OptionError

Op = Literal["min", "max", "mean", "norm", "zeros", "nans"]

_DEFAULT_SWITCHES = ("xy_distribution", "wg_distribution", "param_distribution", "mv_distribution")
_NOT_RECORDED = ("ur_distribution", "mg_direction", "cc_distribution", "print_struct", "stack_info", "append_output")
_NEEDLESS = ("step_count_per_record", "squash_name")
_SQUASHED = re.compile(r"^(\d+:).*\.(?=layers?\.|embeddings?\.|final|output|norm)")  # msprobe's short names


class _Model(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Threshold(_Model):
    threshold: float | None = Field(default=None, ge=0)


class Rule(_Model):
    rule_name: Literal["AnomalyNan", "AnomalyTurbulence"]
    args: Threshold = Threshold()


class Alerts(_Model):
    rules: list[Rule] = []
    dump: bool = True  # alerts are always written


class Config(_Model):
    enabled: bool = True
    dynamic_on: bool = False
    start_step: int = Field(0, ge=0)
    step_interval: int = Field(1, ge=1)
    collect_times: int = Field(100_000_000, ge=0)
    module_ranks: list[int] = []
    targets: dict[str, Any] | list[str] = []
    xy_distribution: bool = False
    all_xy: bool = False
    forward_only: bool = False
    backward_only: bool = False
    wg_distribution: bool = False
    monitor_mbs_grad: bool = False
    param_distribution: bool = False
    mv_distribution: bool = False
    recording_l2_features: bool = False
    l2_targets: dict[Literal["attention_hook", "linear_hook"], list[str]] = {}
    sa_order: Literal["s,b,h,d", "b,s,h,d", "b,h,s,d"] = "s,b,h,d"
    causal: bool = True
    ops: list[Op] = ["min", "max", "mean", "norm", "zeros", "nans"]
    eps: float = Field(1e-8, ge=0)
    format: list[Literal["csv", "tensorboard"]] = ["csv"]
    ndigits: int = Field(6, ge=1, le=17)
    alert: Alerts = Alerts()

    @field_validator("format", "ops", mode="before")
    @classmethod
    def _words(cls, value: Any) -> Any:
        words = [value] if isinstance(value, str) else value
        return [str(word).strip().lower() for word in words] if isinstance(words, list | tuple) else value

    @field_validator("ops")
    @classmethod
    def _at_least_norm(cls, ops: list[str]) -> list[str]:
        return ops or ["norm"]

    @field_validator("sa_order", mode="before")
    @classmethod
    def _without_spaces(cls, value: Any) -> str:
        return str(value).replace(" ", "")

    @property
    def is_on(self) -> bool:
        return self.enabled and (self.dynamic_on or os.getenv("DYNAMIC_MONITOR", "").lower() != "true")


def parse(keys: dict[str, Any]) -> Config:
    keys = {key: value for key, value in keys.items() if key not in _NEEDLESS}
    for key in _NOT_RECORDED:
        value = keys.pop(key, None)
        is_asked_for = value.get("enable") if isinstance(value, dict) else value
        if is_asked_for:
            warnings.warn(f"The monitor does not support msprobe's {key}, and goes on without it.", stacklevel=2)
    if keys.keys().isdisjoint((*_DEFAULT_SWITCHES, "recording_l2_features")):
        keys |= dict.fromkeys(_DEFAULT_SWITCHES, True)
    try:
        return Config(**keys)
    except ValidationError as error:
        causes = "; ".join(f"{'.'.join(map(str, one['loc']))}: {one['msg']}" for one in error.errors())
        raise OptionError(f"the monitor's configuration is not valid. {causes}") from None


def read_keys(path: Path) -> dict[str, Any]:
    try:
        keys = read_json(path, "a JSON object")
    except InputError as error:
        raise OptionError(f"cannot read the monitor's configuration: {error}") from None
    if not isinstance(keys, dict):
        raise OptionError(f"the monitor's configuration {path} must hold a JSON object")
    return keys


def is_selected(name: str, targets: Any, *, inside: bool = True) -> bool:
    """`name` is `{chunk}:{path}`. A target is a path or msprobe's short form of it, with or without the chunk."""
    wanted = {re.sub(r"^(\d+:)?(module\.)*", r"\1", target).rstrip(".") for target in targets} | set(targets)
    forms = [name, _SQUASHED.sub(r"\1", name)]
    forms += [form.partition(":")[2] for form in forms]
    return any(form == target or (inside and form.startswith(f"{target}.")) for form in forms for target in wanted)
