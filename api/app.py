"""The web application: routes, the page, and errors as answers."""

import logging
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import ClientDisconnect

from checker import __version__
from checker.errors import ApicheckError, LimitError, OutputError
from checker.options import TARGETS
from checker.reports.pages import render
from checker.reports.text import one_line

from . import metrics
from .guards import Access, Guard
from .routes import TOKEN, router
from .scheduler import Scheduler
from .uploads import free_space
from .wording import for_clients

log = logging.getLogger("apicheck")

_PAGE_POLICY = "default-src 'self'; style-src 'unsafe-inline'; img-src data:; form-action 'none'"


def create_app(jobs: Scheduler, access: Access) -> FastAPI:
    settings = jobs.settings
    app = FastAPIOffline(
        title="apicheck",
        version=__version__,
        summary="Send a dump, follow the job, download the results.",
        redoc_url=None,
        swagger_ui_parameters={"validatorUrl": None},
    )
    app.state.scheduler = jobs
    app.state.arriving = set()
    app.include_router(router)
    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
    app.add_middleware(Guard, access=access)
    app.add_middleware(metrics.RequestTimer)
    for error in (ApicheckError, RequestValidationError, OSError, ClientDisconnect):
        app.add_exception_handler(error, _refuse)
    page = render(
        "service.html",
        token_hint=access.where,
        targets=TARGETS,
        has_dump_root=settings.dump_root is not None,
        max_upload=settings.max_upload,
    )

    @app.get("/", include_in_schema=False)
    async def show_page() -> HTMLResponse:
        return HTMLResponse(page, headers={"Content-Security-Policy": _PAGE_POLICY})

    @app.get("/health")
    async def health() -> dict[str, str]:
        """Answers once the workers are ready. Needs no token."""
        return {"status": "ok", "version": __version__}

    @app.get(
        "/metrics", response_class=Response, dependencies=[TOKEN], responses={200: {"content": {"text/plain": {}}}}
    )
    async def show_metrics() -> Response:
        """In Prometheus's text format."""
        for state in ("queued", "running"):
            metrics.JOBS.labels(state).set(jobs.unfinished()[state])
        metrics.DISK_FREE.set(max(free_space(settings.data_dir), 0))
        return Response(generate_latest(metrics.REGISTRY), media_type=CONTENT_TYPE_LATEST)

    return app


async def _refuse(request: Request, error: Exception) -> JSONResponse:
    status, detail = 422, str(error)
    if isinstance(error, RequestValidationError):
        detail = "; ".join(f"{problem['loc'][1]}: {problem['msg']}" for problem in error.errors())
    elif isinstance(error, ClientDisconnect):
        detail = "the client went away"
    elif isinstance(error, LimitError):
        status = 413
    elif isinstance(error, (OSError, OutputError)):
        status, detail = 507, f"the service could not write to its disk, which may be full: {error}"
    detail = one_line(detail)
    log.info("%s %s refused with %d: %s", request.method, one_line(request.url.path), status, detail[:500])
    return JSONResponse({"detail": for_clients(detail, request.app.state.scheduler.settings.data_dir)}, status)
