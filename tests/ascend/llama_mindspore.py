"""One training step of a small Llama in bfloat16, on MindSpore's fused operators for Ascend."""

import mindspore as ms
import numpy as np
from mindspore import mint, nn, ops
from mindspore.mint.nn import functional
from mindspore.ops.operations.nn_ops import FlashAttentionScore

VOCABULARY, WIDTH, HEADS, LENGTH, HIDDEN = 96, 64, 2, 16, 80
HEAD = WIDTH // HEADS
_random = np.random.default_rng(0)


def weight(name, *shape, mean=0.0):
    return ms.Parameter(ms.Tensor(_random.normal(mean, shape[-1] ** -0.5, shape), ms.bfloat16), name)


class Norm(nn.Cell):
    def __init__(self):
        super().__init__()
        self.weight = weight("weight", WIDTH, mean=1.0)

    def construct(self, x):
        return ops.rms_norm(x, self.weight, 1e-6)[0]


class Linear(nn.Cell):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = weight("weight", outputs, inputs)

    def construct(self, x):
        return functional.linear(x, self.weight)


class Llama(nn.Cell):
    def __init__(self):
        super().__init__()
        self.table = weight("table", VOCABULARY, WIDTH)
        self.norms = nn.CellList([Norm() for _ in range(3)])
        self.qkv, self.mix = Linear(WIDTH, 3 * WIDTH), Linear(WIDTH, WIDTH)
        self.up, self.down = Linear(WIDTH, 2 * HIDDEN), Linear(HIDDEN, WIDTH)
        self.gate, self.head = Linear(WIDTH, WIDTH), Linear(WIDTH, VOCABULARY)
        self.attention = FlashAttentionScore(HEADS, scale_value=HEAD**-0.5, input_layout="BSND")

    def construct(self, tokens):
        x = functional.embedding(tokens, self.table)
        x = x + self.mix(self.attend(self.norms[0](x)))
        hidden = self.norms[1](x)
        gate = functional.softmax(functional.silu(self.gate(hidden)), -1)
        x = x + self.down(ops.swiglu(self.up(hidden))) * gate
        return self.head(self.norms[2](x))

    def attend(self, x):
        steps = mint.arange(LENGTH).float()
        angles = mint.unsqueeze(steps, 1) * mint.exp(mint.arange(0, HEAD, 2).float() * -0.3)
        angles = mint.reshape(mint.cat([angles, angles], -1), (1, LENGTH, 1, HEAD))
        cos, sin = mint.cos(angles).to(x.dtype), mint.sin(angles).to(x.dtype)
        q, k, v = mint.chunk(self.qkv(x).reshape(-1, LENGTH, 3 * HEADS, HEAD), 3, 2)
        q, k = ops.rotary_position_embedding(q, cos, sin, 0), ops.rotary_position_embedding(k, cos, sin, 0)
        future = mint.triu(mint.ones((LENGTH, LENGTH), dtype=ms.uint8), 1)
        return self.attention(q, k, v, None, None, None, future)[3].reshape(x.shape)


def prepare():
    """The model, its optimizer, and a function that runs one step."""
    ms.set_device("Ascend")
    ms.runtime.launch_blocking()  # its queues wait by spinning, which on a busy host starves the rig's kernels
    model = Llama()
    optimizer = mint.optim.AdamW(model.trainable_params(), lr=0.01)
    text = ms.Tensor(_random.integers(VOCABULARY, size=(2, LENGTH + 1)))

    def forward():
        logits = model(text[:, :-1]).float()
        loss = functional.cross_entropy(logits.reshape(-1, VOCABULARY), text[:, 1:].reshape(-1))
        return loss + 1e-4 * mint.mean(mint.sum(logits * logits, -1))

    def step():
        loss, gradients = ms.value_and_grad(forward, None, optimizer.parameters)()
        optimizer(gradients)
        return float(loss.asnumpy())

    return model, optimizer, step
