"""Real `apicheck serve` processes, and dumps to send them."""

import csv
import io
import os
import re
import subprocess
import sys
import zipfile
from contextlib import contextmanager

import httpx
import psutil

from tests.dumps import call, tensor, write_dump
from tests.processes import living, until

APICHECK = [sys.executable, "-m", "checker"]


def without_mindspore(folder):
    """Environment variables under which MindSpore is not installed."""
    (folder / "site").mkdir(exist_ok=True)
    (folder / "site" / "sitecustomize.py").write_text("import sys; sys.modules['mindspore'] = None")
    return {"PYTHONPATH": str(folder / "site")}


def negations(folder, count, framework="pytorch"):
    """A dump of as many cases as calls, once merging is off."""
    prefix, dtype = ("Torch", "torch.float32") if framework == "pytorch" else ("Mint", "Float32")
    spec = tensor([2, 3], dtype=dtype)
    calls = (call(f"{prefix}.neg.{n}", [spec], [spec]) for n in range(count))
    return write_dump(folder, *calls, framework=framework)


def zipped(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def csv_rows(content):
    return list(csv.reader(io.StringIO(content.decode("utf-8-sig"))))[1:]


class Server(httpx.Client):
    def __init__(self, process, url, printed):
        super().__init__(base_url=url, timeout=120, trust_env=False)
        self.process, self.url, self.printed = process, url, printed

    def send_dump(self, dump, **query):
        answer = self.post("/jobs", params=query, content=dump.read_bytes())
        assert answer.status_code == 202, answer.text
        return answer.json()["id"]

    def job(self, job_id, wait=0):
        return self.get(f"/jobs/{job_id}", params={"wait": wait}).json()

    def ended(self, job_id):
        return self.job(job_id, wait=110)

    def rows(self, job_id):
        job = self.ended(job_id)
        assert job["state"] == "done", job
        return csv_rows(self.get(f"/jobs/{job_id}/result.csv").content)

    def progressed(self, job_id, calls):
        until(lambda: self.job(job_id)["progress"]["done"] >= calls)

    def family(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def job_processes(self):
        return living(self.family(), lambda child: "service.job_process" in " ".join(child.cmdline()))

    def workers(self):
        return living(self.family(), lambda child: child.ppid() != self.process.pid)


@contextmanager
def serving(data, *options, prefix=(), apicheck=APICHECK, log=None, **environment):
    command = [*prefix, *apicheck, "serve", "--port", "0", "--data-dir", data, "--workers", "2", *options]
    with subprocess.Popen(
        command, env=os.environ | environment, stdout=subprocess.PIPE, stderr=log, text=True
    ) as process:
        try:
            printed = ""
            while not (url := re.search(r"Serving on (\S+)", printed)):
                printed += (line := process.stdout.readline())
                assert line, "the server did not start"
            with Server(process, url[1], printed) as server:
                yield server
        finally:
            process.kill()
