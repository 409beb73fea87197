"""Whole-process time and memory, side by side with msprobe: `python -m benchmarks.speed [WORK ...]`.

WORK is the name of a row, or a glob such as `wide-*`. msprobe runs if PEER_PYTHON names a Python that has it.
"""

import argparse
import fnmatch
import gzip
import json
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil

from benchmarks.corpus import DUMPS, PEER_RUNNER, WIDE_STEP, print_table
from benchmarks.floor import floor_seconds
from benchmarks.huge import HUGE, write_dump
from benchmarks.service import round_trip
from tests.service.servers import serving

SCRATCH = tempfile.TemporaryDirectory(prefix="apicheck-bench-")
WIDE = ("wide-tensor", "wide-statistics")
APICHECK = [sys.executable, "-m", "checker"]


@dataclass
class Usage:
    seconds: float
    gigabytes: float  # the peak of the proportional set sizes of all its processes together
    printed: str = ""


def measured(command: list[object]) -> Usage:
    peak, finished = 0, threading.Event()

    def watch() -> None:
        nonlocal peak
        while not finished.wait(0.25):
            with suppress(psutil.Error):
                peak = max(peak, sum(p.memory_full_info().pss for p in [process, *process.children(recursive=True)]))

    with tempfile.TemporaryFile() as log:
        started = time.monotonic()
        process = psutil.Popen(list(map(str, command)), stdout=log, stderr=log, cwd=Path(__file__).parents[1])
        threading.Thread(target=watch).start()
        status, seconds = process.wait(), time.monotonic() - started
        finished.set()
        log.seek(0)
        printed = log.read().decode()[-2000:]
        if status not in (0, 1):
            raise SystemExit(printed)
    return Usage(seconds, peak / 1e9, printed)


def new_folder() -> Path:
    return Path(tempfile.mkdtemp(dir=SCRATCH.name))


@cache
def dump_file(name: str) -> Path:
    folder = DUMPS / name
    if name == "million-records":
        return _repeated(dump_file("ms-llama-stats"), 1_000_000)
    if name in ("large-shapes", "experts"):
        measured([sys.executable, "-m", "benchmarks.models", name, folder := new_folder()])
    elif name == "optimizer":
        measured([sys.executable, "-m", "benchmarks.optimizer", folder := new_folder()])
    elif name in HUGE:
        write_dump(HUGE[name](), folder := new_folder())
    elif name in WIDE:
        measured([sys.executable, WIDE_STEP, folder := new_folder(), name.removeprefix("wide-")])
        os.sync()  # or the disk would still be busy with it
    return next(folder.rglob("dump.json*"))


def _repeated(source: Path, records: int) -> Path:
    data, target = json.loads(gzip.decompress(source.read_bytes()))["data"], new_folder() / "dump.json"
    texts = [(name.rsplit(".", 2), json.dumps(record, indent=1)) for name, record in data.items()]
    with target.open("w") as file:
        file.write('{"task": "statistics", "level": "L1", "framework": "mindspore", "data": {')
        for number in range(records):
            (api, count, direction), text = texts[number % len(texts)]
            count = int(count) + number // len(texts) * len(texts)
            file.write(f'{"," if number else ""}\n"{api}.{count}.{direction}": {text}')
        file.write("}}")
    return target


@cache
def peer(name: str) -> Usage | None:
    python = os.environ.get("PEER_PYTHON")
    return measured([python, PEER_RUNNER, dump_file(name), new_folder()]) if python else None


def command_line(name: str, *options: str) -> Usage:
    return measured([*APICHECK, "run", dump_file(name), "-o", new_folder(), *options])


def service_job(name: str) -> Usage:
    """From POST to the CSV, as the second job of a running service."""
    with serving(new_folder()) as server:
        round_trip(server, dump_file(name))
        time.sleep(1)  # a person does not post back to back
        return Usage(round_trip(server, dump_file(name)), 0.0)


def wide_step(mode: str) -> Usage:
    """The step's own time, without the imports and the making of its weights."""
    usage = measured([sys.executable, WIDE_STEP, new_folder(), mode])
    return Usage(float(usage.printed.split()[-1]), usage.gigabytes)


# Name: the dump, how it is run, and whether msprobe runs it too.
WORK: dict[str, tuple[str, Callable[[str], Usage], bool]] = {
    **{
        name: (name, command_line, True)
        for name in (
            "ms-llama-stats",
            "ms-llama-stats-fp16",
            "pt-gpt2-stats",
            "large-shapes",
            "experts",
            *WIDE,
            "ms-cnn-stats",
        )
    },
    "ms-cnn-stats:service": ("ms-cnn-stats", service_job, True),
    **{
        f"{name}:no-merge": (name, lambda name: command_line(name, "--no-merge"), True)
        for name in ("ms-llama-stats", "ms-llama-stats-fp16", "large-shapes")
    },
    "wide-step": ("plain", wide_step, False),
    "wide-step:check": ("check", wide_step, False),
    "optimizer": ("optimizer", command_line, False),
    "million-records": ("million-records", command_line, False),
}
# These take minutes on a CPU.
ONLY_BY_NAME = {name: (name, command_line, False) for name in ("pt-llama-gpu-stats", *HUGE)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"Rows: {', '.join(WORK | ONLY_BY_NAME)}")
    parser.add_argument("work", nargs="*")
    parser.add_argument("--no-floor", action="store_true", help="leave out the floors, each of which is another run")
    options = parser.parse_args()
    labels = [] if options.work else list(WORK) if DUMPS.is_dir() else ["large-shapes", "experts"]
    for glob in options.work:
        labels += fnmatch.filter(WORK | ONLY_BY_NAME, glob) or parser.error(f"no row is called {glob}; see --help")

    rows = [["`apicheck --help`", f"{measured([*APICHECK, '--help']).seconds:.2f} s", *[""] * 5]]
    for label in labels:
        name, run, with_peer = (WORK | ONLY_BY_NAME)[label]
        ours, theirs = run(name), peer(name) if with_peer else None
        has_floor = with_peer and run is not service_job and not options.no_floor
        floor = f"{floor_seconds(dump_file(name), merge='no-merge' not in label):.1f} s" if has_floor else ""
        cells = [f"{theirs.seconds:.1f} s", f"{theirs.seconds / ours.seconds:.1f}x"] if theirs else ["", ""]
        memory = [f"{usage.gigabytes:.2f} GB" if usage and ours.gigabytes else "" for usage in (ours, theirs)]
        rows.append([label, f"{ours.seconds:.2f} s", *cells, floor, *memory])
        print(*rows[-1], sep="  ", file=sys.stderr)
    print_table(["Work", "apicheck", "msprobe", "Ratio", "Floor", "Memory", "msprobe's memory"], rows)


if __name__ == "__main__":
    main()
