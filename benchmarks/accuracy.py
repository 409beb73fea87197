"""How many labelled faults are caught, and how many correct kernels are flagged."""

import csv
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.corpus import DUMPS, print_table
from checker import check
from checker.records import Status


@dataclass
class Tally:
    faulty: int = 0
    correct: int = 0
    skipped: int = 0
    missed: list[str] = field(default_factory=list)
    false_alarms: list[str] = field(default_factory=list)

    def add(self, name: str, faulty: bool, status: Status) -> None:
        """A SKIP counts against both figures."""
        self.skipped += status is Status.SKIP
        self.faulty += faulty
        self.correct += not faulty
        if faulty and not status.is_finding:
            self.missed.append(name)
        if not faulty and status is not Status.PASS:
            self.false_alarms.append(name)

    def cells(self) -> list[str]:
        caught = self.faulty - len(self.missed)
        share = f"{caught} of {self.faulty} ({caught / self.faulty:.1%})" if self.faulty else ""
        return [share, f"{len(self.false_alarms)} of {self.correct}"]


def score_dump(folder: Path, **settings: Any) -> Tally:
    """Against the folder's labels.csv; without one, every call is correct."""
    with tempfile.TemporaryDirectory() as out:
        results = {row.name: row.result for row in check(folder, out, **settings).rows}
    tally = Tally()
    if not (folder / "labels.csv").exists():
        for name, result in results.items():
            tally.add(name, False, result.status)
        return tally
    with (folder / "labels.csv").open(newline="") as file:
        for label in csv.DictReader(file):
            verdict = results[label["call"]].verdicts[label["direction"]]
            tally.add(f"{' '.join(label.values())}: {verdict.message}", label["label"] == "faulty", verdict.status)
    return tally


def main() -> None:
    tallies = {}
    if DUMPS.is_dir():
        tallies["hard-kernels"] = score_dump(DUMPS / "hard-kernels")
        tallies["hard-kernels, `--standard msprobe`"] = score_dump(DUMPS / "hard-kernels", standard="msprobe")
        tallies["labelled-kernels"] = score_dump(DUMPS / "labelled-kernels")
        tallies["labelled-kernels, `--standard msprobe`"] = score_dump(DUMPS / "labelled-kernels", standard="msprobe")
        tallies["ms-real-defects, `--replay`"] = score_dump(DUMPS / "ms-real-defects", replay=True, timeout=5)
        tallies["pt-llama-gpu-tensor"] = score_dump(DUMPS / "pt-llama-gpu-tensor")
    print_table(["Set", "Caught", "False alarms"], [[name, *tally.cells()] for name, tally in tallies.items()])
    for name, tally in tallies.items():
        for kind, calls in (("missed", tally.missed), ("false alarm", tally.false_alarms)):
            for call in calls if "msprobe" not in name else ():
                print(f"{name}, {kind}: {call}")


if __name__ == "__main__":
    main()
