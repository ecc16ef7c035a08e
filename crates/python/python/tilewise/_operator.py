"""`torch.ops.tilewise.attention`, on tensors of `[batch, heads, tokens, dim]`."""

import torch
from torch import Tensor

from . import _native
from ._arrays import check_tensor
from ._options import Options

FLOATS = (torch.float32, torch.float16, torch.bfloat16)

# Not `torch.library.custom_op`, which wraps each call in more Python.
_library = torch.library.Library("tilewise", "DEF")
_library.define(
    "attention(Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? sinks, SymInt? causal_start,"
    " float? scale, float? soft_cap, bool is_token_major) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)


def _result(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    sinks: Tensor | None,
    causal_start: int | None,
    scale: float | None,
    soft_cap: float | None,
    is_token_major: bool,
) -> Tensor:
    batch, heads, tokens, _ = query.shape
    if is_token_major:
        return query.new_empty(batch, tokens, heads, value.shape[3]).transpose(1, 2)
    return query.new_empty(batch, heads, tokens, value.shape[3])


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    sinks: Tensor | None,
    causal_start: int | None,
    scale: float | None,
    soft_cap: float | None,
    is_token_major: bool,
) -> Tensor:
    out = _result(query, key, value, mask, sinks, causal_start, scale, soft_cap, is_token_major)
    options = Options(
        causal=causal_start is not None,
        query_start=causal_start,
        scale=scale,
        soft_cap=soft_cap,
        mask=mask,
        sinks=None if sinks is None else sinks.tolist(),
    )
    _native.attend(query, (key, value), out, options, (torch.get_num_threads(), True), True)
    return out


_library.impl("attention", _attend, "CPU")
torch.library.register_fake("tilewise::attention", _result, lib=_library)
attention = torch.ops.tilewise.attention.default


def check_tensors(**tensors: Tensor | None) -> None:
    """Refuses, before the dispatcher can, what the operator does not take. Masks may be boolean."""
    is_grad_enabled = torch.is_grad_enabled()
    for name, tensor in tensors.items():
        if tensor is None:
            continue
        check_tensor(name, tensor, is_grad_enabled)
        if tensor.layout != torch.strided:
            raise ValueError(f"{name} is {tensor.layout}, but tilewise takes only dense tensors")
        if tensor.dtype not in FLOATS and not (tensor.dtype == torch.bool and name.endswith("mask")):
            raise ValueError(f"{name} holds {tensor.dtype}, but float32, float16 or bfloat16 is expected")


def check_no_dropout(name: str, probability: float) -> None:
    if probability != 0:
        raise ValueError(f"{name} is {probability}, but tilewise has no dropout")
