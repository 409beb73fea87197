"""Two compiled steps of the rig's Llama. MINDSPORE_DUMP_CONFIG says where their kernels are dumped."""

import mindspore as ms
import numpy as np
from mindspore.mint.nn import functional

from tests.ascend.llama_mindspore import LENGTH, VOCABULARY, prepare

model, optimizer, _ = prepare()
text = np.random.default_rng(0).integers(VOCABULARY, size=(2, LENGTH + 1))


def loss(tokens, labels):
    logits = model(tokens).float()
    return functional.cross_entropy(logits.reshape(-1, VOCABULARY), labels)


gradients = ms.grad(loss, None, optimizer.parameters)


@ms.jit(jit_level="O0")
def step(tokens, labels):
    found = gradients(tokens, labels)
    optimizer(found)
    return found[0]


for _ in range(2):
    step(ms.Tensor(text[:, :-1]), ms.Tensor(text[:, 1:].reshape(-1))).asnumpy()
