"""From a MindSpore model to a report: python examples/record_mindspore.py [FOLDER]"""

import sys
from pathlib import Path

import mindspore as ms
import numpy as np
from mindspore import nn, ops

import checker


def main(folder: Path) -> None:
    ms.set_seed(0)
    model = nn.SequentialCell(
        nn.Conv2d(3, 8, 3, stride=2),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.MaxPool2d(2, 2),
        nn.Flatten(),
        nn.Dense(128, 10),
    ).set_train()
    random = np.random.default_rng(0)
    images = ms.Tensor(random.normal(size=(4, 3, 16, 16)), ms.float32)
    labels = ms.Tensor(random.integers(10, size=4), ms.int32)
    step = ms.value_and_grad(lambda x, y: ops.cross_entropy(model(x), y), None, model.trainable_params())

    with checker.record(folder / "dump", model, task="tensor") as recording:
        step(images, labels)

    run = checker.check(recording.dumps[0], folder / "results")
    findings = sum(row.result.status.is_finding for row in run.rows)
    print(f"{len(run.rows)} calls, {findings} findings: {run.folder / 'report.html'}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else "apicheck-example"))
