import gzip
import io
import json
import signal
import subprocess
import zipfile

import numpy as np
import pytest

from tests.dumps import call, tensor, write_dump
from tests.processes import living, needs, signal_each, until
from tests.service.servers import zipped

SMALL_ROWS = [[f"Mint.neg.{n}", "pass"] for n in range(3)]


def curl(*arguments):
    return json.loads(subprocess.check_output(["curl", "-sS", "--noproxy", "*", "--fail-with-body", *arguments]))


@needs("curl")
def test_a_dump_can_be_sent_in_every_way(server, small, tmp_path):
    (tmp_path / "dump.zip").write_bytes(zipped({"step0/rank0/dump.json": small.read_bytes()}))
    (tmp_path / "dump.json.gz").write_bytes(gzip.compress(small.read_bytes()))
    for query, *arguments in [
        ("", "--data-binary", f"@{small}"),
        ("", "--data-binary", f"@{tmp_path}/dump.json.gz"),
        ("", "--data-binary", f"@{tmp_path}/dump.zip", "-H", "Transfer-Encoding: chunked"),
        ("", "-F", f"file=@{tmp_path}/dump.zip"),
        ("", "-F", f"file=@{small}", "-F", "golden="),
        ("", "-F", f"file=@{small};filename=../../训练 step.json"),
        ("?path=small", "-X", "POST"),
        (f"?path={small}", "-X", "POST"),
    ]:
        job = curl(*arguments, f"{server.url}/jobs{query}")
        assert job["state"] in ("queued", "running")
        assert [row[:2] for row in server.rows(job["id"])] == SMALL_ROWS
    assert [job["dumps"] for job in server.get("/jobs?limit=2&offset=1").json()] == [["small"], ["训练_step.json"]]


def test_a_fault_in_a_tensor_dump_reaches_every_result_file(server, home):
    values = np.arange(1, 7, dtype=np.float32)
    write_dump(home / "root" / "wrong", call("Mint.neg.0", [values], [values]), call("Mint.neg.1", [values], [-values]))
    job = server.ended(server.post("/jobs?path=wrong").json()["id"])
    assert job["progress"] == {"done": 2, "total": 2}
    assert job["result"]["exit_status"] == 1
    assert job["result"]["counts"] == {"SKIP": 0, "pass": 1, "warning": 0, "error": 1}
    files = {name: server.get(f"/jobs/{job['id']}/{name}") for name in job["result"]["files"]}
    for name in ("result.csv", "details.csv", "summary.json", "report.html"):
        assert "Mint.neg.0" in files[name].text
    assert "accuracy_checking_result_" in files["result.csv"].headers["content-disposition"]
    assert files["report.html"].headers["content-security-policy"].startswith("sandbox")
    assert "repro/Mint.neg.0.py" in zipfile.ZipFile(io.BytesIO(files["repro.zip"].content)).namelist()
    assert 'apicheck_calls_total{status="error"}' in server.get("/metrics").text

    assert server.post(f"/jobs/{job['id']}/cancel").json()["state"] == "done"
    assert server.delete(f"/jobs/{job['id']}").status_code == 204
    assert server.get(f"/jobs/{job['id']}").status_code == 404
    assert not (home / "data" / "jobs" / job["id"]).exists()
    assert (home / "root" / "wrong" / "dump.json").exists()


def test_options_reach_the_check(server, small):
    job_id = server.send_dump(small, include=["Mint.neg.0", "Mint.neg.1"], exclude="*.1", seed=7, strict=True)
    assert [row[1] for row in server.rows(job_id)] == ["pass", "SKIP", "SKIP"]
    assert "no accelerator was tested" in server.job(job_id)["result"]["tested"]
    options = server.get(f"/jobs/{job_id}/summary.json").json()["options"]
    assert (options["seed"], options["strict"], options["device"]) == (7, True, "cpu")


def test_a_clean_job_offers_no_scripts_and_names_an_idle_pattern(server, small):
    name = "the-start-" + "x" * 200 + "-the-end.json"
    sent = server.post("/jobs?exclude=nope&label=night run", files={"file": (name, small.read_bytes())}).json()
    job = server.ended(sent["id"])
    assert "repro.zip" not in job["result"]["files"]
    assert job["result"]["unmatched"] == ["nope"]
    assert job["result"]["verdict"] == "No errors in 3 judged calls. No call matches 'nope'."
    assert job["label"] == "night run"
    assert job["dumps"][0].startswith("the-start-") and job["dumps"][0].endswith("-the-end.json")


def test_a_dump_without_calls_fails_with_the_reason(server, tmp_path):
    job = server.ended(server.send_dump(write_dump(tmp_path)))
    assert job["state"] == "failed"
    assert "no API records" in job["error"]
    answer = server.get(f"/jobs/{job['id']}/result.csv")
    assert (answer.status_code, job["error"] in answer.json()["detail"]) == (409, True)


@pytest.fixture(scope="module")
def steps(home):
    """A clean step and one in which exp overflows."""
    for name, high in (("clean", 7.0), ("overflowed", float("inf"))):
        ones, result = tensor([4], 1.0, 1.0), tensor([4], 0.1, high)
        exp = call("Mint.exp.0", [tensor([4])], [result], grads=[ones], gradients=[result])
        write_dump(home / "root" / name, exp)
    return {name: (home / "root" / name / "dump.json").read_bytes() for name in ("clean", "overflowed")}


@pytest.mark.parametrize(
    ("query", "uploads", "status", "file"),
    [
        ("kind=overflow&path=clean", {}, 0, "summary.json"),
        ("kind=overflow&replay=true", {"file": "overflowed"}, 1, "result.csv"),
        ("kind=compare&path=clean&path=clean", {}, 0, "result.csv"),
        ("kind=compare", {"golden": "clean", "file": "overflowed"}, 1, "result.csv"),
        (
            "kind=compare&exclude=sin&level=L1&map=a=b&tolerance=0.01",
            {"golden": "clean", "file": "overflowed"},
            1,
            "result.csv",
        ),
        ("kind=graph&path=clean", {}, 0, "graph.svg"),
    ],
)
def test_the_other_kinds(server, steps, query, uploads, status, file):
    answer = server.post(f"/jobs?{query}", files={field: (name, steps[name]) for field, name in uploads.items()})
    job = server.ended(answer.json()["id"])
    assert (job["error"], job["result"]["exit_status"]) == (None, status)
    assert job["dumps"][0] == ("overflowed" if status else "clean")
    assert file in job["result"]["files"]
    summary, report = (server.get(f"/jobs/{job['id']}/{name}") for name in ("summary.json", "report.html"))
    assert job["result"]["verdict"] == summary.json()["verdict"]
    assert all(f"<code>{name} (job {job['id']})</code>" in report.text for name in job["dumps"])
    assert not status or "Mint.exp.0" in server.get(f"/jobs/{job['id']}/{file}").text


def test_a_small_job_passes_a_huge_one_and_the_queue_has_an_end(server, small, huge):
    first = server.send_dump(huge, merge=False)
    server.progressed(first, 1)
    assert [row[:2] for row in server.rows(server.send_dump(small))] == SMALL_ROWS
    assert server.job(first)["state"] == "running"

    others = [server.send_dump(huge, merge=False), server.send_dump(small), server.send_dump(small)]
    refused = server.post("/jobs?path=small")
    assert (refused.status_code, "retry-after" in refused.headers) == (429, True)
    assert server.post(f"/jobs/{others[1]}/cancel").json()["state"] == "cancelled"
    assert server.delete(f"/jobs/{others[0]}").status_code == 204
    assert len(server.rows(others[2])) == 3
    assert server.job(others[1])["started"] is None


def test_the_smallest_waiting_job_gets_the_next_trial(server, small, huge):
    _, on_trial, waiting = (server.send_dump(huge, merge=False) for _ in range(3))
    last = server.send_dump(small)
    server.post(f"/jobs/{on_trial}/cancel")
    finished = server.ended(last)
    assert finished["state"] == "done"
    assert until(lambda: server.job(waiting)["started"]) > finished["started"]


def test_cancel_stops_workers_that_hang(server, small, huge):
    job_id = server.send_dump(huge, merge=False, seed=1)
    server.progressed(job_id, 10)
    frozen = server.workers()
    signal_each(frozen, signal.SIGSTOP)
    assert server.post(f"/jobs/{job_id}/cancel").json()["state"] == "cancelled"
    until(lambda: len(living(frozen)) < len(frozen), seconds=15)  # sooner than their time limit
    signal_each(frozen, signal.SIGCONT)
    assert server.get(f"/jobs/{job_id}/result.csv").status_code == 409
    assert len(server.rows(server.send_dump(small))) == 3
