"""What share of the calls in torch's OpInfo samples get a verdict, as PyTorch calls and as their mint counterparts."""

import argparse
import re
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

from bench_functions.counterparts import to_mindspore
from benchmarks.opinfo import Sample, torch_samples, write_dump
from checker import check
from checker.records import SkipReason, Status


def mint_samples(samples: Iterable[Sample]) -> Iterator[Sample]:
    for name, arguments in samples:
        found = to_mindspore(name, arguments) if name.startswith(("Torch.", "Functional.")) else None
        if found and found[0].startswith("Mint"):
            yield found[0].replace(".linalg", ""), found[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtypes", default="float32,bfloat16,int32")
    parser.add_argument("--samples", type=int, default=1, help="of each API in each dtype")
    parser.add_argument("--apis", default="", help="a regular expression")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--frameworks", default="pytorch,mindspore")
    parser.add_argument("-o", "--out", type=Path, help="keep the dumps and the reports here")
    args = parser.parse_args()
    dtypes = [getattr(torch, name) for name in args.dtypes.split(",")]
    samples = [
        sample for dtype in dtypes for sample in torch_samples(dtype, args.samples, re.compile(args.apis).search)
    ]
    print(
        "| Dump | APIs | Calls | No kernel | Verdicts among the rest | Refused | Warnings | Other errors |\n|---|"
        + "--:|" * 7
    )
    with tempfile.TemporaryDirectory() as scratch:
        for framework in args.frameworks.split(","):
            folder = (args.out or Path(scratch)) / framework
            dump = write_dump(folder, framework, samples if framework == "pytorch" else mint_samples(samples))
            rows = check(dump, folder / "results", device=args.device, merge=False, timeout=5).rows
            statuses = Counter(row.result.status for row in rows)
            absent = sum(row.result.forward.skip_reason is SkipReason.NO_KERNEL for row in rows)
            share = (len(rows) - statuses[Status.SKIP]) / (len(rows) - absent)
            # A real dump holds no such call: MindSpore rejects some forms that torch takes, such as 0-d inputs.
            refused = sum(row.result.forward.message.startswith("the device raised") for row in rows)
            counts = [len({row.api for row in rows}), len(rows), absent, f"{share:.1%}", refused]
            counts += [statuses[Status.WARNING], statuses[Status.ERROR] - refused]
            print("|", " | ".join(map(str, [framework, *counts])), "|")


if __name__ == "__main__":
    main()
