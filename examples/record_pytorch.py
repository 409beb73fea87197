"""From a PyTorch model to a report: python examples/record_pytorch.py [FOLDER]"""

import sys
from pathlib import Path

import torch
from torch import nn

import checker


def main(folder: Path) -> None:
    torch.manual_seed(0)
    device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else "cpu"
    model = nn.Sequential(
        nn.Embedding(100, 32),
        nn.TransformerEncoderLayer(32, nhead=4, dim_feedforward=64, batch_first=True),
        nn.Linear(32, 100),
    ).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    text = torch.randint(100, (2, 17), device=device)

    with checker.record(folder / "dump", model, task="tensor") as recording:
        logits = model(text[:, :-1])
        nn.functional.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten()).backward()
        optimizer.step()

    run = checker.check(recording.dumps[0], folder / "results")
    findings = sum(row.result.status.is_finding for row in run.rows)
    print(f"{len(run.rows)} calls, {findings} findings: {run.folder / 'report.html'}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else "apicheck-example"))
