"""Starts and stops the service."""

import asyncio
import logging
import secrets
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from importlib.util import find_spec

import uvicorn

from checker.errors import DeviceError, OptionError
from checker.workers.pool import WorkerPool

from .app import create_app
from .guards import is_loopback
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
        token = settings.token or (None if is_loopback(host) else _generated_token(settings))
        server = _Server(Scheduler(settings, store, processes), token)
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


def _generated_token(settings: Settings) -> str:
    """Kept, so that clients go on working after a restart."""
    path = settings.data_dir / "token"
    if not (path.exists() and path.stat().st_size):
        path.touch(mode=0o600)
        path.write_text(secrets.token_urlsafe(32))
    token = path.read_text().strip()
    print(f"Token: {token}\nSend it as 'Authorization: Bearer <token>', or choose your own in APICHECK_TOKEN.")
    return token


class _Server(uvicorn.Server):
    def __init__(self, jobs: Scheduler, token: str | None) -> None:
        app = create_app(jobs, token)
        super().__init__(
            uvicorn.Config(app, log_config=None, access_log=False, timeout_graceful_shutdown=SHUTDOWN_SECONDS)
        )
        self.jobs = jobs

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        # Each running job keeps a thread busy, and uploads and downloads must still find one.
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(self.jobs.settings.max_running + 16))
        self.jobs.start()
        await super().startup(sockets)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await self.jobs.stop()
        await super().shutdown(sockets)
