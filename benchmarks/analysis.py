"""Reading and analysing large dumps: python -m benchmarks.analysis [RECORDS]"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

_SHAPE = [4, 512, 1024]
_TYPICAL = {"Max": 4, "Min": -4, "Mean": 0.001, "Norm": 1000}
_LAYER = ("Mint.mul", "Mint.rsqrt", "MintFunctional.linear", "Mint.add", "MintFunctional.silu") * 5


def write_step(
    path: Path, records: int, noise: float = 0.0, fault: int = -1, overflow: int = -1, skip: int = 0
) -> None:
    """A chain of calls, as msprobe lays it out. From `fault` on the values are off; from `overflow` on, NaN."""
    values, rounding = random.Random(0), random.Random(1)

    def tensor(position: int) -> dict[str, Any]:
        size = (1 + noise * rounding.random()) * (1.01 if position >= fault >= 0 else 1)
        size *= float("nan") if position >= overflow >= 0 else 1
        statistics = {key: typical * size * values.uniform(1, 2) for key, typical in _TYPICAL.items()}
        return {"type": "mindspore.Tensor", "dtype": "Float32", "shape": _SHAPE, **statistics}

    calls = records // 2
    with path.open("w") as file:
        file.write('{"task": "statistics", "level": "L1", "framework": "mindspore", "data": {')
        flowing = tensor(-1)
        for position in range(2 * calls):
            number = min(position, 2 * calls - 1 - position)
            api = _LAYER[number % len(_LAYER)]
            given, flowing = flowing, tensor(position)
            weights = [tensor(-1)] if api.endswith(("mul", "linear", "add")) else []
            if position < calls:
                name, record = "forward", {"input_args": [given, *weights], "input_kwargs": {}, "output": [flowing]}
            else:
                name, record = "backward", {"input": [given], "output": [flowing, *weights]}
            if not skip or number % skip != skip - 1:
                file.write(f'{"," * bool(position)}\n "{api}.{number}.{name}": {json.dumps(record, indent=1)}')
        file.write("}}")


def measure(*arguments: str | Path) -> str:
    started = time.monotonic()
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, text=True)
    assert process.stdout
    answer = process.stdout.read().partition("\n")[0]
    usage = os.wait4(process.pid, 0)[2]
    seconds = time.monotonic() - started
    return f"{seconds:.1f} | {usage.ru_utime + usage.ru_stime:.1f} | {usage.ru_maxrss / 1024:,.0f} | {answer}"


def main(records: int) -> None:
    read = "import sys; from checker.dump.reader import read_dump; print(len(read_dump(sys.argv[1]).calls), 'calls')"
    with tempfile.TemporaryDirectory() as scratch:
        golden, off, nan, out = (Path(scratch, name) for name in ("golden.json", "off.json", "nan.json", "out"))
        write_step(golden, records)
        write_step(off, records, noise=1e-6, fault=records // 4, skip=97)
        write_step(nan, records, overflow=records // 4)
        print(f"| {records:,} records | Seconds | CPU seconds | Peak MiB | Answer |\n|---|--:|--:|--:|---|")
        print(f"| read | {measure('-c', read, golden)} |")
        for title, *arguments in (
            ("overflow, clean", "overflow", golden),
            ("overflow, three quarters NaN", "overflow", nan),
            ("compare, with a fault and 1% of calls missing", "compare", off, golden),
            ("graph", "graph", nan),
        ):
            print(f"| {title} | {measure('-m', 'checker', *arguments, '-o', out)} |", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 100_000)
