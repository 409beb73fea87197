"""MindSpore's `Model.train`, with no word of apicheck. The batch of step N has N + 1 rows."""

import os
import sys

import mindspore as ms
import numpy as np
from mindspore import nn


def train(mode):
    ms.set_context(mode=getattr(ms, mode))
    ms.set_seed(0)
    network = nn.SequentialCell(nn.Dense(4, 8), nn.ReLU(), nn.Dense(8, 1))
    batches = [(np.full((rows, 4), 0.5, np.float32), np.ones((rows, 1), np.float32)) for rows in range(1, 5)]
    data = ms.dataset.GeneratorDataset(batches, ["x", "y"], shuffle=False)
    model = ms.train.Model(network, nn.MSELoss(), nn.Adam(network.trainable_params(), 0.01))
    model.train(1, data, dataset_sink_mode=False)
    return [weight.asnumpy().tolist() for weight in network.trainable_params()]


if __name__ == "__main__":
    if "MS_ROLE" in os.environ:  # under msrun
        ms.communication.init()
    print("weights", train(sys.argv[1]))
