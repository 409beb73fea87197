"""The routes under /jobs."""

import asyncio
import secrets
from contextlib import suppress
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Path, Query, Request, Response
from fastapi.responses import FileResponse, HTMLResponse
from fastapi.security import HTTPBearer

from checker.errors import InputError
from checker.reports.pages import render

from .guards import same_secret
from .models import Job, Problem, Submission
from .results import find_file
from .scheduler import Scheduler
from .uploads import FIELDS, receive_dumps

MAX_WAIT_SECONDS = 600
# Result pages show text from a dump. They get an origin of their own, which cannot reach the service or anything else.
_RESULT_POLICY = (
    "sandbox allow-scripts allow-downloads; default-src 'none'; "
    "script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src 'self' data:"
)
_SHOWN = {".html": "text/html", ".svg": "image/svg+xml", ".json": "application/json", ".py": "text/plain"}
_BINARY = {"type": "string", "format": "binary"}
_UPLOAD = {
    "description": "dump.json, dump.json.gz, or a zip or tar of a dump folder. None with `path`.",
    "content": {
        "multipart/form-data": {"schema": {"type": "object", "properties": dict.fromkeys(FIELDS, _BINARY)}},
        "application/octet-stream": {"schema": _BINARY},
    },
}
_PROBLEMS = {
    401: "The token is missing or wrong",
    403: "The request comes from another web site",
    404: "No such job or file",
    408: "The upload stalled",
    409: "The job's state does not allow this",
    413: "The dump is past a limit",
    422: "An option or the dump is unusable",
    429: "The queue is full",
    507: "The service's disk is full",
}


def _problems(*statuses: int) -> dict[int | str, dict[str, Any]]:
    return {status: {"model": Problem, "description": _PROBLEMS[status]} for status in statuses}


async def _scheduler(request: Request) -> Scheduler:
    scheduler: Scheduler = request.app.state.scheduler
    return scheduler


Jobs = Annotated[Scheduler, Depends(_scheduler)]
JobId = Annotated[str, Path(alias="id")]

# The guard checks the token; declaring it here gives the API docs their Authorize button.
TOKEN = Depends(HTTPBearer(auto_error=False))
router = APIRouter(dependencies=[TOKEN], responses=_problems(401, 403, 422))


def _job(jobs: Scheduler, job_id: str) -> Job:
    if job := jobs.get(job_id):
        return job
    raise HTTPException(404, "there is no such job")


@router.post("/jobs", status_code=202, responses=_problems(408, 413, 429, 507), openapi_extra={"requestBody": _UPLOAD})
async def submit_job(request: Request, response: Response, query: Annotated[Submission, Query()], jobs: Jobs) -> Job:
    """Queue a job. Once it is answered with 202 it survives any stop of the service."""
    options = query.options()
    arriving: set[str] = request.app.state.arriving
    if jobs.unfinished().total() + len(arriving) >= jobs.settings.max_queue:
        raise HTTPException(429, f"the queue holds its {jobs.settings.max_queue} jobs", {"Retry-After": "10"})
    job_id = secrets.token_hex(8)
    arriving.add(job_id)
    try:
        folder = await asyncio.to_thread(jobs.store.begin, job_id)
        uploads = await receive_dumps(request, folder / "upload", jobs.settings.max_upload)
        dumps = _dumps(query, uploads)
        key = secrets.token_urlsafe(16)
        job = Job(
            id=job_id, kind=query.kind, label=query.label, dumps=dumps, uploaded=bool(uploads), options=options, key=key
        )
        await jobs.submit(job)
    except Exception:
        with suppress(OSError):
            await asyncio.to_thread(jobs.store.remove, job_id)
        raise
    finally:
        arriving.remove(job_id)
    response.headers["Location"] = f"/jobs/{job.id}"
    return job


def _dumps(query: Submission, uploads: dict[str, str]) -> list[str]:
    fields = FIELDS if query.kind == "compare" else FIELDS[:1]
    if not uploads and len(query.path) == len(fields):
        return query.path
    if not query.path and uploads.keys() == set(fields):
        return [uploads[field] for field in fields]
    if query.kind == "compare":
        raise InputError("compare takes two dumps: the form fields `file` and `golden`, or ?path=TARGET&path=GOLDEN")
    raise InputError("send one dump: as the body, as the form field `file`, or as ?path= under the dump root")


@router.get("/jobs", response_model=list[Job])
async def list_jobs(
    jobs: Jobs, limit: Annotated[int, Query(ge=1, le=1000)] = 1000, offset: Annotated[int, Query(ge=0, le=10**9)] = 0
) -> Response:
    """Jobs, newest first."""
    rows = jobs.store.newest(limit, offset)
    documents = (job.model_dump_json() if (job := jobs.live(job_id)) else stored for job_id, stored in rows)
    return Response(f"[{','.join(documents)}]", media_type="application/json")


@router.get("/jobs/{id}", responses=_problems(404))
async def get_job(
    job_id: JobId, jobs: Jobs, wait: Annotated[float, Query(ge=0, description="Seconds, of which 600 count")] = 0
) -> Job:
    """A job's state and progress. With `wait`, the answer comes as soon as the job ends."""
    await jobs.wait(job_id, min(wait, MAX_WAIT_SECONDS))
    return _job(jobs, job_id)


@router.post("/jobs/{id}/cancel", responses=_problems(404))
async def cancel_job(job_id: JobId, jobs: Jobs) -> Job:
    """Stop a job. One that has ended stays as it is."""
    await jobs.cancel(job_id)
    return _job(jobs, job_id)


@router.delete("/jobs/{id}", status_code=204, responses=_problems(404, 507))
async def delete_job(job_id: JobId, jobs: Jobs) -> None:
    """Stop a job and delete its upload and results. A dump under the dump root is left alone."""
    await jobs.delete(_job(jobs, job_id).id)


@router.get(
    "/jobs/{id}/{name:path}",
    response_class=FileResponse,
    responses={200: {"content": {"*/*": {}}}, **_problems(404, 409, 507)},
)
async def get_file(
    job_id: JobId,
    name: Annotated[str, Path(examples=["result.csv", "details.csv", "summary.json", "report.html", "repro.zip"])],
    jobs: Jobs,
) -> FileResponse:
    """One of the files that a finished job lists in `result.files`."""
    job = _job(jobs, job_id)
    if job.state != "done":
        raise HTTPException(409, f"the job is {job.state}: {job.error or 'only a job that is done has results'}")
    path = await asyncio.to_thread(find_file, jobs.store.folder(job.id) / "results", name)
    if path is None:
        raise HTTPException(404, "the job has no such file")
    shown_as = _SHOWN.get(path.suffix)
    headers = {"Content-Security-Policy": _RESULT_POLICY}
    return FileResponse(path, headers=headers, media_type=shown_as, filename=None if shown_as else path.name)


@router.get("/shared/{id}/{key}/{name:path}", include_in_schema=False)
async def get_shared_file(request: Request, job_id: JobId, key: str, name: str, jobs: Jobs) -> Response:
    """A browser sends no bearer token when it follows a link."""
    job = jobs.get(job_id)
    if job and same_secret(key, job.key):
        return await get_file(job_id, name, jobs)
    if "text/html" in request.headers.get("accept", ""):
        return HTMLResponse(render("gone.html"), 404)
    raise HTTPException(404, "there is no such job")
