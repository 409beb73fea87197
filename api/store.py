"""Jobs on disk: a row in SQLite and a folder each.

A row is written when its job is accepted and when it ends. Whatever has not ended is queued after a restart.
"""

import fcntl
import os
import shutil
import sqlite3
import threading
import time
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from checker.errors import OutputError

from .models import Job
from .results import sync

SCHEMA_VERSION = 1
_SCHEMA = f"""
BEGIN;
CREATE TABLE jobs (number INTEGER PRIMARY KEY, id TEXT UNIQUE NOT NULL, finished REAL, document TEXT NOT NULL);
CREATE INDEX by_finish ON jobs (finished);
PRAGMA user_version = {SCHEMA_VERSION};
COMMIT;
"""
_LOCK_PATIENCE = 5  # seconds for the job processes of a killed server to go


class Store:
    """Reads belong to the thread that opened the store and never wait for a write; any thread may write."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._writing = threading.Lock()
        try:
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.lock = self._lock_folder()  # job processes inherit it, so no job ever has two writers
            self._writer = sqlite3.connect(root / "jobs.sqlite", isolation_level=None, check_same_thread=False)
            self._prepare()
            self._reader = sqlite3.connect(f"{(root / 'jobs.sqlite').absolute().as_uri()}?mode=ro", uri=True)
        except (OSError, sqlite3.Error) as error:
            raise OutputError(f"cannot keep jobs in {root}: {error}") from None

    def _lock_folder(self) -> int:
        descriptor = os.open(self.root / "lock", os.O_CREAT | os.O_RDWR, 0o600)
        for _ in range(_LOCK_PATIENCE * 20):
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return descriptor
            except BlockingIOError:
                time.sleep(0.05)
        os.close(descriptor)
        raise OutputError(f"another server is using {self.root}; stop it or choose another --data-dir")

    def _prepare(self) -> None:
        (version,) = self._writer.execute("PRAGMA user_version").fetchone()
        if version > SCHEMA_VERSION:
            raise OutputError(
                f"the jobs in {self.root} have format {version}, and this apicheck knows formats up to "
                f"{SCHEMA_VERSION}; upgrade it or choose another --data-dir"
            )
        # A short log is soon reused, after which most writes need no new space on the disk.
        self._writer.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; PRAGMA wal_autocheckpoint=32;")
        if version == 0:
            self._writer.executescript(_SCHEMA)
        self._checkpoint()
        for folder in self.root.glob("incoming/*"):
            # An upload is named here from its first byte until it has a row, so only such folders are ever swept.
            if not self._writer.execute("SELECT 1 FROM jobs WHERE id = ?", (folder.name,)).fetchone():
                shutil.rmtree(self.folder(folder.name), ignore_errors=True)
            folder.unlink()

    def _checkpoint(self) -> None:
        """Copies the log into the database, after which writes reuse the log's space."""
        with suppress(sqlite3.Error):
            self._writer.execute("PRAGMA wal_checkpoint(FULL)")

    def close(self) -> None:
        """The reader goes last, so SQLite leaves its log's files. On a full disk it could not make them anew."""
        self._checkpoint()
        with suppress(sqlite3.Error):
            self._reader.execute("PRAGMA user_version").fetchall()  # it counts only once it has read
        self._writer.close()
        self._reader.close()
        os.close(self.lock)

    def folder(self, job_id: str) -> Path:
        return self.root / "jobs" / job_id

    def begin(self, job_id: str) -> Path:
        """The folder of a job that is still arriving. `add` or `remove` follows."""
        (self.root / "incoming").mkdir(exist_ok=True)
        (self.root / "incoming" / job_id).touch()
        self.folder(job_id).mkdir(parents=True)
        return self.folder(job_id)

    def add(self, job: Job) -> None:
        folder = self.folder(job.id)
        sync(*folder.rglob("*"), folder, folder.parent)
        self._write("INSERT INTO jobs (id, document) VALUES (?, ?)", job.id, job.model_dump_json())
        (self.root / "incoming" / job.id).unlink()

    def finish(self, job: Job) -> None:
        assert job.finished
        document = job.model_dump_json()
        self._write(
            "UPDATE jobs SET finished = ?, document = ? WHERE id = ?", job.finished.timestamp(), document, job.id
        )

    def remove(self, job_id: str) -> None:
        # The files go first: on a full disk that makes room for the write.
        shutil.rmtree(self.folder(job_id), ignore_errors=True)
        (self.root / "incoming" / job_id).unlink(missing_ok=True)
        self._write("DELETE FROM jobs WHERE id = ?", job_id)

    def _write(self, statement: str, *values: object) -> None:
        with self._writing:
            try:
                self._writer.execute(statement, values)
            except sqlite3.OperationalError as error:
                raise OSError(str(error)) from error

    def get(self, job_id: str) -> Job | None:
        return next(iter(self._jobs("WHERE id = ?", job_id)), None)

    def newest(self, limit: int, offset: int) -> list[tuple[str, str]]:
        """Ids and JSON documents, unparsed since a long list must not hold up other requests."""
        query = "SELECT id, document FROM jobs ORDER BY number DESC LIMIT ? OFFSET ?"
        return self._reader.execute(query, (limit, offset)).fetchall()

    def unfinished(self) -> list[Job]:
        return self._jobs("WHERE finished IS NULL ORDER BY number")

    def finished_before(self, moment: datetime) -> list[Job]:
        return self._jobs("WHERE finished < ? LIMIT 1000", moment.timestamp())

    def _jobs(self, condition: str, *values: object) -> list[Job]:
        rows = self._reader.execute(f"SELECT document FROM jobs {condition}", values).fetchall()
        return [Job.model_validate_json(document) for (document,) in rows]
