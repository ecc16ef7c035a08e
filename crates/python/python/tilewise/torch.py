"""A stand-in for PyTorch's attention."""

from itertools import product
from math import lcm

import torch
from torch import Tensor

from . import _operator

__all__ = ["scaled_dot_product_attention"]


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """As `torch.nn.functional.scaled_dot_product_attention`, for inference on the CPU.

    Raises:
        ValueError: For dropout, a tensor that needs a derivative, another device, float64, or shapes
            that do not fit.
    """
    _operator.check_no_dropout("dropout_p", dropout_p)
    causal_start = 0 if is_causal else None
    if attn_mask is not None and type(attn_mask).__name__ == "CausalBias":
        if is_causal:
            raise ValueError("attn_mask is a CausalBias, so is_causal must be false")
        is_lower_right = attn_mask.variant.name == "LOWER_RIGHT"  # type: ignore[attr-defined]
        causal_start = key.shape[-2] - query.shape[-2] if is_lower_right else 0
        attn_mask = None
    _operator.check_tensors(query=query, key=key, value=value, attn_mask=attn_mask)
    if torch.is_autocast_enabled("cpu"):
        query, key, value = (tensor.to(torch.get_autocast_dtype("cpu")) for tensor in (query, key, value))
    if not query.dtype == key.dtype == value.dtype:
        raise ValueError(
            f"query, key and value hold {query.dtype}, {key.dtype} and {value.dtype}: use one type"
        )

    rank = max(query.dim(), key.dim(), value.dim())
    is_like_query = _is_laid_out_like_query(query, key, value, attn_mask)
    if not _is_plain(query, key, value, enable_gqa):
        query, key, value = _broadcast(query, key, value, enable_gqa)
    if attn_mask is not None:
        attn_mask = _expanded_mask(attn_mask, (*query.shape[:-1], key.shape[-2]), rank)
    if rank > 4:
        return _attend_by_batch(query, key, value, attn_mask, causal_start, scale)
    order = _operator.LIKE_QUERY if is_like_query else _operator.HEAD_MAJOR
    out: Tensor = _operator.attention(query, key, value, attn_mask, None, causal_start, scale, None, order)
    return out if rank == 4 else out.view(out.shape[4 - rank :])


def _is_laid_out_like_query(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    """Whether PyTorch would use its fused kernel. Its other kernel gives a contiguous result."""
    if query.is_contiguous() or not 3 <= query.dim() == key.dim() == value.dim() <= 4:
        return False
    q, k, v = query.shape, key.shape, value.shape
    return (
        q[-1] == v[-1]
        and q[:-3] == k[:-3] == v[:-3]
        and k[-3] == v[-3] <= q[-3]
        and k[-2] > 0
        and query.stride(-1) == key.stride(-1) == value.stride(-1) == 1
        and (mask is None or mask.dim() in (2, query.dim()))
    )


def _is_plain(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> bool:
    """Whether the kernels take the shapes as they are."""
    if not query.dim() == key.dim() == value.dim() == 4:
        return False
    q, k, v = query.shape, key.shape, value.shape
    return q[0] == k[0] == v[0] and k[1] == v[1] and (enable_gqa or q[1] == k[1])


def _broadcast(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Gives the tensors the same batch axes, of which there is at least one, and the kernels' heads."""
    tensors = (query, key, value)
    shapes = (
        f"query, key and value have shapes {tuple(query.shape)}, {tuple(key.shape)} and {tuple(value.shape)}"
    )
    if min(tensor.dim() for tensor in tensors) < (3 if enable_gqa else 2):
        raise ValueError(f"{shapes}, but each needs an axis for {'heads, ' * enable_gqa}tokens and elements")
    query, key, value = (tensor[(None,) * (4 - tensor.dim())] for tensor in tensors)
    try:
        batch = torch.broadcast_shapes(query.shape[:-3], key.shape[:-3], value.shape[:-3])
        if enable_gqa:
            heads, kv_heads = query.shape[-3], lcm(key.shape[-3], value.shape[-3])
        else:
            [kv_heads] = torch.broadcast_shapes(key.shape[-3:-2], value.shape[-3:-2])
            [heads] = torch.broadcast_shapes(query.shape[-3:-2], (kv_heads,))
    except RuntimeError:
        raise ValueError(f"{shapes}, which do not broadcast with enable_gqa={enable_gqa}") from None

    def expanded(tensor: Tensor, heads: int) -> Tensor:
        if 1 < tensor.shape[-3] < heads:
            tensor = tensor.repeat_interleave(heads // tensor.shape[-3], -3)
        return tensor.expand(*batch, heads, -1, -1)

    return expanded(query, heads), expanded(key, kv_heads), expanded(value, kv_heads)


def _expanded_mask(mask: Tensor, shape: tuple[int, ...], rank: int) -> Tensor:
    extents = zip(reversed(mask.shape), reversed(shape), strict=False)
    if mask.dim() > rank or any(given != 1 and given != needed for given, needed in extents):
        raise ValueError(
            f"attn_mask has shape {tuple(mask.shape)}, which does not broadcast to {shape[-rank:]}"
        )
    return mask.expand(shape)


def _attend_by_batch(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    causal_start: int | None,
    scale: float | None,
) -> Tensor:
    """Makes calls along the longest batch axis, since flattening the axes could copy a broadcast one."""
    out = query.new_empty(*query.shape[:-1], value.shape[-1])
    batch = list(query.shape[:-3])
    longest = batch.index(max(batch))
    for index in product(
        *([slice(None)] if axis == longest else range(size) for axis, size in enumerate(batch))
    ):
        part = None if mask is None else mask[index]
        out[index] = _operator.attention(
            query[index],
            key[index],
            value[index],
            part,
            None,
            causal_start,
            scale,
            None,
            _operator.HEAD_MAJOR,
        )
    return out
