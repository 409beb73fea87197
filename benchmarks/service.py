"""A real service on loopback: a job's round trip, status requests under load, and what 1,000 jobs leave behind."""

import argparse
import asyncio
import json
import statistics
import tempfile
import time
from pathlib import Path

import psutil

from tests.conftest import CORPUS
from tests.service.servers import Server, negations, serving

CLIENTS = 50
POLL_SECONDS = 0.25


def round_trip(server: Server, dump: Path) -> float:
    start = time.perf_counter()
    server.rows(server.send_dump(dump))
    return time.perf_counter() - start


async def client(server: Server, dump: bytes, jobs: int, latencies: list[float]) -> int:
    """Submits and polls. It speaks HTTP itself: a client library would take more CPU than the service does."""
    reader, writer = await asyncio.open_connection(server.base_url.host, server.base_url.port)

    async def ask(request: str, body: bytes = b"") -> dict:
        writer.write(f"{request} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body)
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        return json.loads(await reader.readexactly(int(head.split(b"content-length:")[1].split()[0])))

    done = 0
    for _ in range(jobs):
        job = await ask("POST /jobs", dump)
        while not job["finished"]:
            await asyncio.sleep(POLL_SECONDS)
            start = time.perf_counter()
            job = await ask(f"GET /jobs/{job['id']}")
            latencies.append(time.perf_counter() - start)
        done += job["state"] == "done"
    writer.close()
    return done


def load(server: Server, dump: Path, jobs: int) -> str:
    latencies: list[float] = []

    async def crowd() -> list[int]:
        clients = (client(server, dump.read_bytes(), jobs // CLIENTS, latencies) for _ in range(CLIENTS))
        return await asyncio.wait_for(asyncio.gather(*clients), 300)

    start = time.perf_counter()
    done = sum(asyncio.run(crowd()))
    percentiles = statistics.quantiles(latencies, n=100)
    return (
        f"{done} of {jobs} jobs done in {time.perf_counter() - start:.0f} s; {len(latencies):,} status requests: "
        f"median {percentiles[49] * 1000:.1f} ms, 99th percentile {percentiles[98] * 1000:.1f} ms"
    )


def footprint(server: Server) -> str:
    process, family = psutil.Process(server.process.pid), server.family()
    everything = sum(each.memory_full_info().pss for each in (process, *family))
    return (
        f"server {process.memory_info().rss / 2**20:.0f} MiB, {process.num_fds()} open files, "
        f"{process.num_threads()} threads; with its {len(family)} processes {everything / 2**20:.0f} MiB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1000, help="of the soak run")
    parser.add_argument("--calls", type=int, default=300_000, help="of the huge dump")
    args = parser.parse_args()

    def show(name: str, figure: str) -> None:
        print(f"| {name} | {figure} |", flush=True)

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        small, huge = negations(folder / "small", 3, "mindspore"), negations(folder / "huge", args.calls, "mindspore")
        model = next(CORPUS.glob("ms-cnn-stats/**/dump.json"), None) or negations(folder / "model", 40, "mindspore")
        with serving(folder / "data", "--device", "cpu", APICHECK_LOG_LEVEL="WARNING") as server:
            print("| Measure | Figure |\n|---|---|")
            first, *later = (round_trip(server, model) for _ in range(6))
            show("POST to CSV, 40 or so calls", f"first {first:.2f} s, then {statistics.median(later):.2f} s")
            show("POST to CSV, 1 case", f"{statistics.median(round_trip(server, small) for _ in range(9)):.3f} s")
            busy = server.send_dump(huge, merge=False)
            show(f"{CLIENTS} clients beside a job of {args.calls:,} cases", load(server, small, 3 * CLIENTS))
            server.delete(f"/jobs/{busy}")
            for share in (1, 4):
                show(f"{CLIENTS} clients", load(server, small, args.jobs * share // 5))
                show("Then", footprint(server))


if __name__ == "__main__":
    main()
