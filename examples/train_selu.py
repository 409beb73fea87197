"""Fits a small MindSpore network to a known function. The script knows nothing of apicheck."""

import mindspore as ms
import numpy as np
from mindspore import nn, ops

STEPS = 30


class Network(nn.Cell):
    def __init__(self) -> None:
        super().__init__()
        self.hidden = nn.Dense(8, 32)
        self.head = nn.Dense(32, 1)

    def construct(self, x: ms.Tensor) -> ms.Tensor:
        return self.head(ops.selu(self.hidden(x)))


def make_batch() -> tuple[ms.Tensor, ms.Tensor]:
    x = np.random.default_rng(0).normal(size=(64, 8))
    y = x[:, :1] * x[:, 1:2]
    return ms.Tensor(x, ms.float32), ms.Tensor(y, ms.float32)


ms.set_seed(0)
model = Network()
optimizer = nn.SGD(model.trainable_params(), learning_rate=0.1, momentum=0.9)
inputs, targets = make_batch()
loss_and_gradients = ms.value_and_grad(lambda: ops.mse_loss(model(inputs), targets), None, optimizer.parameters)

if __name__ == "__main__":
    for step in range(1, STEPS + 1):
        loss, gradients = loss_and_gradients()
        optimizer(gradients)
        if step == 1 or step % 15 == 0:
            print(f"step {step}: loss {float(loss):.3f}")
