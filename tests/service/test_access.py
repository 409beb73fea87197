"""Who gets in without the token, over real connections to a server of our own."""

import json
import os
import socket
import subprocess

import pytest
from checker.service.connections import owner_of

from tests.processes import needs
from tests.service.servers import negations, serving, without_mindspore

STRANGER = 4321


def listener_on(host):
    try:
        return socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError:
        pytest.skip(f"this machine has no {host}")


def as_stranger(url, *options):
    command = ["curl", "-q", "-sSg", "--noproxy", "*", "--write-out", "\n%{http_code}", *options, url]
    body, _, status = subprocess.check_output(command, user=STRANGER, text=True).rpartition("\n")
    return int(status), body


@needs("curl")
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_another_user_of_the_host_needs_the_token(tmp_path, host):
    listener_on(host).close()
    with serving(tmp_path / "data", "--host", host, **without_mindspore(tmp_path)) as server:
        job = server.ended(server.send_dump(negations(tmp_path, 1)))
        token_file, job_url = tmp_path / "data/token", f"{server.url}/jobs/{job['id']}"
        token = token_file.read_text()
        for url, *options in (
            (f"{server.url}/jobs",),
            (f"{server.url}/jobs", "--data", "{}"),
            (f"{server.url}/metrics", "--header", "Authorization: Bearer wrong"),
            (f"{job_url}/result.csv", "--header", "X-Forwarded-For: 127.0.0.1"),
            (job_url, "--request", "DELETE"),
        ):
            status, body = as_stranger(url, *options)
            assert (status, str(token_file) in json.loads(body)["detail"]) == (401, True)
        assert as_stranger(job_url, "--header", f"Authorization: Bearer {token}")[0] == 200
        assert as_stranger(f"{server.url}/shared/{job['id']}/{job['key']}/result.csv")[0] == 200
        assert as_stranger(f"{server.url}/health")[0] == 200
        assert token not in server.printed + as_stranger(server.url)[1]
        assert token_file.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("header", ["X-Forwarded-For", "Forwarded", "X-Real-IP", "Via"])
def test_the_owners_proxy_does_not_let_everyone_in(server, home, header):
    proxied = {header: "127.0.0.1", "Host": "apicheck.example"}
    assert server.get("/jobs", headers=proxied).status_code == 401
    token = (home / "data/token").read_text()
    assert server.get("/jobs", headers=proxied | {"Authorization": f"Bearer {token}"}).status_code == 200


@pytest.mark.parametrize(("host", "dialled"), [("127.0.0.1",) * 2, ("::1",) * 2, ("127.0.0.1", "::ffff:127.0.0.1")])
def test_a_connection_has_an_owner_only_while_its_client_holds_it(host, dialled):
    listener_on("::1" if ":" in dialled else dialled).close()
    with listener_on(host) as listener:
        client = socket.create_connection((dialled, listener.getsockname()[1]))
        with client, listener.accept()[0] as accepted:
            assert owner_of(accepted) == os.geteuid()
            client.shutdown(socket.SHUT_WR)
            assert owner_of(accepted) == os.geteuid()
            client.close()
            assert owner_of(accepted) is None  # the kernel now calls it root's


def test_where_the_system_does_not_tell_there_is_no_owner(monkeypatch):
    monkeypatch.delattr(socket, "AF_NETLINK")
    with listener_on("127.0.0.1") as listener, socket.create_connection(listener.getsockname()) as client:
        assert owner_of(client) is None
