"""The snapshot file: `checker.snapshot` writes it and `apicheck config` reads it."""

from pathlib import Path

from pydantic import BaseModel, ValidationError

from checker.devices.host import KERNEL_VARIABLES
from checker.dump.files import read_json
from checker.errors import InputError

FORMAT = "apicheck snapshot"
VERSION = 1
MAX_BYTES = 512 << 20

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
