"""Records a step whose AdamW takes all weights at once, as on accelerators: `python -m benchmarks.optimizer OUT`."""

import sys

import torch

from benchmarks.recording import build
from checker import record

if __name__ == "__main__":
    model, step = build(layers=24, width=1024, tokens=32)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    with record(sys.argv[1], model):
        step()
        optimizer.step()
