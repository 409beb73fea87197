"""Starts and stops the service."""

import asyncio
import logging
import secrets
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from importlib.util import find_spec
from pathlib import Path

import uvicorn

from checker.errors import DeviceError, OptionError
from checker.workers.pool import WorkerPool

from .app import create_app
from .connections import Connection
from .guards import Access, is_loopback
from .processes import JobProcesses
from .scheduler import Scheduler
from .settings import Settings
from .store import Store

log = logging.getLogger("apicheck")

SHUTDOWN_SECONDS = 5  # for uploads and downloads under way


def serve(settings: Settings) -> None:
    """Returns after SIGTERM or Ctrl-C."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    log.setLevel(settings.log_level)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        suppress(KeyboardInterrupt),
        closing(Store(settings.data_dir)) as store,
        _listen(settings.host, settings.port) as listener,
        WorkerPool(settings.workers, settings.ray, settings.max_memory) as pool,
        closing(JobProcesses(pool, store.lock)) as processes,
    ):
        _warm(pool, settings)
        host, port = listener.getsockname()[:2]
        server = _Server(Scheduler(settings, store, processes), _access(settings, host))
        print(f"Serving on http://{f'[{host}]' if ':' in host else host}:{port}", flush=True)
        server.run([listener])
    log.info("stopped; unfinished jobs resume at the next start")


def _listen(host: str, port: int) -> socket.socket:
    """Bound before the workers start: a port in use shows at once, and early clients wait instead of failing."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise OptionError(f"cannot listen on {host} port {port}: {error.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a kept-alive answer can take 40 ms
    return listener


def _warm(pool: WorkerPool, settings: Settings) -> None:
    """Makes the first job fast, and refuses to start if no framework can use the device."""
    problems = []
    frameworks = ("mindspore", "pytorch") if settings.ray or find_spec("mindspore") else ("pytorch",)
    for framework in frameworks:
        try:
            environment = pool.warm(framework, settings.device)
        except DeviceError as error:
            problems.append(f"{framework}: {error}")
            continue
        log.info("%s is ready on %s (%s)", framework, environment.device, environment.device_name)
        if environment.device != "cpu":
            return  # the other framework takes its share of the accelerator only if a job needs it
    if len(problems) == len(frameworks):
        raise DeviceError("\n".join((f"the service cannot use the device {settings.device}", *problems)))
    for problem in problems:
        log.warning("jobs will fail on %s", problem)


def _access(settings: Settings, host: str) -> Access:
    if settings.token:
        return Access(settings.token, "It is the value of APICHECK_TOKEN with which the service was started.")
    path = settings.data_dir / "token"
    token = _generated_token(path)
    if is_loopback(host):  # not printed, since others may be able to read the log
        print(f"Other users of this host need the token in {path}")
        return Access(token, f"The user who started the service finds it in {path}.", trusts_owner=True)
    print(f"Token: {token}\nSend it as 'Authorization: Bearer <token>', or choose your own in APICHECK_TOKEN.")
    return Access(token, "The service printed it at its start, and keeps it in the file `token` of its data folder.")


def _generated_token(path: Path) -> str:
    """Kept, so that clients go on working after a restart."""
    token = secrets.token_urlsafe(32)
    try:
        path.touch(mode=0o600)
        if kept := path.read_text().strip():
            return kept
        path.write_text(token)
    except OSError as error:  # on a full disk the service must still start, so that jobs can be deleted
        log.warning("cannot keep the token in %s: %s", path, error.strerror)
    return token


class _Server(uvicorn.Server):
    def __init__(self, jobs: Scheduler, access: Access) -> None:
        app, patience = create_app(jobs, access), 2 * SHUTDOWN_SECONDS
        super().__init__(
            uvicorn.Config(app, http=Connection, log_config=None, access_log=False, timeout_graceful_shutdown=patience)
        )
        self.jobs = jobs

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        # Each running job keeps a thread busy, and uploads and downloads must still find one.
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(self.jobs.settings.max_running + 16))
        self.jobs.start()
        await super().startup(sockets)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await self.jobs.stop()
        asyncio.get_running_loop().call_later(SHUTDOWN_SECONDS, self._hang_up)
        await super().shutdown(sockets)

    def _hang_up(self) -> None:
        """A request then ends as if its client had left. uvicorn would cancel it, and log that as a fault."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()
