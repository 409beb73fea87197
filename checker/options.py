"""The settings of one check, shared by the command line, the service and the Python API."""

import re
from dataclasses import dataclass

from checker.errors import OptionError

TARGETS = ("mindspore", "pytorch")
STANDARDS = ("budget", "msprobe", "L0", "L1", "L2")
PROBES = ("layout", "values", "shapes")
_DEVICE = re.compile(r"cpu|(auto|npu|cuda)(:[0-9]{1,4}(,[0-9]{1,4})*)?")


@dataclass(frozen=True)
class Options:
    device: str = "auto"
    target: str | None = None  # None: the dump's own framework
    replay: bool = False
    merge: bool = True
    seed: int = 0
    standard: str = "budget"
    probe: str = "layout"  # a comma-separated list that adds to the layout probe, or "all" or "none"
    include: tuple[str, ...] = ()  # globs on a call's name, its API or its bare API name
    exclude: tuple[str, ...] = ()
    references: tuple[str, ...] = ()  # Python files that register users' own operators
    save_error_data: bool = False
    timeout: float | None = None  # seconds for one device call; None: by the case's size
    max_memory: float | None = None  # GiB for all workers together; None: by what is free
    workers: int | None = None
    ray: str | None = None
    strict: bool = False
    min_coverage: float = 0.9
    baseline: str | None = None

    def __post_init__(self) -> None:
        for name in ("include", "exclude", "references"):
            value = getattr(self, name)
            object.__setattr__(self, name, (value,) if isinstance(value, str) else tuple(map(str, value)))
        for name, valid, expected in (
            ("device", _DEVICE.fullmatch(self.device), "auto, cpu, npu, cuda, or a list such as npu:0,1"),
            ("device", len(set(self.device_ids)) == len(self.device_ids), "a list that names each device once"),
            ("target", self.target in (None, *TARGETS), " or ".join(TARGETS)),
            ("standard", self.standard in STANDARDS, "one of " + ", ".join(STANDARDS)),
            ("probe", self.probes <= set(PROBES), "all, none, or a list of " + ", ".join(PROBES)),
            ("seed", 0 <= self.seed < 2**63, "from 0 to 2^63 - 1"),
            ("timeout", self.timeout is None or 0 < self.timeout <= 1e6, "from 0 to 1,000,000 seconds"),
            ("max_memory", self.max_memory is None or 0 < self.max_memory <= 1e6, "a positive number of GiB"),
            ("workers", self.workers is None or 1 <= self.workers <= 1024, "from 1 to 1024"),
            ("min_coverage", 0 <= self.min_coverage <= 1, "from 0 to 1"),
        ):
            if not valid:
                raise OptionError(f"{name} must be {expected}, not {getattr(self, name)!r}")

    @property
    def probes(self) -> frozenset[str]:
        named = {"all": PROBES, "none": ()}.get(self.probe)
        return frozenset(("layout", *self.probe.split(",")) if named is None else named)

    @property
    def device_type(self) -> str:
        return self.device.partition(":")[0]

    @property
    def device_ids(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall("[0-9]{1,4}", self.device)))
