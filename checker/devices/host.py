"""What this machine has, found without importing a framework."""

import math
import os
import platform
import re
from contextlib import suppress
from pathlib import Path

import psutil

_NODES = {"npu": ("davinci[0-9]*", "ASCEND_RT_VISIBLE_DEVICES"), "cuda": ("nvidia[0-9]*", "CUDA_VISIBLE_DEVICES")}
# These change what a single kernel computes, or which one is chosen.
KERNEL_VARIABLES = (
    *("TORCH_NPU_USE_COMPATIBLE_IMPL", "TORCH_NPU_LEGACY_IMPL_LIST", "CLOSE_MATMUL_K_SHIFT"),
    *("ATB_MATMUL_SHUFFLE_K_ENABLE", "INF_NAN_MODE_ENABLE", "INF_NAN_MODE_FORCE_DISABLE"),
    *("MS_ASCEND_CHECK_OVERFLOW_MODE", "CUBLAS_WORKSPACE_CONFIG", "NVIDIA_TF32_OVERRIDE"),
    *("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "MKL_CBWR", "ONEDNN_DEFAULT_FPMATH_MODE", "ATEN_CPU_CAPABILITY"),
)
_CGROUP = Path("/sys/fs/cgroup")


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(errors="replace")
    return ""


def accelerator_for(framework: str) -> str | None:
    """The kind of accelerator that is present and that the framework could drive, usable or not."""
    for kind in ("npu", "cuda") if framework == "pytorch" else ("npu",):
        pattern, variable = _NODES[kind]
        if any(Path("/dev").glob(pattern)) and os.environ.get(variable) not in ("", "-1"):
            return kind
    return None


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = re.fullmatch(r"(\d+) (\d+)\n", _read(_CGROUP / "cpu.max"))
    return min(cores, math.ceil(int(quota[1]) / int(quota[2]))) if quota else cores


def usable_memory() -> int:
    limits = (_read(_CGROUP / name).strip() for name in ("memory.max", "memory/memory.limit_in_bytes"))
    return min([psutil.virtual_memory().available, *(int(limit) for limit in limits if limit.isdigit())])


def processor_name() -> str:
    named = re.search(r"model name\s*: (.+)", _read(Path("/proc/cpuinfo")))
    return named[1] if named else platform.machine()


def kernel_variables() -> dict[str, str]:
    return {name: os.environ[name] for name in KERNEL_VARIABLES if name in os.environ}


def cann_versions() -> dict[str, str]:
    """Of the toolkit that set_env.sh names, and of the driver."""
    toolkit = Path(os.environ.get("ASCEND_HOME_PATH", "/usr/local/Ascend/ascend-toolkit/latest"))
    files = {"cann": toolkit / "opp/version.info", "driver": Path("/usr/local/Ascend/driver/version.info")}
    found = {name: re.search(r"^Version=(\S+)", _read(path), re.M) for name, path in files.items()}
    return {name: version[1] for name, version in found.items() if version}
