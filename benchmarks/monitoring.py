"""What weight-gradient monitoring adds to a step of GPT-2 (124M), and how long `checkpoints` and `config` take.

python -m benchmarks.monitoring [--device cuda] [--batch N] [--only monitor|commands]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional

from checker import Monitor, snapshot

WIDTH, HEADS, LAYERS, VOCABULARY, POSITIONS = 768, 12, 12, 50304, 1024


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.projection = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.projection(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Gpt2(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Parameter(torch.randn(VOCABULARY, WIDTH) * 0.02)
        self.positions = nn.Parameter(torch.randn(POSITIONS, WIDTH) * 0.02)
        self.layers = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        hidden = self.layers(functional.embedding(tokens, self.words) + self.positions)
        return functional.cross_entropy((hidden @ self.words.T).flatten(0, 1), tokens.roll(-1, 1).flatten())


def seconds(work: Callable[[], object], device: str = "cpu") -> float:
    torch.get_device_module(device).synchronize()
    start = time.perf_counter()
    work()
    torch.get_device_module(device).synchronize()
    return time.perf_counter() - start


def monitoring(folder: Path, device: str, batch: int) -> None:
    model = Gpt2().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    tokens = torch.randint(VOCABULARY, (batch, POSITIONS), device=device)
    on_cpu = device == "cpu"

    def train(steps: int, loss: Callable[[], torch.Tensor]) -> float:
        def run() -> None:
            for _ in range(steps):
                optimizer.zero_grad(set_to_none=True)
                with torch.autocast(torch.device(device).type, torch.bfloat16, enabled=not on_cpu):
                    value = loss()
                value.backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()

        return seconds(run, device) / steps

    def whole() -> torch.Tensor:
        return model(tokens)

    # A step on a CPU varies by more than the monitor costs, so there the cost is taken from steps with a trivial loss.
    def trivial() -> torch.Tensor:
        return sum((parameter.square().sum() for parameter in model.parameters()), torch.zeros(()))

    steps, loss = (1, trivial) if on_cpu else (20, whole)
    train(steps, loss)
    step = train(steps, whole)
    print(f"| Weight gradients, {device}, {batch} x {POSITIONS} tokens | Step | Added | Share |\n|---|---|---|---|")
    for label, keys in (("all six statistics", {}), ("min, max, mean, norm", {"ops": ["min", "max", "mean", "norm"]})):
        added = []
        for _ in range(5):
            plain = train(steps, loss)
            with Monitor(model, optimizer, out=folder / "monitor", wg_distribution=True, **keys):
                added.append(train(steps, loss) - plain)
        cost = statistics.median(added)
        print(f"| {label} | {step * 1000:,.1f} ms | {cost * 1000:,.1f} ms | {cost / step:.1%} |")


def command(label: str, folder: Path, *arguments: str) -> None:
    report = (
        "import atexit; atexit.register(lambda: print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]))"
    )
    program = f"{report}; import runpy; runpy.run_module('checker', run_name='__main__')"
    start = time.perf_counter()
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", program, *arguments], cwd=folder, env=environment, capture_output=True)
    assert done.returncode < 2, done.stderr
    print(f"| {label} | {time.perf_counter() - start:.1f} s | {int(done.stdout.split()[-1]) / 1024:,.0f} MB |")


def commands(folder: Path) -> None:
    print("| Command | Time | Peak memory |\n|---|---|---|")
    for size, model in (("one layer (28 MB)", Block()), ("GPT-2 (500 MB)", Gpt2())):
        state = model.state_dict()
        torch.save(state, folder / "a.pt")
        save_file(state, folder / "same.safetensors")
        save_file({name: value * 1.001 for name, value in state.items()}, folder / "other.safetensors")
        command(f"checkpoints, {size}, equal", folder, "checkpoints", "a.pt", "same.safetensors")
        command(f"checkpoints, {size}, all differ", folder, "checkpoints", "a.pt", "other.safetensors")
    for ranks in (1, 128):
        for name in "ab":
            layers = nn.Sequential(*(nn.Linear(2, 2) for _ in range(150)))
            with snapshot(
                path := folder / f"{name}{ranks}.json", layers, hyperparameters={f"x{n}": n for n in range(500)}
            ):
                layers(torch.randn(2))
            content = json.loads(path.read_bytes())
            content |= {"world_size": ranks, "ranks": dict.fromkeys(range(ranks), content["ranks"]["0"])}
            path.write_text(json.dumps(content))
        command(
            f"config, 300 weights x {ranks} rank(s), all differ", folder, "config", f"a{ranks}.json", f"b{ranks}.json"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--batch", type=int, help="sequences in a step (default: 1 on the CPU, otherwise 16)")
    parser.add_argument("--only", choices=("monitor", "commands"))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if args.only != "commands":
            monitoring(Path(scratch), args.device, args.batch or (1 if args.device == "cpu" else 16))
            print()
        if args.only != "monitor":
            commands(Path(scratch))


if __name__ == "__main__":
    main()
