"""The forms of rotary embedding that serving uses, and the steps that come before latent attention."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Generator, Tensor

from bench_functions.api import Kind, Table, Unsupported
from bench_functions.arguments import Arg, at_least_single
from bench_functions.ascend.caches import free_slots, written
from bench_functions.ascend.formats import per_token
from bench_functions.ascend.products import scaled_product
from bench_functions.ascend.rows import of_vllm, open_row, signed_row, unjudged
from bench_functions.constraints import wrapped
from bench_functions.fusion.elementwise import rotary
from bench_functions.fusion.norms import rms_norm

_NZ_STRIP = 16  # elements of a half-precision cache


def interleave_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The even elements go to the first half and stay there."""
    return rotary(at_least_single(torch.cat([x[..., ::2], x[..., 1::2]], -1)), cos, sin).to(x.dtype)


def partial_rope(x: Tensor, cos: Tensor, sin: Tensor, mode: str, part: Sequence[int]) -> Tensor:
    start, stop = part
    return torch.cat(
        [x[..., :start], rotary(at_least_single(x[..., start:stop]), cos, sin, mode).to(x.dtype), x[..., stop:]], -1
    )


def rotated_heads(x: Tensor, head_size: int, cos: Tensor, sin: Tensor, mode: str) -> Tensor:
    """`cos` and `sin` have a row for each token, and may cover only the start of each head."""
    heads = x.reshape(len(cos), -1, head_size)
    return partial_rope(heads, cos[:, None], sin[:, None], mode, (0, cos.shape[-1])).view(x.shape)


def cached_rope(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    cache: Tensor,
    head_size: int,
    mrope_section: Sequence[int] = (),
    rotary_mode: str = "half",
    cache_mode: str = "default",
    is_neox_style: bool = True,
) -> tuple[Tensor, ...]:
    """A cache row has the cosines, then the sines. With sections, each frequency follows one of several positions."""
    frequencies = torch.arange(cache.shape[1] // 2, device=cache.device)
    axis = torch.zeros_like(frequencies)
    if not any(mrope_section):
        positions = positions.reshape(1, -1)
    elif cache_mode == "interleave":
        sizes = frequencies.new_tensor(mrope_section)
        axis = (frequencies % 3).where(frequencies // 3 < sizes[frequencies % 3], 0)
    else:
        axis = torch.repeat_interleave(frequencies.new_tensor(mrope_section))
    cos, sin = (half[positions[axis].T.long(), frequencies] for half in cache.chunk(2, -1))
    if rotary_mode == "half" and is_neox_style:
        mode, cos, sin = "half", cos.repeat(1, 2), sin.repeat(1, 2)
    else:
        mode, cos, sin = "interleave", cos.repeat_interleave(2, 1), sin.repeat_interleave(2, 1)
    return tuple(rotated_heads(x, head_size, cos, sin, mode) for x in (query, key))


def _positions_in_cache(_: Generator, positions: Tensor, cache: Tensor, **__: Any) -> None:
    positions.copy_(wrapped(positions, len(cache)))


def _one_cache_for_all(generator: Generator, cache: Tensor, **named: Any) -> None:
    """torch_npu keeps the first cache that a process gives this operator, so every replay has the same angles."""
    _positions_in_cache(generator, cache=cache, **named)
    frequencies = 10000 ** -torch.linspace(0, 1, cache.shape[1] // 2)
    angles = torch.arange(len(cache))[:, None] * frequencies
    cache.copy_(torch.cat([angles.cos(), angles.sin()], -1))


def _strip(cache_mode: str) -> int:
    if cache_mode not in ("Norm", "PA", "PA_BNSD", "PA_BSND", "PA_NZ"):
        raise Unsupported(f"the reference does not cover cache_mode {cache_mode!r}")
    return _NZ_STRIP if cache_mode == "PA_NZ" else 0


def norm_rope_cache(
    kv: Tensor,
    gamma: Tensor,
    cos: Tensor,
    sin: Tensor,
    slots: Tensor,
    rope_cache: Tensor,
    latent_cache: Tensor,
    epsilon: float = 1e-5,
    cache_mode: str = "Norm",
    is_output_kv: bool = False,
) -> tuple[Any, ...]:
    """In mode `Norm` each sequence has a cache of its own, and its slots count within that."""
    latent, rope = rms_norm(kv[..., : len(gamma)], gamma, epsilon)[0], interleave_rope(kv[..., len(gamma) :], cos, sin)
    if cache_mode == "Norm":
        starts = torch.arange(len(kv), device=kv.device)[:, None] * rope_cache.shape[2]
        slots = (slots + starts).masked_fill(slots < 0, -1)
    caches = [written(*pair, slots, _strip(cache_mode)) for pair in ((rope_cache, rope), (latent_cache, latent))]
    return *caches, *((rope, latent) if is_output_kv and cache_mode != "Norm" else map(unjudged, (rope, latent)))


def _distinct_slots(
    generator: Generator, rope_cache: Tensor, slots: Tensor | None = None, cache_mode: str = "", **_: Any
) -> None:
    if slots is not None and cache_mode == "Norm":
        for row in slots:
            free_slots(row, rope_cache.shape[2], generator)
    elif slots is not None:
        free_slots(slots, rope_cache.shape[:2].numel(), generator)


def latent_prolog(
    x: Tensor,
    weight_dq: Tensor,
    weight_uq_qr: Tensor,
    weight_uk: Tensor,
    weight_dkv_kr: Tensor,
    rmsnorm_gamma_cq: Tensor,
    rmsnorm_gamma_ckv: Tensor,
    rope_sin: Tensor,
    rope_cos: Tensor,
    latent_cache: Tensor,
    rope_cache: Tensor,
    slots: Tensor | None = None,
    dequant_scale_x: Tensor | None = None,
    dequant_scale_w_dq: Tensor | None = None,
    dequant_scale_w_uq_qr: Tensor | None = None,
    dequant_scale_w_dkv_kr: Tensor | None = None,
    smooth_scales_cq: Any = 1,
    rmsnorm_epsilon_cq: float = 1e-5,
    rmsnorm_epsilon_ckv: float = 1e-5,
    cache_mode: str = "PA_BSND",
    query_norm_flag: bool = False,
    weight_quant_mode: int = 0,
    kv_cache_quant_mode: int = 0,
    qc_qr_scale: float = 1,
    kc_scale: float = 1,
    returns_caches: bool = False,
) -> tuple[Any, ...]:
    """The query's two parts, and the caches. The kernel stores each step in bfloat16, so the control does too."""
    if slots is None or weight_quant_mode > 2 or kv_cache_quant_mode or not latent_cache.is_floating_point():
        raise Unsupported("the reference covers bfloat16 and int8 weights, and paged caches in bfloat16")
    dtype, tokens = weight_uk.dtype, x.flatten(0, -2)
    cos, sin = (angles.reshape(len(tokens), 1, -1) for angles in (rope_cos, rope_sin))

    def project(rows: Tensor, weight: Tensor, scale: Tensor | None, row_scales: Tensor | None) -> Tensor:
        if scale is None or row_scales is None:
            return (at_least_single(rows) @ at_least_single(weight)).to(dtype)
        return scaled_product(rows, weight, scale.flatten(), row_scales.flatten()).to(dtype)

    compressed = project(tokens, weight_dq, dequant_scale_w_dq, dequant_scale_x)
    compressed, scales = rms_norm(compressed, rmsnorm_gamma_cq, rmsnorm_epsilon_cq)[0] * qc_qr_scale, None
    if dequant_scale_w_uq_qr is not None:
        levels, scales = per_token(at_least_single(compressed) * smooth_scales_cq)
        compressed = levels.usual
    heads = project(compressed, weight_uq_qr, dequant_scale_w_uq_qr, scales).unflatten(1, (len(weight_uk), -1))
    plain, rope = heads.tensor_split([weight_uk.shape[1]], -1)
    query = torch.einsum("tnd,ndc->tnc", at_least_single(plain), at_least_single(weight_uk)).to(dtype)
    queries = [part.unflatten(0, x.shape[:-1]) for part in (query, interleave_rope(rope, cos, sin))]

    latent, rope = project(tokens, weight_dkv_kr, dequant_scale_w_dkv_kr, dequant_scale_x).tensor_split(
        [len(rmsnorm_gamma_ckv)], -1
    )
    latent = rms_norm(latent, rmsnorm_gamma_ckv, rmsnorm_epsilon_ckv)[0] * kc_scale
    rows = (latent_cache, latent), (rope_cache, interleave_rope(rope[:, None], cos, sin))
    caches = [written(*pair, slots, _strip(cache_mode)) for pair in rows]
    if returns_caches:
        return *queries, *caches, unjudged(at_least_single(query).new_zeros(1))
    nothing = unjudged(at_least_single(query).new_empty(0))
    if not query_norm_flag:
        return *queries, nothing, unjudged(compressed.new_empty(0)), nothing, *caches
    norm = compressed.unflatten(0, x.shape[:-1])
    if scales is None:
        return *queries, nothing, norm, nothing, *caches
    # The int8 form follows the kernel's own roundings to bfloat16, so it may differ by several steps.
    return *queries, nothing, unjudged(norm), unjudged(scales[:, None].to(nothing.usual.dtype)), *caches


_PROLOG = (
    "token_x as x, weight_dq, weight_uq_qr, weight_uk, weight_dkv_kr, rmsnorm_gamma_cq, rmsnorm_gamma_ckv, rope_sin, "
    "rope_cos"
)
_PROLOG_CACHES = "kv_cache as latent_cache, kr_cache as rope_cache"
_PROLOG_WEIGHTS = Arg(1, "weight_dq"), Arg(2, "weight_uq_qr"), Arg(4, "weight_dkv_kr")
_CACHE_SCALES = "quant_scale_ckv: unsupported, quant_scale_ckr: unsupported"

TABLE: Table = {
    "NPU.npu_interleave_rope": signed_row(interleave_rope, "x, cos, sin", Kind.ROWWISE),
    "NPU.npu_mrope": signed_row(
        cached_rope, "positions, query, key, cos_sin_cache as cache, head_size", Kind.ROWWISE, _positions_in_cache
    ),
    "NPU._npu_rotary_embedding": signed_row(
        cached_rope,
        "positions, query, key, head_size, cos_sin_cache as cache, is_neox_style",
        Kind.ROWWISE,
        _one_cache_for_all,
        mutates=True,
    ),
    "NPU.npu_kv_rmsnorm_rope_cache": open_row(
        norm_rope_cache,
        "kv, gamma, cos, sin, index as slots, k_cache as rope_cache, ckv_cache as latent_cache, *, cache_mode='Norm', "
        "k_rope_scale: unsupported, c_kv_scale: unsupported, k_rope_offset: unsupported, c_kv_offset: unsupported, "
        "v: unsupported",
        Kind.ROWWISE,
        _distinct_slots,
        mutates=True,
        stored_in=(Arg(5, "k_cache"), Arg(6, "ckv_cache")),
    ),
    "NPU.npu_mla_prolog_v2": open_row(
        latent_prolog,
        f"{_PROLOG}, cache_index as slots, {_PROLOG_CACHES}, *, {_CACHE_SCALES}, returns_caches=True",
        valid=_distinct_slots,
        mutates=True,
        stored_in=(None, None, Arg(10, "kv_cache"), Arg(11, "kr_cache")),
        composite=False,
        in_nz=_PROLOG_WEIGHTS,
    ),
    "NPU.npu_mla_prolog_v3": open_row(
        latent_prolog,
        f"{_PROLOG}, {_PROLOG_CACHES}, *, cache_index as slots, {_CACHE_SCALES}, actual_seq_len: ignored, "
        "k_nope_clip_alpha: ignored, query_quant_mode: ignored, ckvkr_repo_mode: ignored, "
        "quant_scale_repo_mode: ignored, tile_size: ignored",
        valid=_distinct_slots,
        mutates=True,
        composite=False,
        in_nz=_PROLOG_WEIGHTS,
    ),
    **of_vllm(
        inplace_partial_rotary_mul=signed_row(
            partial_rope,
            "x, r1 as cos, r2 as sin, rotary_mode as mode, partial_slice as part",
            Kind.ROWWISE,
            mutates=True,
        )
    ),
}
