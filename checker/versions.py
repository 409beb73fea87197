"""The torch that apicheck needs. pip does not check it, so that it never replaces a training environment's."""

import re
from importlib.metadata import PackageNotFoundError, version

from checker.errors import DeviceError

OLDEST_TORCH = (2, 6)


def require_supported_torch() -> None:
    try:
        installed = version("torch")
    except PackageNotFoundError:  # a build that is merely on the path
        return
    if tuple(map(int, re.findall(r"\d+", installed)[:2])) < OLDEST_TORCH:
        raise DeviceError(
            f"apicheck needs torch {'.'.join(map(str, OLDEST_TORCH))} or later, and this environment has {installed}. "
            "Leave it as it is, and install apicheck in an environment of its own, as the README says for Ascend. "
            "It reads the dumps that msprobe makes with any version."
        )
