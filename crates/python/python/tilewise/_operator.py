"""`torch.ops.tilewise.attention`, on tensors of `[batch, heads, tokens, dim]`."""

from typing import Any

import torch
from torch import Tensor

from . import _native
from ._arrays import check_tensor
from ._dispatch import FLOATS, can_call_directly, define, threads
from ._options import Options

# The order of a result's axes in memory.
HEAD_MAJOR, TOKEN_MAJOR, LIKE_QUERY = range(3)


def _result(query: Tensor, key: Tensor, value: Tensor, *others: Any) -> Tensor:
    batch, heads, tokens, dim = query.shape
    order, value_dim = others[-1], value.shape[3]
    if order == LIKE_QUERY and dim == value_dim:
        return torch.empty_like(query)
    if order == TOKEN_MAJOR:
        return query.new_empty(batch, tokens, heads, value_dim).transpose(1, 2)
    return query.new_empty(batch, heads, tokens, value_dim)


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
    is_causal, listed_sinks = causal_start is not None, None if sinks is None else sinks.tolist()
    options = Options(is_causal, None, causal_start, scale, soft_cap, mask, None, listed_sinks)
    _native.attend(query, (key, value), out, options, threads(), True)
    return out


_operator = define(
    "attention(Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? sinks, SymInt? causal_start,"
    " float? scale, float? soft_cap, int order) -> Tensor",
    _attend,
    _result,
)


def attention(*arguments: Any) -> Tensor:
    """Takes the operator's arguments."""
    out: Tensor = (_attend if can_call_directly(*arguments[:5]) else _operator)(*arguments)
    return out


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
