"""Where DDP, FSDP and FSDP2 keep each parameter, and its gradient before it is reduced."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.nn.parallel import DistributedDataParallel


class Weight(NamedTuple):
    """A parameter as the optimizer sees it."""

    name: str
    parameter: torch.Tensor
    part: slice | None = None  # of FSDP's flat parameter
    groups: tuple[Any, ...] = ()  # the ranks that hold its other shards
    device: torch.device | None = None  # where those groups communicate


@dataclass
class GradientLeaf:
    """A tensor that autograd adds gradients to, and the parameters in it."""

    tensor: Any
    parts: dict[str, slice | None]
    reduces: Callable[[], bool | None]  # whether this backward pass ends in a reduction; None where we cannot know

    def when_made(self, hooks: ExitStack, watch: Callable[[torch.Tensor], None]) -> None:
        watch(self.tensor)

    def whole_gradient(self, gradient: torch.Tensor) -> torch.Tensor:
        return gradient


@dataclass
class _GatheredLeaf(GradientLeaf):
    """`tensor` is FSDP2's record of a parameter. It makes the gathered tensor in the first forward pass."""

    module: torch.nn.Module

    def when_made(self, hooks: ExitStack, watch: Callable[[torch.Tensor], None]) -> None:
        watched = None

        def look(*_: Any) -> None:
            nonlocal watched
            gathered = getattr(self.tensor, "_unsharded_param", None)
            if gathered is not watched and gathered is not None and gathered.requires_grad:
                watched = gathered
                watch(gathered)

        hooks.callback(self.module.register_forward_pre_hook(torch.compiler.disable(look)).remove)

    def whole_gradient(self, gradient: torch.Tensor) -> torch.Tensor:
        earlier = self.tensor.unsharded_accumulated_grad  # kept apart when reduction has a wider dtype
        return gradient if earlier is None else earlier + gradient


def find_weights(
    chunks: Sequence[torch.nn.Module], name_of: Callable[[int, str], str], paths: dict[int, str]
) -> tuple[list[Weight], list[GradientLeaf]]:
    weights: list[Weight] = []
    leaves: list[GradientLeaf] = []
    for index, chunk in enumerate(chunks):
        names = {id(parameter): name_of(index, path) for path, parameter in chunk.named_parameters()}
        gathered: set[int] = set()
        for module in chunk.modules():
            if handle := vars(module).get("_handle") if hasattr(module, "_fsdp_wrapped_module") else None:
                flat_weights, leaf = _flat(module, handle, paths)
                weights += flat_weights
                if flat_weights:
                    leaves.append(leaf)
                for parameter in (handle.flat_param, *(handle.flat_param._params or ())):
                    names.pop(id(parameter), None)
            for group, record in _fsdp2_records(module):
                if (key := id(record.sharded_param)) in names and key not in gathered:
                    gathered.add(key)
                    leaves.append(_GatheredLeaf(record, {names[key]: None}, _flag(group, "reduce_grads"), module))
        ddp = next((module for module in chunk.modules() if isinstance(module, DistributedDataParallel)), None)
        for parameter in chunk.parameters():
            if parameter.requires_grad and (name := names.get(id(parameter))):
                weights.append(_weight(name, parameter))
                if id(parameter) not in gathered:
                    leaves.append(GradientLeaf(parameter, {name: None}, _flag(ddp, "require_backward_grad_sync")))
    return weights, leaves


def _flag(owner: Any, name: str) -> Callable[[], bool | None]:
    return lambda: getattr(owner, name, None)


def _weight(name: str, parameter: Any) -> Weight:
    if not hasattr(parameter, "device_mesh"):
        return Weight(name, parameter)
    mesh = parameter.device_mesh
    groups = tuple(mesh.get_group(axis) for axis, how in enumerate(parameter.placements) if not how.is_replicate())
    return Weight(name, parameter, None, groups, torch.device(mesh.device_type))


def _fsdp2_records(module: Any) -> Iterator[tuple[Any, Any]]:
    if hasattr(type(module), "_get_fsdp_state"):
        state = module._get_fsdp_state()
        groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
        yield from ((group, record) for group in groups if group for record in group.fsdp_params)


def _flat(wrapper: Any, handle: Any, paths: dict[int, str]) -> tuple[list[Weight], GradientLeaf]:
    """FSDP joins a module's parameters into one vector, with padding between them, and gives each rank a slice."""
    flat = handle.flat_param
    groups = (handle.process_group,) if handle.uses_sharded_strategy else ()
    spans, start = [], 0
    for length, is_padding in zip(flat._numels_with_padding, flat._is_padding_mask, strict=True):
        if not is_padding:
            spans.append(slice(start, start + length))
        start += length
    weights = []
    parts: dict[str, slice | None] = {}
    for index, (origin, shard) in enumerate(zip(flat._param_infos, flat._shard_param_infos, strict=True)):
        name = f"{paths[id(origin.module)]}.{origin.param_name}".replace(":.", ":")
        offset = shard.offset_in_shard or 0
        parameter = flat._params[index] if flat._params else flat  # the first with use_orig_params
        part = None if flat._params else slice(offset, offset + (shard.numel_in_shard or 0))
        if parameter.requires_grad:
            weights.append(Weight(name, parameter, part, groups, handle.device))
            parts[name] = spans[index]
    return weights, GradientLeaf(flat, parts, _flag(wrapper, "_sync_gradients"))
