"""Real arguments and incoming gradients for the injected faults, from one step of a pretrained language model."""

from collections.abc import Iterator

import torch

from bench_functions.api import Arguments

MODEL = "distilbert/distilgpt2"
# The repeats make the model nearly certain of many tokens.
_TEXT = "The loss went wrong on the new device, so the engineers dumped one step and checked each operator. " * 4
_LOSS_SCALE = 1024


def real_calls() -> Iterator[tuple[str, Arguments, torch.Tensor]]:
    """Each with its API's name and its incoming gradient, in float32."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, tokens = AutoModelForCausalLM.from_pretrained(MODEL), AutoTokenizer.from_pretrained(MODEL)(_TEXT).input_ids
    seen = {}

    def keep(module: torch.nn.Module, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> None:
        output.retain_grad()
        seen[module] = inputs[0][0], output

    blocks, table = model.transformer.h[::2], model.transformer.wte
    for block in blocks:
        for module in (block.ln_2, block.attn.c_attn, block.mlp.c_fc, block.mlp.act):
            module.register_forward_hook(keep)
    table.register_forward_hook(keep)
    ids = torch.tensor([tokens])
    result = model(ids, labels=ids)
    (result.loss * _LOSS_SCALE).backward()

    def call(name: str, incoming: torch.Tensor, *args: object, **kwargs: object) -> tuple[str, Arguments, torch.Tensor]:
        arguments = Arguments(list(args), kwargs)
        return name, arguments.with_tensors([x.detach().contiguous() for x in arguments.tensors]), incoming.contiguous()

    for block in blocks:
        (x, y), weight = seen[block.ln_2], block.ln_2.weight
        yield call("Functional.layer_norm", y.grad[0], x, x.shape[1:], weight)
        yield call("Functional.rms_norm", y.grad[0], x, x.shape[1:], weight, 1e-6)
        yield call("Torch.mul", y.grad[0], x, weight)
        yield call("Torch.sum", y.grad[0, :, 0], x, -1)
        x, y = seen[block.mlp.c_fc]
        yield call("Torch.matmul", y.grad[0], x, block.mlp.c_fc.weight)
        x, y = seen[block.mlp.act]
        yield call("Functional.gelu", y.grad[0], x)
        y = seen[block.attn.c_attn][1]
        q, k, v, *gradients = (
            part.view(1, len(tokens), -1, 64).transpose(1, 2) for part in (*y.chunk(3, -1), *y.grad.chunk(3, -1))
        )
        arguments = q[:, :2], k[:, :1], v[:, :1]
        yield call(
            "Functional.scaled_dot_product_attention", gradients[2][:, :2], *arguments, is_causal=True, enable_gqa=True
        )
        yield call(
            "Functional.softmax", (gradients[2] @ v.mT).detach()[0].flatten(0, 1), (q @ k.mT / 8)[0].flatten(0, 1), -1
        )
    logits, targets = result.logits[0, :-1], ids[0, 1:]
    for chosen in (slice(None), logits.log_softmax(-1).gather(1, targets[:, None])[:, 0].topk(4).indices):
        yield call("Functional.cross_entropy", torch.tensor(float(_LOSS_SCALE)), logits[chosen], targets[chosen])
    used, numbers = ids[0].unique(return_inverse=True)
    yield call("Functional.embedding", seen[table][1].grad[0], numbers, table.weight[used])
