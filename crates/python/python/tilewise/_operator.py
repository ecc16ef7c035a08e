"""`torch.ops.tilewise.attention`, on tensors of `[batch, heads, tokens, dim]`."""

from typing import Any

import torch
from torch import Tensor

from . import _native
from ._arrays import check_no_derivative, check_tensor
from ._options import Options

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
# The order of a result's axes in memory.
HEAD_MAJOR, TOKEN_MAJOR, LIKE_QUERY = range(3)

# Not `torch.library.custom_op`, which wraps each call in more Python, and drops forward-mode derivatives.
_library = torch.library.Library("tilewise", "DEF")
_library.define(
    "attention(Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? sinks, SymInt? causal_start,"
    " float? scale, float? soft_cap, int order) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
attention = torch.ops.tilewise.attention.default
_TENSORS = ("query", "key", "value", "mask", "sinks")


def _result(query: Tensor, key: Tensor, value: Tensor, *others: Any) -> Tensor:
    batch, heads, tokens, _ = query.shape
    order = others[-1]
    if order == LIKE_QUERY and query.shape[3] == value.shape[3]:
        return torch.empty_like(query)
    if order == TOKEN_MAJOR:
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
    order: int,
) -> Tensor:
    out = _result(query, key, value, order)
    options = Options(
        causal=causal_start is not None,
        query_start=causal_start,
        scale=scale,
        soft_cap=soft_cap,
        mask=mask,
        sinks=None if sinks is None else sinks.tolist(),
    )
    keys = key, value
    _native.attend(query, keys, out, options, (torch.get_num_threads(), True), True)
    return out


_BELOW_AUTOGRAD = torch._C._after_autograd_keyset
_ONLY_CPU = torch._C._dispatch_keys(torch.empty(0, device="cpu")) & _BELOW_AUTOGRAD


def _refuse_derivatives(keys: torch._C.DispatchKeySet, *arguments: Any) -> Tensor:
    """The kernel for autograd, which sees the calls of exported graphs and of `torch.func` too."""
    for name, tensor in zip(_TENSORS, arguments, strict=False):
        if tensor is not None:
            check_no_derivative(name, tensor)
    keys = keys & _BELOW_AUTOGRAD
    # Going through the dispatcher a second time would cost plain tensors some microseconds.
    if keys == _ONLY_CPU:
        return _attend(*arguments)
    with torch._C._AutoDispatchBelowAutograd():
        out: Tensor = attention.redispatch(keys, *arguments)
    return out


_library.impl("attention", _attend, "CPU")
_library.impl("attention", _refuse_derivatives, "Autograd", with_keyset=True)
torch.library.register_fake("tilewise::attention", _result, lib=_library)


def check_tensors(**tensors: Tensor | None) -> None:
    """Refuses, before the dispatcher can, what the operator does not take. Masks may be boolean."""
    for name, tensor in tensors.items():
        if tensor is None:
            continue
        check_tensor(name, tensor)
        if tensor.layout != torch.strided:
            raise ValueError(f"{name} is {tensor.layout}, but tilewise takes only dense tensors")
        if tensor.dtype not in FLOATS and not (tensor.dtype == torch.bool and name.endswith("mask")):
            raise ValueError(f"{name} holds {tensor.dtype}, but float32, float16 or bfloat16 is expected")


def check_no_dropout(name: str, probability: float) -> None:
    if probability != 0:
        raise ValueError(f"{name} is {probability}, but tilewise has no dropout")
