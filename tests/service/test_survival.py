"""Servers of their own, which get killed or run out of disk. MindSpore is absent from them."""

import os
import signal
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

import pytest
from checker.service.store import Store

from checker.errors import OutputError
from tests.dumps import call, tensor, write_dump
from tests.processes import gone, living, needs, signal_each, until
from tests.service.servers import APICHECK, negations, serving, without_mindspore, zipped

CALLS = 1500


def test_a_job_outlives_every_kind_of_death_with_each_row_once(tmp_path):
    data, environment = tmp_path / "data", without_mindspore(tmp_path)
    environment |= {"APICHECK_MAX_RUNNING": "1", "APICHECK_TRIAL_SECONDS": "0.3"}
    dump = negations(tmp_path / "long", CALLS)
    with serving(data, **environment) as server:
        job_id = server.send_dump(dump, merge=False)
        server.progressed(job_id, 50)
        server.workers()[0].kill()
        server.progressed(job_id, server.job(job_id)["progress"]["done"] + 50)
        signal_each(server.job_processes(), signal.SIGKILL)
        server.progressed(job_id, server.job(job_id)["progress"]["done"] + 50)
        waiting = server.send_dump(dump, merge=False)
        until(lambda: server.job(waiting)["state"] == "queued")  # its trial is over
        last = server.send_dump(negations(tmp_path / "short", 2))
        family, done = server.family(), server.job(job_id)["progress"]["done"]
        server.process.kill()
    until(lambda: gone(family))
    assert done < CALLS

    with serving(data, **environment) as server:
        assert server.post(f"/jobs/{waiting}/cancel").json()["state"] == "cancelled"
        assert until(lambda: server.job(job_id)["progress"]["done"]) >= done
        family = server.family()
        server.process.terminate()
        assert server.process.wait(30) == 0
        assert gone(family)

    with serving(data, **environment) as server:
        assert [row[:2] for row in server.rows(job_id)] == [[f"Torch.neg.{n}", "pass"] for n in range(CALLS)]
        assert len(server.rows(last)) == 2
        assert server.job(waiting)["state"] == "cancelled"
        failed = server.ended(server.send_dump(negations(tmp_path / "ms", 1, "mindspore")))
        assert "needs the package mindspore" in failed["error"]

    # Killed between writing its results and recording that; beside it an old job, and an upload that broke off.
    with closing(sqlite3.connect(data / "jobs.sqlite")) as database, database:
        unfinished = "json_set(document, '$.state', 'queued', '$.finished', NULL, '$.result', NULL)"
        database.execute(f"UPDATE jobs SET finished = NULL, document = {unfinished} WHERE id = ?", [last])
        database.execute("UPDATE jobs SET finished = 0 WHERE id = ?", [job_id])
    with closing(Store(data)) as store:
        broken = store.begin("broken")
    with serving(data, "--retention-days", "30", **environment) as server:
        assert len(server.rows(last)) == 2
        until(lambda: server.get(f"/jobs/{job_id}").status_code == 404)
        assert server.job(waiting)["state"] == "cancelled"
    assert not broken.exists()
    assert not (data / "jobs" / job_id).exists()


def on_small_disk(folder, size):
    """What to put before a command."""
    prefix = ["unshare", "-rm", "sh", "-c", f'mount -t tmpfs -o size={size} tmpfs {folder} && exec "$@"', "sh"]
    if subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("cannot mount a small disk")
    return prefix


@needs("unshare")
def test_a_full_disk_fails_one_job_and_harms_no_other(tmp_path):
    data = tmp_path / "data"
    data.mkdir()
    small, long = negations(tmp_path / "small", 2), negations(tmp_path / "long", CALLS)
    with serving(data, prefix=on_small_disk(data, "4m"), **without_mindspore(tmp_path)) as server:
        earlier = server.send_dump(small)
        rows = server.rows(earlier)
        assert server.post("/jobs", content=b" " * 5 * 2**20).status_code == 507

        victim = server.send_dump(long, merge=False)
        server.progressed(victim, 1)
        filler = Path(f"/proc/{server.process.pid}/root{data}/filler")
        with suppress(OSError):
            filler.write_bytes(bytes(4 * 2**20))
        job = server.ended(victim)
        assert (job["state"], "No space left on device" in job["error"]) == ("failed", True)
        assert str(data) not in job["error"]
        assert (filler.parent / "jobs" / victim / "results/journal.jsonl").stat().st_size
        with suppress(OSError), filler.open("ab") as file:
            file.write(bytes(4 * 2**20))
        assert server.post("/jobs", content=small.read_bytes()).status_code == 507
        assert server.rows(earlier) == rows
        assert server.delete(f"/jobs/{victim}").status_code == 204

        filler.unlink()
        assert server.rows(server.send_dump(small)) == rows
        assert len(server.get("/jobs").json()) == 2

        bystander = server.send_dump(long, merge=False)
        server.progressed(bystander, 1)
        parts = {f"dump_tensor_data/{n}.npy": bytes(2**19) for n in range(12)}
        answer = server.post("/jobs", content=zipped({"dump.json": small.read_bytes(), **parts}))
        assert answer.status_code == 507
        assert len(server.rows(bystander)) == CALLS


@needs("unshare")
def test_after_a_clean_stop_the_store_opens_on_a_full_disk(tmp_path):
    code = """if True:
        import contextlib, pathlib, sys
        from checker.service.models import Job
        from checker.service.store import Store

        data = pathlib.Path(sys.argv[1])
        with contextlib.closing(Store(data)) as store:
            store.begin("a")
            store.add(Job(id="a", kind="check", dumps=[], uploaded=False, options={}, key="k"))
        with contextlib.suppress(OSError):
            (data / "filler").write_bytes(bytes(2**21))
        with contextlib.closing(Store(data)) as store:
            print(store.get("a").key)
            store.remove("a")
            print(store.get("a"))
    """
    command = [*on_small_disk(tmp_path, "1m"), sys.executable, "-c", code, tmp_path]
    assert subprocess.check_output(command, text=True).split() == ["k", "None"]


def test_clients_that_stall_and_programs_that_linger(tmp_path):
    environment = without_mindspore(tmp_path)
    with (tmp_path / "site/sitecustomize.py").open("a") as file:
        file.write("""
if "serve" in sys.orig_argv:
    import checker.service.connections, checker.service.server
    checker.service.connections.STALL_SECONDS = checker.service.server.SHUTDOWN_SECONDS = 2
elif "job_process" in " ".join(sys.orig_argv):
    import subprocess, checker.analysis.graph
    checker.analysis.graph.to_svg = lambda _: subprocess.run(["sleep", "600"])
""")
    environment["PYTHONPATH"] += os.pathsep + str(Path(__file__).parents[2])
    spec = tensor([2])
    dump = write_dump(tmp_path / "dump", call("Mint.exp.0", [spec], [spec], grads=[spec], gradients=[spec]))
    with (tmp_path / "log").open("w") as log, serving(tmp_path / "data", log=log, **environment) as server:
        job_id = server.send_dump(dump, kind="graph")
        layout = until(lambda: living(server.family(), lambda child: child.name() == "sleep"))
        server.post(f"/jobs/{job_id}/cancel")
        until(lambda: gone(layout))

        address = (server.base_url.host, server.base_url.port)
        with socket.create_connection(address, timeout=100) as client:
            client.sendall(b"GET /jo")
            assert client.recv(1) == b""
        with socket.create_connection(address) as client:
            client.sendall(b"POST /jobs HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{")
            until(lambda: list(tmp_path.glob("data/incoming/*")))
            server.process.terminate()
            assert server.process.wait(100) == 0
    assert "Traceback" not in (tmp_path / "log").read_text()


def test_a_store_of_a_newer_version_is_refused(tmp_path):
    Store(tmp_path).close()
    with closing(sqlite3.connect(tmp_path / "jobs.sqlite")) as database:
        database.execute("PRAGMA user_version = 2")
    with pytest.raises(OutputError, match="format 2"):
        Store(tmp_path)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (lambda server, home: ["--data-dir", home / "data"], "another server is using"),
        (lambda server, home: ["--port", str(server.base_url.port)], "in use"),
        (lambda server, home: ["--dump-root", home / "absent"], "dump_root"),
    ],
)
def test_a_server_that_cannot_start_says_why(server, home, tmp_path, options, named):
    command = [*APICHECK, "serve", "--port", "0", "--data-dir", tmp_path, *options(server, home)]
    ended = subprocess.run(command, env=os.environ, capture_output=True, text=True, timeout=60)
    assert (ended.returncode, named in ended.stderr) == (2, True), ended.stderr
