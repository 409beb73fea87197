"""A process that has imported the frameworks and run nothing, from which workers are forked in milliseconds.

multiprocessing's own forkserver would import the caller's `__main__` and outlive a killed caller.
"""

import gc
import os
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import traceback
from contextlib import suppress
from enum import Enum
from importlib import import_module
from multiprocessing.connection import Connection

from checker.errors import DeviceError

_NUMBER = struct.Struct("q")
_FORK = 0  # any other request is the id of a worker to end
_DEFAULT_ENVIRONMENT = {
    "GLOG_v": "4",  # MindSpore logs every error that it also raises
    "OPENBLAS_NUM_THREADS": "1",  # NumPy's BLAS is not used, and starts a thread per core
    "GOMP_SPINCOUNT": "10000",  # idle threads would spin 30 times longer, on cores that others need
    "THP_MEM_ALLOC_ENABLE": "1",  # torch then asks for huge pages, which saves most page faults
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),  # keep the scorer's blocks from going back to the system each time
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
}
# Whatever the user's own environment says.
_FIXED_ENVIRONMENT = {
    "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",  # torch_npu beside MindSpore would claim the device
    "ASCEND_LAUNCH_BLOCKING": "1",  # after one error in its queue, torch_npu drops every kernel and raises nothing
    "APICHECK_LAUNCH": "",  # `apicheck record` and its kin would take a reference's layers for the user's model
}
_START = "import sys; sys.path[:] = sys.argv[3:]; from checker.workers.forkserver import main; main()"


class Imports(Enum):
    TORCH = "torch"
    TORCH_NPU = "torch_npu"
    MINDSPORE = "mindspore"

    @staticmethod
    def needed(framework: str, kind: str) -> "Imports":
        if framework != "pytorch":
            return Imports.MINDSPORE
        return Imports.TORCH_NPU if kind == "npu" else Imports.TORCH


class ForkServer:
    def __init__(self, imports: Imports) -> None:
        self._lock = threading.Lock()
        self._control, theirs = socket.socketpair()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, str(theirs.fileno()), imports.value, *sys.path],
                env=_DEFAULT_ENVIRONMENT | dict(os.environ) | _FIXED_ENVIRONMENT,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                start_new_session=True,  # Ctrl-C is the coordinator's to handle
            )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def fork(self, log: int) -> tuple[int, Connection]:
        """A new worker, which appends to the file `log`."""
        ours, theirs = socket.socketpair()
        with ours, theirs:
            try:
                return self._ask(_FORK, [theirs.fileno(), log]), Connection(ours.detach())
            except (OSError, struct.error) as error:
                self._log.seek(0)
                last_words = self._log.read().decode(errors="replace").strip()[-500:]
                raise DeviceError(f"the workers cannot start: {last_words or 'their parent was killed'}") from error

    def end(self, pid: int) -> int:
        """Kills a worker if it still runs, and returns its exit code: negative for a signal."""
        with suppress(OSError, struct.error):
            return self._ask(pid, [])
        self.close()
        return -signal.SIGKILL

    def _ask(self, request: int, descriptors: list[int]) -> int:
        with self._lock:
            socket.send_fds(self._control, [_NUMBER.pack(request)], descriptors)
            return _NUMBER.unpack(self._control.recv(_NUMBER.size, socket.MSG_WAITALL))[0]

    def close(self) -> None:
        """Ends the workers too: they share its process group."""
        if self._control.fileno() >= 0:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._control.close()


def _preload(imports: Imports) -> None:
    gc.disable()  # the imports make no garbage, and collections would take a fifth of their time
    import_module("checker.workers.worker")
    import_module("checker.judge.observe")
    import_module("checker.devices.pytorch")
    with suppress(Exception):  # the worker meets the same error, and can report it
        catalogue = import_module("bench_functions.catalogue")
        catalogue.table("mindspore" if imports is Imports.MINDSPORE else "pytorch")
        if imports is Imports.MINDSPORE:
            import_module("checker.devices.msadapter")
        elif imports is Imports.TORCH_NPU:  # it opens no device until one is used
            import_module("checker.devices.npu")
    gc.freeze()
    gc.enable()


def _become_worker(descriptor: int, log: int) -> None:
    connection = Connection(descriptor)  # open until the exit, so that the exit status is this process's own
    try:
        printed = os.open(
            os.environ.get("APICHECK_WORKER_LOG") or os.devnull, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600
        )
        os.dup2(printed, 1)
        os.dup2(printed, 2)
        import_module("checker.workers.worker").serve(connection, log)
    except EOFError:
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def main() -> None:
    control = socket.socket(fileno=int(sys.argv[1]))
    _preload(Imports(sys.argv[2]))
    try:
        while True:
            message, descriptors, _, _ = socket.recv_fds(control, _NUMBER.size, 2)
            (request,) = _NUMBER.unpack(message)  # raises once the coordinator is gone
            if request != _FORK:
                os.kill(request, signal.SIGKILL)
                answer = os.waitstatus_to_exitcode(os.waitpid(request, 0)[1])
            elif answer := os.fork():
                for descriptor in descriptors:
                    os.close(descriptor)
            else:
                control.close()
                _become_worker(*descriptors)
            control.sendall(_NUMBER.pack(answer))
    finally:
        os.killpg(0, signal.SIGKILL)
