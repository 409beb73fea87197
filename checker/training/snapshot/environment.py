"""Environment variables, package versions and the frameworks' switches."""

import os
import platform
import re
import sys
from importlib import metadata
from typing import Any

from checker.analysis.snapshots import NUMERIC_VARIABLES
from checker.devices.host import cann_versions
from checker.frameworks import imported
from checker.training.snapshot.secrets import Censor, is_secret

# No variable outside these is read.
_FAMILIES = re.compile(
    r"(ACL|ACLNN|ASCEND|ATB|HCCL|LCCL|NPU|MS|CUDA|CUBLAS|CUDNN|NCCL|NVTE|TORCH|TORCHINDUCTOR|PYTORCH|OMP|MKL|DNNL|ONEDNN)_"
    r"|(TASK_QUEUE|COMBINED)_ENABLE$|MULTI_STREAM_MEMORY_REUSE$|TE_PARALLEL_COMPILER$|PYTHONHASHSEED$"
)
_READABLE = re.compile(r"_(CONF|CONFIG|MODE|HOME)$")
_LISTS = re.compile(r"_(ALLOC_CONF|ALGO|PROTO|PATH)$")  # in any other, `a:b` may be a user and a password


def variables(censor: Censor) -> dict[str, str]:
    found = {}
    for name, value in sorted(os.environ.items()):
        if (name in NUMERIC_VARIABLES or _FAMILIES.match(name)) and not is_secret(name):
            is_list = name in NUMERIC_VARIABLES or bool(_LISTS.search(name))
            is_descriptive, also = is_list or bool(_READABLE.search(name)), ":;" if is_list else ""
            found[censor.name(name)] = censor.value(name, value, is_descriptive=is_descriptive, also=also)
    return found


def packages() -> dict[str, str]:
    """Names and versions only, since where a package came from can be a URL with a token."""
    found: dict[str, str] = {}
    for distribution in metadata.distributions():
        fields = dict(re.findall(r"^(Name|Version): *(\S+)", _head(distribution), re.MULTILINE)[::-1])
        if len(fields) == 2:
            found.setdefault(re.sub(r"[-_.]+", "-", fields["Name"]).lower(), fields["Version"])
    # What is imported counts: a checkout on PYTHONPATH hides an installed copy.
    for name in ("numpy", "torch", "torch_npu", "mindspore", "transformers", "deepspeed", "megatron.core"):
        if version := getattr(sys.modules.get(name), "__version__", None):
            found[re.sub(r"[_.]", "-", name)] = str(version)
    return found | cann_versions() | {"python": platform.python_version()}


def _head(distribution: metadata.Distribution) -> str:
    """Parsing whole descriptions takes many times as long."""
    return (distribution.read_text("METADATA") or distribution.read_text("PKG-INFO") or "")[:2000]


def switches(framework: str | None) -> dict[str, Any]:
    """Of the model's framework, or without a model of all that are imported."""
    found: dict[str, Any] = {"machine": platform.machine()}
    names = [framework] if framework else [one.name for one in imported()]
    if "pytorch" in names:
        torch = sys.modules["torch"]
        found |= {
            "torch.initial_seed": torch.initial_seed(),
            "torch.default_dtype": torch.get_default_dtype(),
            "torch.deterministic_algorithms": torch.are_deterministic_algorithms_enabled(),
            "torch.num_threads": torch.get_num_threads(),
        }
        for path in _TORCH_SWITCHES:
            value: Any = torch
            try:
                for attribute in path.split("."):
                    value = getattr(value, attribute)
                found[f"torch.{path}"] = value
            except (AttributeError, RuntimeError):  # not in this build, or replaced by fp32_precision
                continue
    if "mindspore" in names or "mindtorch" in names:
        ms = sys.modules["mindspore"]
        found["mindspore.seed"] = ms.get_seed()
        found |= {f"mindspore.{key}": ms.get_context(key) for key in ("mode", "device_target", "deterministic")}
    return found


_TORCH_SWITCHES = (
    *(
        f"backends.cuda.matmul.allow_{kind}"
        for kind in ("tf32", "fp16_reduced_precision_reduction", "bf16_reduced_precision_reduction")
    ),
    *(f"backends.{kind}.fp32_precision" for kind in ("cuda.matmul", "cudnn.conv", "mkldnn.matmul")),
    *(f"backends.cudnn.{name}" for name in ("allow_tf32", "benchmark", "deterministic", "enabled")),
)
