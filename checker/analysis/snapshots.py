"""The snapshot file: `checker.snapshot` writes it and `apicheck config` reads it."""

import hashlib
import re
from pathlib import Path

from pydantic import BaseModel, ValidationError

from checker.devices.host import KERNEL_VARIABLES
from checker.dump.files import read_json
from checker.errors import InputError

FORMAT = "apicheck snapshot"
VERSION = 1
MAX_BYTES = 512 << 20

# In place of a value:
SECRET = "(secret)"
UNREAD = "(not read)"  # an object of which only the class is known
HIDDEN = re.compile(r"\(hidden [0-9a-f]{3}\)")
# The names of the digests of what has no name of its own:
OTHER_WORDS = "other words"  # of the command line
OTHER_TEXT = "other text"  # of a script
WHOLE_FILE = "whole file"  # that cannot be parsed

# Tensors that a model computes from its settings. One port keeps them as buffers, another as attributes or not at all.
COMPUTED_TENSORS = ("inv_freq", "cos_cached", "sin_cached", "freqs_cis", "position_ids", "causal_mask")

# The variables that are known to change results, and which ones mean the same on a GPU.
NUMERIC_VARIABLES = frozenset(KERNEL_VARIABLES).union(
    """HCCL_DETERMINISTIC HCCL_ALGO HCCL_OP_EXPANSION_MODE HCCL_INTRA_ROCE_ENABLE HCCL_INTRA_PCIE_ENABLE
    LCCL_DETERMINISTIC ATB_LLM_LCOC_ENABLE ASCEND_LAUNCH_BLOCKING NCCL_DETERMINISTIC NCCL_ALGO NCCL_PROTO
    CUDA_LAUNCH_BLOCKING NVTE_ALLOW_NONDETERMINISTIC_ALGO NVTE_FLASH_ATTN NVTE_FUSED_ATTN""".split()  # noqa: SIM905
)
GPU_VARIABLES = {
    "NCCL_DETERMINISTIC": "HCCL_DETERMINISTIC",
    "NCCL_ALGO": "HCCL_ALGO",
    "CUDA_LAUNCH_BLOCKING": "ASCEND_LAUNCH_BLOCKING",
    "CUDA_VISIBLE_DEVICES": "ASCEND_RT_VISIBLE_DEVICES",
}


def fingerprint(text: str) -> str:
    """Twelve bits: enough to tell that two texts differ, and too few to confirm a guess at one."""
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:3]


def hidden(text: str) -> str:
    return f"(hidden {fingerprint(text)})"


class Tensor(BaseModel):
    shape: list[int]
    dtype: str
    digest: str
    mean: float
    norm: float


class RandomSite(BaseModel, frozen=True):
    api: str
    file: str
    function: str
    line: int
    code: str
    count: int


class Rank(BaseModel):
    environment: dict[str, str]
    packages: dict[str, str]
    switches: dict[str, str]
    hyperparameters: dict[str, dict[str, str]]  # by source
    # Likewise, but what release 0.1.0 passed over. It is kept apart, to be left out beside a snapshot of that release.
    further: dict[str, dict[str, str]] | None = None
    layers: dict[str, str]
    weights: dict[str, Tensor]
    batches: dict[str, Tensor]
    random: list[RandomSite]


class SnapshotFile(BaseModel):
    world_size: int
    ranks: dict[int, Rank]


def read_snapshot(path: Path) -> SnapshotFile:
    content = read_json(path, "a snapshot from checker.snapshot", MAX_BYTES)
    if not isinstance(content, dict) or content.get("format") != FORMAT or not isinstance(content.get("version"), int):
        raise InputError(f"{path} is not a snapshot from checker.snapshot")
    if content["version"] > VERSION:
        raise InputError(f"{path} is a snapshot of version {content['version']}; upgrade apicheck to read it")
    try:
        return SnapshotFile.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{path} is damaged at {'.'.join(map(str, first['loc']))}: {first['msg']}") from None
