"""One training step of a small Llama in bfloat16, on torch_npu's fused operators."""

import torch
import torch_npu
from torch import nn
from torch.nn import functional

VOCABULARY, WIDTH, HEADS, LENGTH, HIDDEN = 96, 64, 2, 16, 80
HEAD = WIDTH // HEADS


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(WIDTH) + 0.5)

    def forward(self, x):
        return torch_npu.npu_rms_norm(x, self.weight, 1e-6)[0]


class Llama(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.norms = nn.ModuleList(Norm() for _ in range(3))
        self.qkv, self.mix = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH, bias=False)
        self.up, self.down = nn.Linear(WIDTH, 2 * HIDDEN, bias=False), nn.Linear(HIDDEN, WIDTH, bias=False)
        self.gate, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens):
        x = self.embed(tokens)
        x = x + self.mix(self.attend(self.norms[0](x)))
        hidden = self.norms[1](x)
        gate = torch.softmax(functional.silu(self.gate(hidden)), -1)
        x = x + self.down(torch_npu.npu_swiglu(self.up(hidden))) * gate
        return self.head(self.norms[2](x))

    def attend(self, x):
        steps = torch.arange(LENGTH, device=x.device).float()
        angles = steps[:, None] * torch.exp(torch.arange(0, HEAD, 2, device=x.device).float() * -0.3)
        angles = torch.cat([angles, angles], -1)[None, :, None]
        cos, sin = torch.cos(angles).to(x.dtype), torch.sin(angles).to(x.dtype)
        q, k, v = self.qkv(x).view(-1, LENGTH, 3 * HEADS, HEAD).chunk(3, 2)
        q, k = torch_npu.npu_rotary_mul(q, cos, sin), torch_npu.npu_rotary_mul(k, cos, sin)
        future = torch.triu(torch.ones(LENGTH, LENGTH, dtype=torch.bool, device=x.device), 1)
        return torch_npu.npu_fusion_attention(q, k, v, HEADS, "BSND", atten_mask=future, scale=HEAD**-0.5)[0].flatten(2)


def prepare():
    """The model, its optimizer, and a function that runs one step."""
    torch.manual_seed(0)
    model = Llama().to("npu", torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=True)
    text = torch.randint(VOCABULARY, (2, LENGTH + 1)).npu()

    def step():
        optimizer.zero_grad()
        logits = model(text[:, :-1]).float()
        loss = functional.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())
        loss = loss + 1e-4 * torch.mean(torch.sum(logits * logits, -1))
        loss.backward()
        optimizer.step()
        return loss.item()

    return model, optimizer, step
