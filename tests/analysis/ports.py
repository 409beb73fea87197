"""A small GPT from each framework's own layers. Words choose how it is written, and which bugs it has."""

import math

import mindspore as ms
import numpy as np
import torch
from mindspore import mint

import checker

BATCH, LENGTH, WIDTH, HEADS, WORDS, PADS = 3, 10, 24, 4, 40, 4
SIZE = WIDTH // HEADS


class _Norm:
    def run(self, x):
        epsilon = 1e-3 if "epsilon" in self.words else 1e-5
        if "plainnorm" not in self.words:
            return self.functional.layer_norm(x, (WIDTH,), self.weight, self.bias, eps=epsilon)
        centred = x - x.mean(-1, True)
        variance = (centred * centred).sum(-1, True) / (WIDTH - ("unbiased" in self.words))
        return centred / self.ops.sqrt(variance + epsilon) * self.weight + self.bias


class _Block:
    def build(self):
        self.first, self.second = self.norm(), self.norm()
        self.query, self.key, self.value, self.out = (self.dense(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = self.dense(WIDTH, 56), self.dense(56, WIDTH)

    def attend(self, q, k, v, hidden):
        words = self.words
        if "sdpa" in words:
            return self.functional.scaled_dot_product_attention(q, k, v, ~hidden)
        scale = 1 / math.sqrt(WIDTH if "scale" in words else SIZE)
        k = k.swapaxes(2, 3)
        scores = self.ops.matmul(q * scale, k) if "prescale" in words else self.ops.matmul(q, k) * scale
        fill = -1e4 if "addmask" in words else -1e9
        scores = scores + hidden.float() * fill if "addmask" in words else scores.masked_fill(hidden, fill)
        return self.ops.matmul(self.functional.softmax(scores, -2 if "axis" in words else -1), v)

    def activate(self, x):
        if "plaingelu" in self.words:
            return x * 0.5 * (self.ops.erf(x / math.sqrt(2)) + 1)
        if "relu" in self.words:
            return self.functional.relu(x)
        return self.gelu(x, approximate="tanh") if "tanh" in self.words else self.gelu(x)

    def run(self, x, hidden):
        normed = self.first(x)
        parts = self.query(normed), self.key(normed), self.value(normed)
        q, k, v = (part.reshape(BATCH, LENGTH, HEADS, SIZE).swapaxes(1, 2) for part in parts)
        mixed = self.attend(q, self.freeze(k) if "detach" in self.words else k, v, hidden)
        mixed = mixed if "heads" in self.words else mixed.swapaxes(1, 2)
        mixed = self.out(mixed.reshape(BATCH, LENGTH, WIDTH))
        x = mixed + x if "swapped" in self.words else (normed if "residual" in self.words else x) + mixed
        return x + self.down(self.activate(self.up(self.second(x))))


class _Model:
    def run(self, tokens, padding, labels):
        future = self.ops.triu(self.ops.ones((LENGTH, LENGTH)), 2 if "peek" in self.words else 1) > 0
        hidden = self.ops.logical_or(future, padding[:, None, None, :] == 0)
        x = self.table(tokens)
        for block in self.blocks if "renamed" in self.words else self.layers:
            x = block(x, hidden)
        logits = self.head(x).reshape(-1, WORDS).float()
        smoothing = 0.1 if "smoothing" in self.words else 0.0
        return self.cross_entropy(logits, labels.reshape(-1), label_smoothing=smoothing)


def _pytorch(words):
    nn = torch.nn
    shared = {"words": words, "ops": torch, "functional": nn.functional}

    def layer(kind, **members):
        return type(kind.__name__[1:], (nn.Module, kind), shared | {"forward": kind.run} | members)()

    def norm():
        made = layer(_Norm)
        made.weight, made.bias = nn.Parameter(torch.ones(WIDTH)), nn.Parameter(torch.zeros(WIDTH))
        return made

    model = layer(_Model, cross_entropy=staticmethod(nn.functional.cross_entropy))
    members = {"norm": staticmethod(norm), "dense": nn.Linear, "freeze": staticmethod(torch.detach)}
    members["gelu"] = staticmethod(lambda x, **options: nn.functional.gelu(x, **options))
    model.table, model.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
    return model, nn.ModuleList(layer(_Block, **members) for _ in range(2))


def _mindspore(words):
    nn = ms.nn
    shared = {"words": words, "ops": mint, "functional": mint.nn.functional}

    def layer(kind, **members):
        return type(kind.__name__[1:], (nn.Cell, kind), shared | {"construct": kind.run} | members)()

    def norm():
        if "plainnorm" not in words:
            return nn.LayerNorm((WIDTH,), epsilon=1e-3 if "epsilon" in words else 1e-7 if "default" in words else 1e-5)
        made = layer(_Norm)
        made.weight, made.bias = ms.Parameter(mint.ones(WIDTH)), ms.Parameter(mint.zeros(WIDTH))
        return made

    def cross_entropy(logits, labels, **options):
        return ms.ops.cross_entropy(logits, labels.astype(ms.int32), **options)

    model = layer(_Model, cross_entropy=staticmethod(cross_entropy))
    members = {"norm": staticmethod(norm), "dense": nn.Dense, "freeze": staticmethod(ms.ops.stop_gradient)}
    members["gelu"] = staticmethod(lambda x, **options: ms.ops.gelu(x, **options))
    model.table, model.head = nn.Embedding(WORDS, WIDTH), nn.Dense(WIDTH, WORDS)
    return model, nn.CellList([layer(_Block, **members) for _ in range(2)])


def _weights(parameters, words):
    rng = np.random.default_rng(0)
    for name, parameter in parameters:
        shape = tuple(parameter.shape)
        values = rng.standard_normal(shape) / math.sqrt(shape[-1]) + name.endswith(("first.weight", "gamma"))
        values += name.endswith("second.weight")
        if name.endswith("1.out.weight") and "transposed" in words:
            values = values.T.copy()
        if name.endswith("1.up.bias") and "bias" in words:
            values = np.zeros(shape)
        yield parameter, values.astype("float32")


def _batch(words):
    tokens = np.random.default_rng(1).integers(0, WORDS, (BATCH, LENGTH))
    padding = np.ones_like(tokens)
    padding[1, slice(PADS) if "left" in words else slice(-PADS, None)] = 0
    labels = tokens[::-1] if "padloss" in words else np.where(padding, tokens[::-1], -100)
    return tokens, np.ones_like(padding) if "nomask" in words else padding, labels.copy()


def _optimizer(framework, parameters, words):
    rate, decay = 2e-3 if "rate" in words else 1e-3, 0.1 if "decay" in words else 0.0
    parameters = parameters[:-2] if "frozen" in words else parameters
    if framework == "pytorch":
        if "sgd" in words:
            return torch.optim.SGD(parameters, rate * 100, momentum=0.9)
        return torch.optim.AdamW(parameters, rate, weight_decay=decay, foreach="foreach" in words)
    if "sgd" in words:
        return ms.nn.Momentum(parameters, rate * 100, 0.9)
    if "uncorrected" in words:
        return ms.nn.AdamWeightDecay(parameters, rate, eps=1e-8)
    return ms.nn.Adam(parameters, rate)


def record_port(folder, framework, words, **options):
    """Records a step. With the word `step` it ends with the optimizer's update."""
    model, blocks = (_pytorch if framework == "pytorch" else _mindspore)(words)
    for block in blocks:
        block.build()
    setattr(model, "blocks" if "renamed" in words else "layers", blocks)
    if framework == "pytorch":
        for parameter, values in _weights(model.named_parameters(), words):
            parameter.data = torch.from_numpy(values).to(torch.bfloat16 if "bfloat16" in words else torch.float32)
        optimizer, batch = _optimizer(framework, list(model.parameters()), words), map(torch.tensor, _batch(words))
        with checker.record(folder, model, **options):
            model(*batch).backward()
            if "step" in words:
                optimizer.step()
        return folder
    for name, parameter in model.parameters_and_names():
        parameter.name = name
    for parameter, values in _weights(model.parameters_and_names(), words):
        parameter.set_data(ms.Tensor(values))
    optimizer, batch = _optimizer(framework, model.trainable_params(), words), list(map(ms.Tensor, _batch(words)))
    with checker.record(folder, model, **options):
        _, gradients = ms.value_and_grad(model, None, optimizer.parameters)(*batch)
        if "step" in words:
            optimizer(gradients)
    return folder
