"""Two steps of a small net in GRAPH_MODE, under MindSpore's kernel dump: python train.py FOLDER"""

import json
import os
import sys
from collections import OrderedDict
from pathlib import Path

import numpy as np

folder = Path(sys.argv[1])
common = {"dump_mode": 0, "path": str(folder / "dump"), "net_name": "Net", "iteration": "all", "saved_data": "tensor"}
common |= {"input_output": 0, "kernels": [], "support_device": [0]}
settings = {"common_dump_settings": common, "e2e_dump_settings": {"enable": True, "trans_flag": True}}
(folder / "settings.json").write_text(json.dumps(settings))
os.environ["MINDSPORE_DUMP_CONFIG"] = str(folder / "settings.json")

import mindspore as ms  # noqa: E402
from mindspore import nn, ops  # noqa: E402


class Net(nn.Cell):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 4, 3, stride=2, has_bias=True)
        self.batch_norm = nn.BatchNorm2d(4)
        self.pool = nn.MaxPool2d(2, 1)
        self.layer_norm = nn.LayerNorm((4,), epsilon=1e-3)
        # Its kernels' files get names that are too long, and so numbers in their place.
        self.head = nn.SequentialCell(OrderedDict({"a_long_name" * 20: nn.Dense(32, 3)}))

    def construct(self, x):
        x = self.pool(ops.relu(self.batch_norm(self.conv(x))))
        x = ops.transpose(x.reshape(4, 4, 4, 4), (0, 2, 3, 1))
        x = ops.gelu(self.layer_norm(x), approximate="tanh")
        x = ops.relu6(x.half()).float()  # the CPU runs this in float32, and labels its files float16
        x = ops.transpose(ops.cat([x[:, 2:], x[:, :2]], 2), (0, 3, 1, 2))
        return self.head(x.reshape(4, 2, 32).sum(1))


ms.set_device("CPU")
ms.set_context(mode=ms.GRAPH_MODE)
ms.set_seed(0)
random = np.random.default_rng(0)
data = random.normal(size=(8, 2, 10, 10)).astype("f4"), random.normal(size=(8, 3)).astype("f4")
net = Net()
model = ms.train.Model(net, nn.MSELoss(), nn.Adam(net.trainable_params(), 0.01))
model.train(1, ms.dataset.NumpySlicesDataset(data, shuffle=False).batch(4))
