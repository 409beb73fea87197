import socket
import subprocess
import sys
from pathlib import Path

import pytest
from checker.service.guards import device_within, dump_under
from hypothesis import given
from hypothesis import strategies as st

from checker.errors import InputError, OptionError
from tests.processes import until
from tests.service.servers import zipped


def leftovers(home):
    return [*home.glob("data/jobs/*"), *home.glob("data/incoming/*")]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "http://example.com"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Host": "example.com", "Origin": "http://example.com"}, 403),
        ({"Host": "localhost.example.com"}, 403),
        ({"Host": "localhost:9000", "Origin": "http://localhost:9000"}, 202),  # through an SSH tunnel
        ({"Host": "[::1]:9000"}, 202),
    ],
)
def test_other_web_sites_cannot_post(server, small, headers, status):
    assert server.post("/jobs?path=small", headers=headers).status_code == status


@pytest.mark.parametrize(
    ("query", "named"),
    [
        *((f"{name}=x", name) for name in ("references", "baseline", "out", "ray", "workers", "kind", "seed", "probe")),
        ("device=npu:0", "runs on cpu"),
        ("kind=graph&standard=L1", "takes no standard"),
        ("kind=compare", "two dumps"),
        ("kind=compare&map=a", "TARGET_NAME=GOLDEN_NAME"),
        ("level=L0", "takes no level"),
        ("path=small", "one dump"),
    ],
)
def test_bad_options_are_refused_by_name(server, home, small, query, named):
    answer = server.post(f"/jobs?{query}", content=small.read_bytes())
    assert (answer.status_code, named in answer.json()["detail"]) == (422, True)
    assert not leftovers(home)


def test_bad_bodies_are_refused_at_once_and_leave_nothing(server, home, small):
    dump = small.read_bytes()
    form = {"Content-Type": "multipart/form-data; boundary=b"}
    part = b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\n' + dump
    for status, named, request in [
        (422, "one dump", {}),
        (422, "cut short", {"content": dump[:-20]}),
        (422, "it is empty", {"files": {"file": ("dump.json", b"")}}),
        (422, "not a dump", {"content": b"hello"}),
        (422, "outside", {"content": zipped({"../../dump.json": dump})}),
        (422, "cut short", {"content": part, "headers": form}),
        (422, "malformed", {"content": b"--b\r\n\0\r\n", "headers": form}),
        (422, "query", {"files": {"file": dump}, "data": {"device": "cpu"}}),
        (422, "one dump", {"files": {"golden": dump}}),
        (413, "nests", {"content": b'{"data": {"a": ' + b"[" * 100_000}),
        (413, "larger", {"content": (b" " * 2**20 for _ in range(9))}),
        (413, "unpacks", {"content": claiming_to_unpack_to(2**31, zipped({"dump.json": dump}))}),
    ]:
        answer = server.post("/jobs", **request)
        assert (answer.status_code, named in answer.text, str(home) in answer.text) == (status, True, False), (
            answer.text
        )
        assert not leftovers(home)
    assert server.get("/jobs").json() == []


def claiming_to_unpack_to(size, archive):
    field = archive.index(b"PK\x01\x02") + 24
    return archive[:field] + size.to_bytes(4, "little") + archive[field + 4 :]


def test_a_declared_size_is_refused_unread_and_a_broken_upload_leaves_nothing(server, home):
    address = (server.base_url.host, server.base_url.port)
    head = b"POST /jobs HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
    with socket.create_connection(address) as client:
        client.sendall(head % 10**12)
        assert client.recv(12) == b"HTTP/1.1 413"
    with socket.create_connection(address) as client:
        client.sendall(head % 1000 + b"{")
        until(lambda: list(home.glob("data/jobs/*/upload/file/dump")))
    until(lambda: not leftovers(home))


def test_nothing_outside_the_dump_root_or_the_results_can_be_named(server, home, small):
    (home / "secret").mkdir()
    (home / "secret" / "dump.json").write_bytes(small.read_bytes())
    (home / "root" / "link").symlink_to(home / "secret")
    (home / "root" / "holder").mkdir()
    (home / "root" / "holder" / "dump.json").symlink_to(home / "secret" / "dump.json")
    for path in ("../secret", home / "secret", "link", "link/dump.json", "holder", "holder/dump.json", "a\0", ""):
        assert server.post("/jobs", params={"path": str(path)}).status_code == 422, path
    job = server.ended(server.send_dump(small))
    for name in ("%2e%2e/upload/file/dump", "%2e%2e/%2e%2e/%2e%2e/jobs.sqlite", str(small), "%00", "a" * 300):
        assert server.get(f"/jobs/{job['id']}/{name}").status_code == 404, name
    assert server.get(f"/shared/{job['id']}/{job['key']}/summary.json").status_code == 200
    assert server.get(f"/shared/{job['id']}/wrong/summary.json").status_code == 404


@given(st.lists(st.sampled_from(["..", ".", "", "small", "root", "data", "dump.json"]) | st.text(), max_size=6))
def test_a_path_never_leaves_the_root(home, small, parts):
    try:
        path = dump_under(home / "root", "/".join(parts))
    except InputError:
        return
    assert home / "root" in (path, *path.parents)


def test_a_job_gets_only_the_services_devices():
    assert device_within("npu:2,3", "auto") == device_within("npu:2,3", "npu") == "npu:2,3"
    assert [device_within("npu:2,3", asked) for asked in ("npu:3", "cpu")] == ["npu:3", "cpu"]
    assert device_within("auto", "cuda:1") == "cuda:1"
    for offered, asked in (("npu:2,3", "npu:0"), ("npu:2,3", "cuda"), ("cpu", "npu")):
        with pytest.raises(OptionError):
            device_within(offered, asked)


def test_generated_requests_get_documented_answers(server, small, tmp_path):
    job_id = server.ended(server.send_dump(small))["id"]
    (tmp_path / "schemathesis.toml").write_text(
        f'[[operations]]\ninclude-method = "GET"\nparameters = {{ "path.id" = "{job_id}" }}\n'
    )
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json", "--checks", checks]
    command += ["--phases", "examples,coverage,fuzzing", "--max-examples", "15", "--generation-deterministic"]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout
