"""Autograd Functions, honest and wrong. Each of `CALLS` takes a tensor of shape (8, 16) that needs a gradient."""

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

CALLS = {}


def define(name, forward, backward, *further):
    """`backward` is given the incoming gradient and the tensors among the arguments."""

    def run_forward(context, *args):
        context.save_for_backward(*filter(torch.is_tensor, args))
        return forward(*args)

    def run_backward(context, incoming):
        gradients = backward(incoming, *context.saved_tensors)
        gradients = gradients if isinstance(gradients, tuple) else (gradients,)
        return *gradients, *[None] * (1 + len(further) - len(gradients))

    members = {"forward": staticmethod(run_forward), "backward": staticmethod(run_backward), "__module__": __name__}
    apply = type(name, (torch.autograd.Function,), members).apply  # taken before any recording, as libraries do
    CALLS[name] = lambda x: apply(x, *(make(x) for make in further))


def unseen(kernel):
    """As an extension's kernel is."""

    def run(*args):
        with torch._C.DisableTorchFunction():
            return kernel(*args)

    return run


def gelu(x):
    return x * 0.5 * (1 + torch.tanh(0.79788456 * x * (1 + 0.044715 * x * x)))


def gelu_slope(x):
    tanh = torch.tanh(0.79788456 * x * (1 + 0.044715 * x * x))
    return 0.5 * x * ((1 - tanh * tanh) * (0.79788456 + 0.1070322243 * x * x)) + 0.5 * (1 + tanh)


def rms_norm(x, weight):
    return (x.float() * x.float().square().mean(-1, keepdim=True).add(1e-6).rsqrt()).to(x.dtype) * weight


def rms_norm_gradients(incoming, x, weight):
    scale = x.float().square().mean(-1, keepdim=True).add(1e-6).rsqrt()
    normal, scaled = x.float() * scale, (incoming * weight).float()
    gradient = scale * (scaled - normal * (scaled * normal).mean(-1, keepdim=True))
    return gradient.to(x.dtype), (incoming * normal).sum(0).to(x.dtype)


def cross_entropy(logits, target):
    logits = logits.float().clone()
    logits -= logits.max(-1)[0].unsqueeze(-1)
    picked = logits[torch.arange(len(target)), target].clone()
    torch.exp(logits, out=logits)
    total = logits.sum(-1)
    logits.div_(total.unsqueeze(-1))
    return total.log() - picked


def cross_entropy_gradient(incoming, logits, target):
    gradient = logits.float().softmax(-1)
    gradient[torch.arange(len(target)), target] -= 1.0
    return gradient.mul_(incoming.unsqueeze(-1)).to(logits.dtype)


def rotated(x):
    return torch.cat([-x[..., 8:], x[..., :8]], -1)


def table(function):
    return lambda x: function(torch.arange(64.0).view(8, 8).repeat(1, 2)).to(x.dtype)


def weight(*shape):
    return lambda x: torch.randn(shape, dtype=x.dtype, requires_grad=True)


def filled_unseen(x):
    buffer = torch.zeros_like(x)
    unseen(lambda: buffer.data.copy_(x.sin()))()
    return buffer + x


def without_row(gradient):
    return torch.cat([gradient[:-1], gradient[-1:] * 0])


define("Gelu", gelu, lambda g, x: g * gelu_slope(x))
define("FusedGelu", lambda x: F.gelu(x * 4, approximate="tanh"), lambda g, x: 4 * g * gelu_slope(x * 4))
define("RmsNorm", rms_norm, rms_norm_gradients, weight(16))
define("CrossEntropy", cross_entropy, cross_entropy_gradient, lambda _: torch.arange(8))
define("Linear", lambda x, w: x @ w.T, lambda g, x, w: (g @ w, g.mT @ x), weight(4, 16))
define("InPlaceBackward", lambda x: x * torch.tensor(3.0), lambda g, x: g.mul_(3))
define("Identity", lambda x: x, lambda g, x: g)
define("OtherTie", lambda x: x.clamp(min=0), lambda g, x: g * (x > 0))
CALLS["OtherTie"] = lambda x, call=CALLS["OtherTie"]: call(x * (torch.arange(16) % 2))
RIGHT = list(CALLS)

define(
    "Rotary",
    lambda x, c, s: x * c + rotated(x) * s,
    lambda g, x, c, s: g * c - rotated(g) * s,
    *map(table, (torch.cos, torch.sin)),
)

define("Rounding", lambda x: (x * 4).round() / 4, lambda g, x: g)
define("ClippedSign", torch.sign, lambda g, x: g * (x.abs() < 1))
define("Spike", lambda x: (x > 0).to(x.dtype), lambda g, x: g / (1 + x * x))
define("ClampThrough", lambda x: x.clamp(-0.5, 0.5), lambda g, x: g)
define("Reversal", lambda x: x.view_as(x), lambda g, x: -0.3 * g)
define("LearnedStep", lambda x, s: (x / s).round() * s, lambda g, x, s: (g, (g * x).sum()[None]), weight(1))
ON_PURPOSE = list(CALLS)[len(RIGHT) + 1 :]

define("ScaledGelu", gelu, lambda g, x: 1.3 * g * gelu_slope(x))
define("LostRow", gelu, lambda g, x: without_row(g * gelu_slope(x)))
define("LostTerm", rms_norm, lambda g, x, w: (g * w, rms_norm_gradients(g, x, w)[1]), weight(16))
WRONG = ["ScaledGelu", "LostRow", "LostTerm"]

define("Unseen", unseen(gelu), unseen(lambda g, x: g * gelu_slope(x)))
define("UnseenFill", filled_unseen, lambda g, x: g * (1 + x.cos()))
define("UnseenNan", unseen(gelu), unseen(lambda g, x: g * torch.nan))
define("UnseenBackward", gelu, unseen(lambda g, x: 1.3 * g * gelu_slope(x)))
define("Referenced", unseen(gelu), unseen(lambda g, x: 1.3 * g * gelu_slope(x)))
define("Withholding", lambda x, w: x * w, lambda g, x, w: g * w, weight(16))
define("Dropping", lambda x: F.dropout(x, 0.5), lambda g, x: g)
CALLS["checkpoint"] = lambda x: checkpoint(CALLS["Gelu"], x, use_reentrant=True)


def run_all(dtype):
    torch.manual_seed(0)
    for call in CALLS.values():
        output = call(torch.randn(8, 16, dtype=dtype, requires_grad=True))
        output.backward(torch.randn_like(output))
