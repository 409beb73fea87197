"""Builds the rig's libraries for the installed frameworks.

To use it from a shell: eval "$(python -m tests.rig.build FOLDER)"
"""

import re
import shlex
import shutil
import subprocess
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# `make test` installs it here, apart from the rest: `import torch` loads any torch_npu that it finds.
TORCH_NPU = Path(sys.prefix) / "torch-npu"
CANN_VERSION = "9.1.0"

# The frameworks load these by name. Each only links to libascendcl, which holds everything.
_OTHER_LIBRARIES = (
    *("acl_op_compiler", "acl_tdt_channel", "ascend_hal", "c_sec", "ge_runner", "graph", "hccl", "msprofiler"),
    *("nnopbase", "opapi", "platform", "runtime"),
)
# Optional in CANN. Where one exists, the frameworks rely on what it answers.
_LEFT_OUT = {
    "aclSetAclOpExecutorRepeatable",
    "aclrtGetDeviceInfo",
    "aclrtGetErrorVerbose",
    "aclrtPointerGetAttributes",
}
_CANN_NAME = re.compile(rb"\0((?:acl[a-z]*|rt|hal|Hccl|Msprof)[A-Z]\w+|_ZNK?2ge\w+)(?=\0)")
# MindSpore needs these to run a compiled graph.
_FOR_GRAPHS = {"InitHugeMemThreadLocal", "UnInitHugeMemThreadLocal", "ReleaseHugeMem"}
_PLAN = "GetWorkspaceSize"
# On x86-64 and aarch64, floats and other arguments travel apart. So a forwarded entry point can take any call's.
_STUBS = """
#include <stdarg.h>
int rig_call(const char*, const double*, const long*, va_list*);
#define IDLE(name) __attribute__((weak)) long name() { return 0; }
#define FORWARDED(name) __attribute__((weak)) int name( \\
    double a, double b, double c, double d, double e, double f, double g, double h, \\
    long s, long t, long u, long v, long w, long x, long y, long z, ...) { \\
  va_list more; \\
  va_start(more, z); \\
  return rig_call(#name, (double[]){a, b, c, d, e, f, g, h}, (long[]){s, t, u, v, w, x, y, z}, &more); \\
}
"""


def what_is_missing():
    """Why the rig cannot run on this machine, or None."""
    if sys.platform != "linux" or not shutil.which("g++"):
        return "the rig needs Linux and g++"
    if not (TORCH_NPU / "torch_npu").is_dir():
        return f"torch_npu is not in {TORCH_NPU}; `make test` installs it"
    if any(_folder_of("torch").glob("lib/libtorch_cuda*")):
        return f"torch_npu refuses to load beside the CUDA build of torch {version('torch')}"
    return None


def _folder_of(package):
    return Path(find_spec(package).origin).parent


def _entry_points():
    """Every name of CANN's that the frameworks' binaries link to or look up."""
    names = set()
    for package in (TORCH_NPU / "torch_npu", _folder_of("mindspore")):
        for binary in package.rglob("*.so*"):
            if re.search("ascend|npu", binary.name):
                names.update(name.decode() for name in _CANN_NAME.findall(binary.read_bytes()))
    kernels = {name.removesuffix(_PLAN) for name in names if name.startswith("aclnn")}
    return sorted((names | _FOR_GRAPHS | kernels | {kernel + _PLAN for kernel in kernels}) - _LEFT_OUT)


def build(folder):
    """Returns the environment variables under which both frameworks find two NPUs."""
    home = Path(folder).resolve() / "Ascend" / "latest"  # MindSpore looks for these two names
    libraries = home / "lib64"
    for part in ("lib64/driver", "opp", "compiler", "runtime"):
        (home / part).mkdir(parents=True, exist_ok=True)
    for part in ("opp", "compiler"):
        (home / part / "version.info").write_text(f"Version={CANN_VERSION}\n")

    stubs = [_STUBS]
    for name in _entry_points():
        stubs.append(f"FORWARDED({name})" if name.startswith(("aclnn", "aclopCompileAndExecute")) else f"IDLE({name})")
    (home / "stubs.c").write_text("\n".join(stubs))
    sources = ["-x", "c", home / "stubs.c", "-x", "c++", Path(__file__).with_name("runtime.cpp")]
    _link(libraries / "libascendcl.so", f'-DCANN_VERSION="{CANN_VERSION}"', *sources)
    _link(home / "empty.so", "-x", "c", "/dev/null", f"-L{libraries}", "-Wl,--no-as-needed", "-lascendcl")
    for name in _OTHER_LIBRARIES:
        shutil.copy(home / "empty.so", libraries / f"lib{name}.so")
    shutil.copy(home / "empty.so", libraries / "driver/libascend_hal.so")
    return {
        "ASCEND_HOME_PATH": str(home),
        "ASCEND_OPP_PATH": str(home / "opp"),
        "LD_LIBRARY_PATH": str(libraries),
        "RIG_DEVICE": f"cd {shlex.quote(str(ROOT))} && exec {shlex.quote(sys.executable)} -m tests.rig.device",
        "PYTHONPATH": f"{ROOT}:{TORCH_NPU}",
    }


def _link(library, *arguments):
    subprocess.run(["g++", "-shared", "-fPIC", "-w", "-o", library, *arguments], check=True)


if __name__ == "__main__":
    if missing := what_is_missing():
        sys.exit(missing)
    print("export", *(f"{name}={shlex.quote(value)}" for name, value in build(sys.argv[1]).items()))
