"""Which tensor an optimizer updates in place of each weight: Megatron and DeepSpeed give it float32 copies.

A copy may hold a share of one weight, or many weights in a row. Both libraries are optional, so what they keep is read
by the names of their attributes.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

# Lists of groups: the model's weights, and one copy for each.
_PAIRED_GROUPS = (
    ("float16_groups", "fp32_from_float16_groups"),  # Megatron
    ("model_float16_groups", "shard_fp32_from_float16_groups"),  # its distributed optimizer
    ("model_float16_groups", "shard_float16_groups"),  # the same, when the inner optimizer hides the copies
    ("model_fp32_groups", "shard_fp32_groups"),
    ("fp16_groups", "fp32_groups"),  # DeepSpeed without ZeRO, unfused
)
# One vector for each of `fp16_groups`: DeepSpeed without ZeRO, and ZeRO-3.
_JOINED_GROUPS = ("fp32_groups_flat", "fp32_partitioned_groups_flat")
# This rank's share of each group, in which `_hp_mapping` places a weight: ZeRO-1 and 2, and the bfloat16 optimizer.
_PARTITIONS = ("single_partition_of_fp32_groups", "fp32_groups_flat_partition")
_COMPARED_ELEMENTS = 4096


class Master(NamedTuple):
    tensor: torch.Tensor
    part: slice | None = None


def find_masters(weights: Sequence[Any], updated: Sequence[Any], keepers: Iterable[Any]) -> dict[int, Master]:
    """By the weight's id. `updated` are the tensors of the optimizers, and `keepers` what wraps those."""
    held = {id(tensor) for tensor in updated}
    found = {id(weight): Master(weight) for weight in weights if id(weight) in held}
    for weight in weights:
        if id(master := getattr(weight, "main_param", None)) in held:
            found[id(weight)] = Master(master)  # type: ignore[arg-type]
    for keeper in keepers:
        for weight, kept in _kept_by(vars(keeper), weights, held):
            found[id(weight)] = kept
    linked = {id(master.tensor) for master in found.values()}
    rest = [weight for weight in weights if id(weight) not in found]
    found.update(_by_value(rest, [tensor for tensor in updated if id(tensor) not in linked]))
    return {id(weight): found[id(weight)] for weight in weights if id(weight) in found}


def is_placeholder(weight: Any) -> bool:
    """Of its `grad`: Megatron's fused layers add to `main_grad` themselves, and hand autograd unset memory."""
    return getattr(weight, "grad_added_to_main_grad", False) and not getattr(weight, "zero_out_wgrad", False)


def accumulated(weight: Any) -> torch.Tensor | None:
    """The gradient of the step so far. Megatron moves each micro-batch's from `grad` to `main_grad`."""
    earlier = getattr(weight, "main_grad", None)
    if earlier is None or earlier is weight.grad:
        return weight.grad
    return earlier if weight.grad is None or is_placeholder(weight) else earlier + weight.grad


def _kept_by(members: dict[str, Any], weights: Sequence[Any], held: set[int]) -> Iterator[tuple[Any, Master]]:
    for own, copies in _PAIRED_GROUPS:
        for group, masters in zip(members.get(own, ()), members.get(copies, ()), strict=False):
            pairs = zip(group, masters, strict=False)
            yield from ((weight, Master(master)) for weight, master in pairs if id(master) in held)
    for name in _JOINED_GROUPS:
        for group, vector in zip(members.get("fp16_groups", ()), members.get(name, ()), strict=False):
            yield from _in_a_row(group, vector)
    for vectors in (members[name] for name in _PARTITIONS if name in members):
        for weight in weights:
            if mapping := getattr(weight, "_hp_mapping", None):
                address = mapping.hp_fragment_address
                part = slice(address.start, address.start + address.numel)
                yield weight, Master(vectors[mapping.param_group_index], part)


def _in_a_row(weights: Sequence[Any], vector: torch.Tensor) -> Iterator[tuple[Any, Master]]:
    start = 0
    for weight in weights:
        room = length = weight.numel()
        if hasattr(weight, "ds_numel"):  # ZeRO-3 pads each weight, to give all ranks equal shares
            room = weight.partition_numel()
            before = room * torch.distributed.get_rank(weight.ds_process_group)
            length = max(0, min(room, weight.ds_numel - before))
        yield weight, Master(vector, slice(start, start + length))
        start += room


def _by_value(weights: Sequence[Any], tensors: Sequence[Any]) -> Iterator[tuple[int, Master]]:
    """For copies that nothing links to their weights. Equal weights, such as fresh biases, pair up in their order."""
    waiting = [weight for weight in weights if weight.numel() and not hasattr(weight, "device_mesh")]
    for tensor in tensors:
        alike = (weight for weight in waiting if weight.shape == tensor.shape)
        if (weight := _original(tensor, 0, alike)) is not None:
            waiting = [other for other in waiting if other is not weight]
            yield id(weight), Master(tensor)
            continue
        start = 0
        while tensor.ndim == 1 and (weight := _original(tensor, start, waiting)) is not None:
            waiting = [other for other in waiting if other is not weight]
            yield id(weight), Master(tensor, slice(start, start + weight.numel()))
            start += weight.numel()


def _original(tensor: torch.Tensor, start: int, weights: Iterable[Any]) -> Any:
    """The first weight of which the tensor holds a copy, from that element on."""
    for weight in weights:
        # A parameter that is no wider belongs to another model, which may have had the same seed.
        is_twin = isinstance(tensor, torch.nn.Parameter) and tensor.itemsize <= weight.itemsize
        if is_twin or start + weight.numel() > tensor.numel():
            continue
        values = weight.detach().flatten()[:_COMPARED_ELEMENTS]
        copy = tensor.detach().flatten()[start : start + len(values)].to(values)
        if torch.allclose(copy, values, rtol=torch.finfo(values.dtype).eps, atol=0, equal_nan=True):
            return weight
    return None
