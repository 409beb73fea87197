"""Where the sample dumps and msprobe are. Neither is part of the project."""

import os
from pathlib import Path

SHARED = Path(os.environ.get("APICHECK_SHARED", Path(__file__).resolve().parents[2] / "shared"))
DUMPS = SHARED / "dumps"
PEER_RUNNER = SHARED / "tools" / "run_peer.py"
WIDE_STEP = SHARED / "tools" / "wide_step.py"


def print_table(header: list[str], rows: list[list[str]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(row) + " |", flush=True)
    print()
