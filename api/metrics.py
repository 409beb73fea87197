"""What /metrics tells Prometheus."""

import time

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)
JOBS = Gauge("apicheck_jobs", "Jobs that are queued or running", ["state"], registry=REGISTRY)
FINISHED = Counter("apicheck_jobs_finished", "Jobs that ended", ["kind", "state"], registry=REGISTRY)
CALLS = Counter("apicheck_calls", "API calls in finished checks", ["status"], registry=REGISTRY)
JOB_SECONDS = Histogram(
    "apicheck_job_seconds", "From a job's arrival to its end", buckets=(1, 3, 10, 30, 100, 600, 3600), registry=REGISTRY
)
REQUEST_SECONDS = Histogram(
    "apicheck_request_seconds",
    "Until the answer starts",
    ["route", "status"],
    buckets=(0.01, 0.03, 0.1, 0.3, 1, 10),
    registry=REGISTRY,
)
DISK_FREE = Gauge("apicheck_disk_free_bytes", "Room for uploads under --data-dir", registry=REGISTRY)


class RequestTimer:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start = time.monotonic()

        async def send_timed(message: Message) -> None:
            if message["type"] == "http.response.start":
                route = getattr(scope.get("route"), "name", "other")  # never the path: clients choose that
                REQUEST_SECONDS.labels(route, message["status"]).observe(time.monotonic() - start)
            await send(message)

        await self.app(scope, receive, send_timed)
