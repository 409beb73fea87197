"""A real Ray cluster of two nodes.

Ray listens on every interface and calls on cloud metadata and statistics hosts, so the cluster lives in a network
namespace that has only loopback. The nodes have mount namespaces in which the test's own files do not exist.
"""

import json
import os
import secrets
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

from tests.dumps import call, tensor, write_dump
from tests.processes import living, needs, signal_each, until
from tests.service.servers import APICHECK, csv_rows, serving

pytest.importorskip("ray")
pytestmark = needs("unshare", "ip")

HEAD = "127.0.0.2:6379"  # Ray swaps 127.0.0.1 for the host's outward address
REFERENCES = """
import torch
from bench_functions.api import Api, Kind
from bench_functions.registry import register
register("mindspore", "Custom.twice", Api(lambda x: torch.add(x, x), Kind.POINTWISE))
"""


class Network:
    def __init__(self, holder, home, private):
        self.prefix = ["nsenter", "--target", str(holder.pid), "--user", "--net", "--preserve-credentials"]
        self.private, self.home = private, home
        (home / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks the metadata hosts which cloud it is in
        self.environment = {
            "HOME": str(home),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "",  # it reports even that reports are off
            "PYTHONUNBUFFERED": "1",
        }

    def start(self, *command, **options):
        return subprocess.Popen([*self.prefix, *command], env=os.environ | self.environment, text=True, **options)

    def output(self, *command):
        process = self.start(*command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        return process.communicate(timeout=300)[0], process.returncode

    @contextmanager
    def node(self, address, *options):
        hidden = ["unshare", "--mount", "sh", "-c", f'mount -t tmpfs tmpfs {self.private} && exec "$@"', "sh"]
        ray = [Path(sys.executable).with_name("ray"), "start", "--block", "--node-ip-address", address]
        ray += ["--num-cpus", "1", "--object-store-memory", "100000000", "--disable-usage-stats", *options]
        log = self.home / f"{address}.log"
        with log.open("w") as file, self.start(*hidden, *ray, stdout=file, stderr=file, start_new_session=True) as node:
            try:
                until(lambda: "--block" in log.read_text() or node.poll() is not None)
                assert node.poll() is None, log.read_text()
                yield node
            finally:
                kill(node)


def kill(node):
    """As a power cut would: every process of the node at once."""
    with suppress(psutil.NoSuchProcess, ProcessLookupError):
        family = psutil.Process(node.pid).children(recursive=True)
        os.killpg(node.pid, signal.SIGKILL)
        signal_each(family, signal.SIGKILL)


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    isolated = ["unshare", "--map-root-user", "--net", "sh", "-c", "ip link set lo up && echo up && exec cat"]
    with ExitStack() as stack:
        holder = stack.enter_context(subprocess.Popen(isolated, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        if not holder.stdout.readline():
            pytest.skip("cannot make a network namespace")
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # short, since Ray's sockets lie in it
        network = Network(holder, home, tmp_path_factory.mktemp("private"))
        network.environment["TMPDIR"] = str(home)
        stack.enter_context(network.node("127.0.0.2", "--head", "--include-dashboard=false"))
        yield network


@pytest.fixture(scope="module")
def dump(network):
    """Synthesised calls, recorded ones, a wrong one, a user's operator, a collective and a lost file."""
    values, large = np.arange(1, 7, dtype=np.float32), np.ones(5_000_000, dtype=np.float32)
    shapes = [tensor([n + 1, 3]) for n in range(150)]
    path = write_dump(
        network.private / "dump/step0/rank0",
        call("Mint.abs.0", [values], [values]),
        call("Mint.neg.0", [values], [values]),
        call("Mint.neg.1", [large], [-large]),
        call("Custom.twice.0", [values], [2 * values]),
        call("MintDistributed.all_reduce.0", [values], [4 * values]),
    )
    write_dump(network.private / "dump/step0/rank1", call("MintDistributed.all_reduce.0", [3 * values], [4 * values]))
    sines = (call(f"Mint.sin.{n}", [spec], [spec], grads=[spec], gradients=[spec]) for n, spec in enumerate(shapes))
    write_dump(network.private / "dump/step1/rank0", *sines)
    (path.parent / "dump_tensor_data" / "0.npy").unlink()
    (network.private / "ours.py").write_text(REFERENCES)
    return network.private / "dump"


def tables(folder):
    return [csv_rows(path.read_bytes()) for path in sorted(folder.glob("*.csv"))]


def test_the_verdicts_are_the_local_ones_although_a_node_dies(network, dump, tmp_path):
    command = [*APICHECK, "run", dump, "--quiet", "--reference", network.private / "ours.py", "-o"]
    assert subprocess.run([*command, tmp_path / "local"]).returncode == 1
    journal = tmp_path / "ray" / "journal.jsonl"
    with network.node("127.0.0.3", "--address", HEAD) as node:
        run = network.start(*command, tmp_path / "ray", "--ray", HEAD)

        def workers():  # forked from the fork server of an actor
            family = psutil.Process(node.pid).children(recursive=True)
            return living(family, lambda each: "forkserver" in " ".join(psutil.Process(each.ppid()).cmdline()))

        signal_each(until(workers), signal.SIGSTOP)  # so that the node is sure to hold a case when it dies
        until(lambda: journal.exists() and journal.read_text().count("\n") > 20)
        assert run.poll() is None
        kill(node)
        assert run.wait(300) == 1
    assert tables(tmp_path / "ray") == tables(tmp_path / "local")
    assert [row[1] for row in tables(tmp_path / "ray")[1][:7]] == ["SKIP", "error", *["pass"] * 5]
    assert len({(tmp_path / run / "repro/step0_rank0_Mint.neg.0.py").read_text() for run in ("local", "ray")}) == 1


@needs("curl")
def test_the_service_on_the_cluster_and_on_a_public_address(network, dump, tmp_path):
    options = ("--ray", HEAD, "--host", "0.0.0.0", "--dump-root", dump)
    with serving(tmp_path, *options, prefix=network.prefix, **network.environment) as server:
        token = (tmp_path / "token").read_text()
        assert f"Token: {token}" in server.printed

        def curl(path, *arguments):
            url = f"http://127.0.0.1:{server.base_url.port}{path}"
            return json.loads(network.output("curl", "-s", "--noproxy", "*", url, *arguments)[0])

        assert "token" in curl("/jobs")["detail"]
        signed = ("-H", f"Authorization: Bearer {token}")
        unwanted = f"/jobs/{curl('/jobs?path=step1', '-X', 'POST', *signed)['id']}"
        until(lambda: curl(unwanted, *signed)["progress"]["done"])
        assert curl(f"{unwanted}/cancel", "-X", "POST", *signed)["state"] == "cancelled"
        job = curl("/jobs?path=.&include=Mint.neg&include=Mint.sin.0", "-X", "POST", *signed)
        counts = curl(f"/jobs/{job['id']}?wait=200", *signed)["result"]["counts"]
        assert (counts["pass"], counts["error"]) == (2, 1)
        assert not server.workers()
        server.process.terminate()
        assert server.process.wait(60) == 0


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (["--ray", "127.0.0.2:1"], "cannot join the Ray cluster"),
        (["--ray", HEAD, "--device", "npu"], "no node of the Ray cluster has the resource NPU"),
    ],
)
def test_an_unusable_cluster_is_named(network, dump, tmp_path, options, named):
    output, status = network.output(*APICHECK, "run", dump, "-o", tmp_path, *options)
    assert (status, named in output) == (2, True), output


def test_an_npu_that_a_node_only_claims_to_have_is_not_replaced_by_its_cpu(network, dump, tmp_path):
    with network.node("127.0.0.4", "--address", HEAD, "--resources", '{"NPU": 1}'):
        output, status = network.output(*APICHECK, "run", dump, "-o", tmp_path, "--ray", HEAD)
    assert (status, "--device cpu" in output) == (2, True), output
