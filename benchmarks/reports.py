"""The time and memory that writing the result files takes, by the number of calls."""

import resource
import tempfile
import time
from pathlib import Path

from checker.records import Row
from checker.reports.files import write_reports
from tests.reports.runs import row, run


def main() -> None:
    print("| Calls | Cases | CPU seconds | Peak MiB, with the rows | report.html MiB |\n|---:|---:|---:|---:|---:|")
    for calls, cases in ((100_000, 100), (100_000, 100_000), (1_000_000, 100)):
        first = [row(f"Mint.op{n % 100}.{n}", "pass" if n % 50 else "error", "pass") for n in range(cases)]
        merged = (first[n % cases] for n in range(cases, calls))
        rows = first + [Row(f"{r.api}.{n}", r.api, r.result, r.name) for n, r in enumerate(merged, cases)]
        with tempfile.TemporaryDirectory() as folder:
            start = time.process_time()
            write_reports(run(Path(folder), *rows))
            seconds, page = time.process_time() - start, Path(folder, "report.html").stat().st_size / 2**20
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(f"| {calls:,} | {cases:,} | {seconds:.1f} | {peak:.0f} | {page:.1f} |")


if __name__ == "__main__":
    main()
