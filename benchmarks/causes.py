"""How often the likely cause of a finding matches the fault that a labelled kernel was given."""

import csv
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

from checker import check
from checker.reports.finding import cause_of
from tests.conftest import CORPUS

# For each fault, the causes that describe it truly. Any other cause that is named counts as wrong.
RIGHT = {
    "tail not written": ("tail not written",),
    "one NaN": ("NaN or overflow",),
    "overflow": ("NaN or overflow",),
    "underflow": ("NaN or overflow", "underflow"),  # the logarithm of the zero is infinite
    "scaled": ("constant scale",),
    "biased variance": ("constant scale",),
    "unbiased variance": ("constant scale",),
    "tf32": ("TF32",),
    "narrower dtype inside": ("half precision inside",),
    "narrow accumulator": ("narrow accumulator",),
    "bias dropped": ("missing bias", "all zeros"),  # the latter is the bias's gradient
    "cancellation": ("cancellation",),
    "last term dropped": ("term of each sum",),
    "strides ignored": ("wrong order",),
    "operands swapped": ("-1 times", "wrong order"),  # of a difference, and of a concatenation
}


def main() -> None:
    with tempfile.TemporaryDirectory() as out:
        rows = {row.name: row for row in check(CORPUS / "labelled-kernels", out).rows}
    tallies: dict[str, Counter[str]] = defaultdict(Counter)
    with Path(CORPUS, "labelled-kernels", "labels.csv").open() as file:
        for label in csv.DictReader(file):
            verdict = rows[label["call"]].result.verdicts[label["direction"]]
            if label["label"] == "faulty" and verdict.status.is_finding:
                fault, cause = label["fault"], cause_of(verdict)
                outcome = "right" if any(text in cause for text in RIGHT.get(fault, ())) else "wrong"
                for group in (fault if fault in RIGHT else "other faults", "**all**"):
                    tallies[group][outcome if cause else "none"] += 1
    print("| Fault | Right cause | Wrong cause | None named |\n|---|---:|---:|---:|")
    for fault in (*RIGHT, "other faults", "**all**"):
        print(f"| {fault} | {tallies[fault]['right']} | {tallies[fault]['wrong']} | {tallies[fault]['none']} |")


if __name__ == "__main__":
    main()
