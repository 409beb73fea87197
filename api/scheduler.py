"""Decides which job runs when. All state belongs to the event loop; disks and processes are waited for in threads."""

import asyncio
import logging
import math
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from checker.errors import ApicheckError, OutputError
from checker.reports.text import one_line

from . import metrics
from .guards import device_within, dump_under
from .models import Job, JobResult, JobState, Progress, now
from .processes import JobProcesses, ProcessDied
from .results import remove_reports
from .settings import Settings
from .store import Store
from .uploads import FIELDS
from .wording import for_clients
from .work import Order

log = logging.getLogger("apicheck")

ATTEMPTS = 3  # of a job whose process dies
INSPECTION_SECONDS = 2
HOUSEKEEPING_SECONDS = 5


@dataclass
class _Entry:
    """A job whose end is not in the store yet."""

    job: Job
    calls: float = math.inf  # unknown for a dump that takes long to read, and after a restart
    task: asyncio.Task[None] | None = None
    on_trial: bool = False
    tried: bool = False
    deaths: int = 0
    alone: bool = False  # it found the disk full, perhaps through another job's fault, and runs again by itself
    ended: asyncio.Event = field(default_factory=asyncio.Event)


class Scheduler:
    """Runs jobs in order of arrival, `max_running` at a time.

    When all those places are taken, the untried job with the fewest calls runs on trial for `trial_seconds`. A small
    one finishes in that time; any other goes back to the queue with the work it has done.
    """

    def __init__(self, settings: Settings, store: Store, processes: JobProcesses) -> None:
        self.settings = settings
        self.store = store
        self.processes = processes
        self.stopping = False
        self._entries = {job.id: _Entry(job) for job in store.unfinished()}
        self._inspectors = asyncio.Semaphore(2)

    def start(self) -> None:
        if self._entries:
            log.info("resuming %d unfinished jobs", len(self._entries))
        self._housekeeper = asyncio.create_task(self._keep_house())
        self._dispatch()

    async def stop(self) -> None:
        """Leaves unfinished jobs for the next start, and answers the requests that wait for them."""
        self.stopping = True
        self._housekeeper.cancel()
        await asyncio.gather(*map(self._interrupt, self._entries.values()))
        for entry in self._entries.values():
            entry.ended.set()

    def get(self, job_id: str) -> Job | None:
        return self.live(job_id) or self.store.get(job_id)

    def live(self, job_id: str) -> Job | None:
        """The job, if it is ahead of its row in the store."""
        return self._entries[job_id].job if job_id in self._entries else None

    def unfinished(self) -> Counter[str]:
        return Counter(entry.job.state for entry in self._entries.values() if not entry.job.finished)

    async def wait(self, job_id: str, seconds: float) -> None:
        if seconds and job_id in self._entries:
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._entries[job_id].ended.wait(), seconds)

    async def submit(self, job: Job) -> None:
        """Raises InputError for a dump that a short look shows to be unusable. A longer one is read by its job."""
        entry = _Entry(job)
        async with self._inspectors:
            with suppress(ProcessDied, RuntimeError):  # the job itself will meet these again, and report them
                entry.calls = (await self.processes.run(self._order(job, "inspect"), limit=INSPECTION_SECONDS))["calls"]
        await asyncio.to_thread(self.store.add, job)
        log.info("job %s queued: %s of %s", job.id, job.kind, one_line(" and ".join(job.dumps)))
        self._entries[job.id] = entry
        self._dispatch()

    async def cancel(self, job_id: str) -> None:
        if (entry := self._entries.get(job_id)) and not entry.job.finished:
            self._end(entry, "cancelled")
            await self._interrupt(entry)
            await self._save(entry)
        await self.wait(job_id, HOUSEKEEPING_SECONDS)

    async def delete(self, job_id: str) -> None:
        await self.cancel(job_id)
        await asyncio.to_thread(self.store.remove, job_id)
        self._entries.pop(job_id, None)
        log.info("job %s deleted", job_id)

    def _dispatch(self) -> None:
        running = [entry for entry in self._entries.values() if entry.task]
        places = max(0, self.settings.max_running - sum(not entry.on_trial for entry in running))
        trial_is_free = not any(entry.on_trial for entry in running)
        if crowded_out := [entry for entry in self._entries.values() if entry.alone and not entry.job.finished]:
            if places == self.settings.max_running and not self.stopping:
                self._start(crowded_out[0], on_trial=False)
            places = 0
        waiting = [entry for entry in self._entries.values() if not (self.stopping or entry.task or entry.job.finished)]
        for entry in waiting[:places]:
            self._start(entry, on_trial=False)
        if trial_is_free and (untried := [entry for entry in waiting[places:] if not entry.tried]):
            self._start(min(untried, key=lambda entry: entry.calls), on_trial=True)

    def _start(self, entry: _Entry, on_trial: bool) -> None:
        def stopped(_: object) -> None:
            if timer:
                timer.cancel()
            entry.task = None
            if not entry.job.finished:
                entry.job.state = "queued"
            self._dispatch()

        entry.on_trial, entry.tried = on_trial, True
        entry.job.state, entry.job.started = "running", entry.job.started or now()
        entry.task = asyncio.create_task(self._run(entry))
        entry.task.add_done_callback(stopped)
        loop = asyncio.get_running_loop()
        timer = loop.call_later(self.settings.trial_seconds, self._end_trial, entry) if on_trial else None

    def _end_trial(self, entry: _Entry) -> None:
        if sum(other.task is not None for other in self._entries.values()) <= self.settings.max_running:
            entry.on_trial = False
        elif entry.task and not entry.job.finished:
            log.info("job %s is not a small one and waits for its turn", entry.job.id)
            entry.task.cancel()

    @staticmethod
    async def _interrupt(entry: _Entry) -> None:
        if task := entry.task:
            task.cancel()
            await asyncio.wait([task])

    async def _run(self, entry: _Entry) -> None:
        job = entry.job

        def on_progress(done: int, total: int) -> None:
            job.progress = Progress(done=done, total=total)

        try:
            job.result = JobResult(**await self.processes.run(self._order(job, job.kind), on_progress))
            self._end(entry, "done")
        except ProcessDied as death:
            entry.deaths += 1
            log.warning("job %s: %s", job.id, death)
            if entry.deaths < ATTEMPTS:
                return
            self._end(entry, "failed", f"{death}, {ATTEMPTS} times; the host may have too little memory for this dump")
        except (OutputError, OSError) as error:
            if not entry.alone:
                entry.alone = True
                return
            await asyncio.to_thread(remove_reports, self.store.folder(job.id) / "results")  # others need the room
            self._end(entry, "failed", f"the service could not write the results; is its disk full? {error}")
        except ApicheckError as error:
            self._end(entry, "failed", str(error))
        except Exception:
            log.exception("job %s", job.id)
            self._end(entry, "failed", "internal error; see the service's log")
        await asyncio.shield(self._save(entry))

    def _order(self, job: Job, action: str) -> Order:
        """Paths and devices are checked every time, as a restart may have changed the settings."""
        folder = self.store.folder(job.id)
        if job.uploaded:
            dumps = [folder / "upload" / field / name for field, name in zip(FIELDS, job.dumps, strict=False)]
        else:
            dumps = [dump_under(self.settings.dump_root, name) for name in job.dumps]
        device = device_within(self.settings.device, job.options.get("device", "auto"))
        options: dict[str, Any] = {**job.options, "device": device}
        return Order(
            action, dumps, options, folder, self.settings.max_unpacked, job.dumps, job.label or f"job {job.id}"
        )

    def _end(self, entry: _Entry, state: JobState, error: str | None = None) -> None:
        job = entry.job
        job.state, job.finished = state, now()
        job.error = error and for_clients(one_line(error), self.settings.data_dir)
        seconds = (job.finished - job.created).total_seconds()
        metrics.FINISHED.labels(job.kind, state).inc()
        metrics.JOB_SECONDS.observe(seconds)
        if job.result:
            for status, calls in job.result.counts.items():
                metrics.CALLS.labels(status).inc(calls)
        log.info("job %s %s after %.1f s%s", job.id, state, seconds, f": {job.error}" if error else "")

    async def _save(self, entry: _Entry) -> None:
        try:
            await asyncio.to_thread(self.store.finish, entry.job)
            self._entries.pop(entry.job.id, None)
        except OSError as error:
            log.error("job %s: cannot record its end, and will try again: %s", entry.job.id, error)
        entry.ended.set()

    async def _keep_house(self) -> None:
        while True:
            for entry in [entry for entry in self._entries.values() if entry.ended.is_set()]:
                await self._save(entry)
            if days := self.settings.retention_days:
                for job in self.store.finished_before(now() - timedelta(days=days)):
                    with suppress(OSError):  # the next round tries again
                        await self.delete(job.id)
            await asyncio.sleep(HOUSEKEEPING_SECONDS)
